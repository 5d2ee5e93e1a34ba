//! The other side of the comparison: `ib_read_bw` and `ib_write_bw`, with their own defaults.

use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use anyhow::{Context, Result, ensure};
use tensorverbs::Group;
use tensorverbs::cm_endpoint::environment::variable;

use crate::Run;

/// perftest refuses fewer.
pub const FEWEST_OPERATIONS: usize = 5;
const PORT: u16 = 18515;
const PATIENCE: Duration = Duration::from_secs(120);
/// The settings that perftest must share with us, and its names for them.
const SETTINGS: [(&str, &str); 4] = [
    ("TENSORVERBS_NIC_PORT", "ib-port"),
    ("TENSORVERBS_GID_INDEX", "gid-index"),
    ("TENSORVERBS_SERVICE_LEVEL", "sl"),
    ("TENSORVERBS_TRAFFIC_CLASS", "tclass"),
];

pub struct Perftest {
    options: Vec<String>,
    server: String,
}

impl Perftest {
    pub fn from_env() -> Result<Self> {
        let device = variable("TENSORVERBS_NICS").filter(|nics| !nics.contains(','));
        let device = device.context("name one device in TENSORVERBS_NICS")?;
        let names = ["ib-dev", "ib-port"].iter().zip(device.split(':'));
        let mut options = Vec::from_iter(names.map(|(name, value)| format!("--{name}={value}")));
        for (ours, theirs) in SETTINGS {
            options.extend(variable(ours).map(|value| format!("--{theirs}={value}")));
        }
        let server = env::var("MASTER_ADDR").context("set MASTER_ADDR")?;
        Ok(Self { options, server })
    }

    /// Bytes a second, on rank 1.
    pub fn measure(&self, group: &Group, run: Run) -> Result<Option<f64>> {
        let mut command = Command::new(format!("ib_{}_bw", run.name()));
        command.args(&self.options).args(["--CPU-freq", "--noPeak"]);
        command.arg(format!("--port={PORT}"));
        command.arg(format!("--size={}", run.bytes));
        command.arg(format!("--iters={}", run.count));
        if group.rank() == 0 {
            let mut server = Running::start(&mut command)?;
            server.wait_until(is_listening)?;
            group.barrier()?;
            // Asleep in here, this rank takes no time from the server.
            group.barrier()?;
            return server.finish().map(|_| None);
        }
        group.barrier()?;
        let report = Running::start(command.arg(&self.server))?.finish()?;
        group.barrier()?;
        let rate = average_in(&report, run.bytes);
        rate.map(Some)
            .with_context(|| format!("no figure in\n{report}"))
    }
}

/// Killed when it is dropped.
struct Running(Child);

impl Running {
    fn start(command: &mut Command) -> Result<Self> {
        let child = command
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn();
        Ok(Self(
            child.context("cannot start perftest; is it installed?")?,
        ))
    }

    /// Also returns once the program has ended.
    fn wait_until(&mut self, is_ready: impl Fn() -> bool) -> Result<()> {
        let deadline = Instant::now() + PATIENCE;
        while self.0.try_wait()?.is_none() && !is_ready() {
            ensure!(Instant::now() < deadline, "perftest hangs");
            thread::sleep(Duration::from_millis(100));
        }
        if self.0.try_wait()?.is_some_and(|status| !status.success()) {
            let errors = self.0.stderr.take().map(std::io::read_to_string);
            anyhow::bail!("perftest failed: {}", errors.context("perftest failed")??);
        }
        Ok(())
    }

    /// Gives the output, which is too short to fill its pipe.
    fn finish(mut self) -> Result<String> {
        self.wait_until(|| false)?;
        let output = self.0.stdout.take().expect("the output is piped");
        Ok(std::io::read_to_string(output)?)
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        // Both fail only for a child that is already gone.
        _ = self.0.kill();
        _ = self.0.wait();
    }
}

/// The server would take a trial connection for its client, so this asks the kernel.
fn is_listening() -> bool {
    const LISTEN: &str = "0A";
    let tables = ["/proc/net/tcp", "/proc/net/tcp6"].map(fs::read_to_string);
    let port = format!(":{PORT:04X}");
    (tables.iter().flatten().flat_map(|table| table.lines())).any(|line| {
        let fields = Vec::from_iter(line.split_whitespace());
        matches!(fields[..], [_, local, _, LISTEN, ..] if local.ends_with(&port))
    })
}

/// The average bytes a second in a report. What perftest calls MB are MiB.
fn average_in(report: &str, bytes: usize) -> Option<f64> {
    let mut rows = report.lines().map(str::split_whitespace);
    let row = rows.find(|row| row.clone().next() == Some(&bytes.to_string()));
    let mebibytes: f64 = row?.nth(3)?.parse().ok()?;
    (mebibytes > 0.).then_some(mebibytes * crate::MIB as f64)
}

#[test]
fn the_average_is_read_from_the_row_of_the_size() {
    let report = " Mtu : 4096[B]\n \
                  #bytes  #iterations  BW peak[MB/sec]  BW average[MB/sec]  MsgRate[Mpps]\n \
                  1048576  50  0.00  13.50  \t\t  0.000013\n";
    assert_eq!(average_in(report, 1 << 20), Some(13.5 * 1048576.));
    assert_eq!(average_in(report, 4096), None);
}
