//! Installing the other libraries, and running each of them or this one on a case.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};

use super::cases::Case;
use crate::process::{self, Output, Process};
use crate::{cargo, packages};

const MPI_PACKAGES: &str = "openmpi=5.0.11 ucx=1.22.0";
const PYTHON_PACKAGES: &str = "python=3.11 pytorch-cpu=2.13.0 numpy matplotlib-base pip";
const WHEELS: &str = "nixl-cu12==1.5.2 mooncake-transfer-engine-non-cuda==0.3.13.post1";
const LIMIT: Duration = Duration::from_secs(600);

#[derive(Clone, Copy, PartialEq)]
pub enum Contender {
    Tensorverbs,
    OpenMpi,
    Ucx,
    Gloo,
    Nixl,
    Mooncake,
    OpenMpiOnHugePages,
    UcxOnHugePages,
    BareLoop,
}

impl Contender {
    pub fn name(self) -> &'static str {
        match self {
            Self::Tensorverbs => "tensorverbs",
            Self::OpenMpi => "Open MPI",
            Self::Ucx => "UCX",
            Self::Gloo => "Gloo",
            Self::Nixl => "NIXL",
            Self::Mooncake => "Mooncake",
            Self::OpenMpiOnHugePages => "Open MPI on huge pages",
            Self::UcxOnHugePages => "UCX on huge pages",
            Self::BareLoop => "bare loop",
        }
    }
}

/// Every contender, ready to run.
pub struct Field {
    home: PathBuf,
    tensorverbs: PathBuf,
}

fn source(name: &str) -> PathBuf {
    cargo::workspace_root().join("xtask/peers").join(name)
}

fn install(home: &Path) -> Result<()> {
    let wanted = [MPI_PACKAGES, PYTHON_PACKAGES, WHEELS].join(" ");
    packages::install_once(home, &wanted, || {
        packages::from_conda_forge(&home.join("mpi"), MPI_PACKAGES)?;
        packages::from_conda_forge(&home.join("python"), PYTHON_PACKAGES)?;
        let mut pip = Command::new(home.join("python/bin/pip"));
        pip.args(["install", "--quiet", "--no-deps"]);
        process::run(pip.args(WHEELS.split(' ')))
    })
}

/// Where Open MPI and UCX are, once they have been installed.
pub fn mpi_folder() -> Result<PathBuf> {
    let home = packages::cache_folder()?.join("peers");
    install(&home).map(|()| home.join("mpi"))
}

impl Field {
    pub fn prepare() -> Result<Self> {
        packages::require(&[packages::NAMESPACES, packages::MOONCAKE])?;
        let home = packages::cache_folder()?.join("peers");
        install(&home)?;
        let compile = |name: &str| {
            let mut cc = Command::new("cc");
            cc.args(["-O3", "-march=native", "-Wall", "-Wextra", "-Werror", "-o"]);
            cc.arg(home.join(format!("{name}-bench")))
                .arg(source(&format!("{name}.c")));
            cc
        };
        let mpi = home.join("mpi").display().to_string();
        let flags = [
            format!("-I{mpi}/include"),
            format!("-L{mpi}/lib"),
            format!("-Wl,-rpath,{mpi}/lib"),
        ];
        process::run(compile("mpi").args(flags).arg("-lmpi"))?;
        process::run(compile("bare").arg("-fopenmp"))?;
        let mut built = cargo::build(&mut cargo::command("build --release --bin tensorverbs"))?;
        let tensorverbs = built.pop().context("Cargo built no program")?.path;
        Ok(Self { home, tensorverbs })
    }

    /// Microseconds, for each of the case's sizes.
    pub fn measure(&self, contender: Contender, case: &Case) -> Result<Vec<f64>> {
        let name = format!("{} on {case}", contender.name());
        let mut process = Process::spawn(&name, self.command(contender, case), Output::Kept)?;
        let (outcome, lines) = (process.wait(LIMIT), process.finish());
        outcome.map_err(|error| anyhow!("{error:#}:\n{}", lines.join("\n")))?;
        let time_of = |size: &usize| {
            let middle = format!(",{},{size},", case.operation);
            lines
                .iter()
                .find_map(|line| line.split_once(&middle)?.1.parse::<f64>().ok())
        };
        let times = Vec::from_iter(case.sizes().iter().filter_map(time_of));
        ensure!(
            times.len() == case.sizes().len(),
            "{name} left out a size:\n{}",
            lines.join("\n")
        );
        Ok(times)
    }

    /// Each runs in a network namespace of its own, since some of the peers listen on every address.
    fn command(&self, contender: Contender, case: &Case) -> Command {
        use Contender::*;
        let mut command = Command::new("unshare");
        let script = r#"PATH=$PATH:/usr/sbin ip link set lo up && exec "$@""#;
        command.args(["--map-root-user", "--net", "sh", "-c", script, "sh"]);
        command.env("PYTHONDONTWRITEBYTECODE", "1");
        let (python, ranks) = (self.home.join("python/bin/python"), case.ranks.to_string());
        let sizes = Vec::from_iter(case.sizes().iter().map(usize::to_string));
        match contender {
            Tensorverbs => {
                command
                    .arg(&self.tensorverbs)
                    .args(["bench", case.operation, "--csv"]);
                command.args([
                    "--ranks",
                    &ranks,
                    "--link",
                    case.link,
                    "--memory",
                    case.memory,
                ]);
                command.args(["--bytes", &sizes.join(",")]);
                return command;
            }
            OpenMpi | Ucx | OpenMpiOnHugePages | UcxOnHugePages => {
                if matches!(contender, OpenMpiOnHugePages | UcxOnHugePages) {
                    command.env("HUGE_PAGES", "1");
                }
                command.arg(self.home.join("mpi/bin/mpirun"));
                command.args(["--allow-run-as-root", "--oversubscribe", "-n", &ranks]);
                if case.ranks > thread::available_parallelism().map_or(1, usize::from) {
                    command.args(["--mca", "mpi_yield_when_idle", "1"]);
                }
                let settings = match (contender, case.link) {
                    (Ucx | UcxOnHugePages, _) => {
                        "--mca pml ucx --mca pml_ucx_tls any --mca pml_ucx_devices any -x UCX_TLS=sm,self"
                    }
                    (_, "tcp") => "--mca pml ob1 --mca btl self,tcp --mca btl_tcp_if_include lo",
                    _ => "--mca pml ob1 --mca btl self,sm",
                };
                command
                    .args(settings.split(' '))
                    .arg(self.home.join("mpi-bench"))
            }
            Gloo => {
                command.env("GLOO_SOCKET_IFNAME", "lo").arg(python);
                command.args(
                    "-m torch.distributed.run --master-addr 127.0.0.1 --nproc-per-node".split(' '),
                );
                command.arg(ranks).arg(source("gloo.py"))
            }
            Nixl | Mooncake => command.arg(python).arg(source("one_sided.py")),
            BareLoop => command
                .env("OMP_PROC_BIND", "true")
                .arg(self.home.join("bare-bench")),
        };
        command
            .arg(contender.name().to_lowercase())
            .arg(case.operation)
            .args(sizes);
        command
    }

    /// `ratios` is as `chart.py` says.
    pub fn draw(&self, ratios: &serde_json::Value, file: &Path) -> Result<()> {
        let mut python = Command::new(self.home.join("python/bin/python"));
        process::run(
            python
                .arg(source("chart.py"))
                .arg(file)
                .arg(ratios.to_string()),
        )
    }
}
