//! Emulated hosts with real RDMA devices: Debian's kernel and its Soft-RoCE driver, in QEMU.
//!
//! A guest sees this machine's files read-only. xtask and the guests talk through a job folder.

mod image;
mod qemu;

use std::ffi::OsString;
use std::fs::{self, Permissions};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::time::{Duration, Instant};
use std::{env, thread};

use anyhow::{Context, Result, ensure};
use image::Image;
use lexopt::prelude::*;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tempfile::TempDir;

use crate::packages::{self, Unavailable};
use crate::process::{self, Output, Process};

/// The address of the first RDMA device of guest 1.
pub const FIRST_ADDRESS: &str = "192.0.2.1";
/// Where a guest finds the job folder.
const JOB_IN_GUEST: &str = "/run/job";
/// Variables that start with one of these reach the command.
const FORWARDED: [&str; 4] = ["TENSORVERBS_", "PROPTEST_", "RUST_LOG", "RUST_BACKTRACE"];

/// Runs `cargo xtask soft-roce`.
pub fn main(args: lexopt::Parser) -> Result<()> {
    let (guests, command) = parse(args)?;
    guests.run(&job_folder()?, &command)
}

fn parse(mut args: lexopt::Parser) -> Result<(Guests, Vec<OsString>), lexopt::Error> {
    let mut guests = Guests::new(1, Duration::from_secs(600));
    loop {
        match args.next()?.ok_or("soft-roce needs a command to run")? {
            Long("hosts") => match args.value()?.parse()? {
                hosts @ (1 | 2) => (guests.hosts, guests.crowd) = (hosts, hosts),
                _ => return Err("--hosts must be 1 or 2".into()),
            },
            Long("timeout") => {
                guests.limit = Duration::from_secs(args.value()?.parse::<u32>()?.into());
            }
            Long("memory") => guests.memory_mib = args.value()?.parse()?,
            Value(program) => {
                let command = [program].into_iter().chain(args.raw_args()?);
                return Ok((guests, command.collect()));
            }
            other => return Err(other.unexpected()),
        }
    }
}

/// Makes sure that guests can boot here, so that a caller finds out before it builds anything.
pub fn prepare() -> Result<()> {
    image().map(drop)
}

fn image() -> Result<Image> {
    ensure!(
        cfg!(target_arch = "x86_64"),
        Unavailable("the guests run this machine's programs, so it must be x86-64".to_owned())
    );
    packages::require(&[packages::GUEST, packages::RDMA])?;
    Image::cached()
}

/// One or two guests, and how long they may run.
pub struct Guests {
    hosts: usize,
    /// How many guests share this machine's cores, these included.
    crowd: usize,
    limit: Duration,
    memory_mib: u32,
}

impl Guests {
    /// `limit` includes the boot.
    pub fn new(hosts: usize, limit: Duration) -> Self {
        Self {
            hosts,
            crowd: hosts,
            limit,
            memory_mib: 2048,
        }
    }

    /// One guest of `crowd` that run at once, and do not reach each other.
    pub fn one_of(crowd: usize, limit: Duration) -> Self {
        Self {
            crowd,
            ..Self::new(1, limit)
        }
    }

    /// Runs `xtask COMMAND` in each guest, where it should call [`serve`]. Returns their reports.
    pub fn call(&self, command: &str, input: &impl Serialize) -> Result<Vec<String>> {
        let job = job_folder()?;
        // Cargo may have replaced the file that we were started from.
        fs::copy("/proc/self/exe", job.path().join("xtask"))?;
        fs::write(job.path().join("input"), serde_json::to_vec(input)?)?;
        let xtask = format!("{JOB_IN_GUEST}/xtask");
        let outcome = self.run(&job, &[xtask.into(), command.into()]);
        let reports =
            Vec::from_iter((1..=self.hosts).filter_map(|host| {
                fs::read_to_string(job.path().join(format!("report.{host}"))).ok()
            }));
        match outcome {
            Ok(()) => Ok(reports),
            Err(error) if reports.is_empty() => Err(error),
            Err(error) => Err(error.context(reports.join("; "))),
        }
    }

    /// Runs `command` in each guest, which sees the folder `job` as `/run/job`.
    pub fn run(&self, job: &TempDir, command: &[OsString]) -> Result<()> {
        let (image, job) = (image()?, job.path());
        write_job(job, command)?;
        let deadline = Instant::now() + self.limit;
        let mut guests = Vec::new();
        for host in 1..=self.hosts {
            if let Some(listener) = guests.first_mut() {
                wait_for_networks(listener, job, deadline)?;
            }
            let prefix = match self.hosts {
                1 => String::new(),
                _ => format!("[host {host}] "),
            };
            let qemu = qemu::command(self, host, &image, job);
            let name = format!("guest {host}");
            guests.push(Process::spawn(name, qemu, Output::Echoed(prefix))?);
        }
        process::wait_for_all(&mut guests, self.limit, |index, _| {
            let status = fs::read_to_string(job.join(format!("status.{}", index + 1)));
            let status = status.ok().context("it stopped before the command ended")?;
            ensure!(status.trim() == "0", "exit status {}", status.trim());
            Ok(())
        })
    }
}

/// The guest's side of [`Guests::call`]. `work` gets the guest's number, from 1, and the input.
pub fn serve<Input: DeserializeOwned>(
    work: impl FnOnce(usize, Input) -> Result<String>,
) -> Result<()> {
    let job = Path::new(JOB_IN_GUEST);
    let input = fs::read(job.join("input")).context("this command runs only in a guest")?;
    let host = env::var("HOST")?.parse()?;
    let outcome = work(host, serde_json::from_slice(&input)?);
    let report = match &outcome {
        Ok(report) => report.clone(),
        Err(error) => format!("{error:#}"),
    };
    fs::write(job.join(format!("report.{host}")), report)?;
    outcome.map(drop)
}

/// Private, because a job may hold a key.
pub fn job_folder() -> Result<TempDir> {
    let mut builder = tempfile::Builder::new();
    builder.permissions(Permissions::from_mode(0o700));
    let folder = builder.prefix("soft-roce-").tempdir();
    folder.context("cannot make the job folder")
}

fn write_job(job: &Path, command: &[OsString]) -> Result<()> {
    let nul_terminated = |words: &[OsString]| {
        let bytes = words.iter().flat_map(|word| [word.as_bytes(), b"\0"]);
        Vec::from_iter(bytes).concat()
    };
    let environment = Vec::from_iter(env::vars_os().filter_map(|(mut entry, value)| {
        let is_forwarded = |prefix: &&str| entry.as_bytes().starts_with(prefix.as_bytes());
        FORWARDED.iter().any(is_forwarded).then(|| {
            entry.extend(["=".into(), value]);
            entry
        })
    }));
    let folder = env::current_dir()?;
    fs::write(job.join("job.sh"), include_str!("job.sh"))?;
    fs::write(job.join("folder"), folder.as_os_str().as_bytes())?;
    fs::write(job.join("environment"), nul_terminated(&environment))?;
    Ok(fs::write(job.join("command"), nul_terminated(command))?)
}

/// The second guest dials the networks only once, so the first must be listening by then.
fn wait_for_networks(listener: &mut Process, job: &Path, deadline: Instant) -> Result<()> {
    while !qemu::NETWORKS.iter().all(|name| job.join(name).exists()) {
        ensure!(
            !listener.has_ended()? && Instant::now() < deadline,
            "QEMU did not start; it must be version 7.2 or later"
        );
        thread::sleep(process::POLL_INTERVAL);
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::parse;

    #[test]
    fn options_end_where_the_command_starts() {
        let parsed = |line: &str| parse(lexopt::Parser::from_args(line.split_whitespace()));
        let (guests, command) = parsed("--hosts 2 -- prog --hosts 7 -- x").unwrap();
        assert_eq!(guests.hosts, 2);
        assert_eq!(command, ["prog", "--hosts", "7", "--", "x"]);
        for wrong in [
            "",
            "--hosts 3 -- prog",
            "--timeout soon -- prog",
            "--fast prog",
        ] {
            assert!(parsed(wrong).is_err(), "{wrong}");
        }
    }
}
