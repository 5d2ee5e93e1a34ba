//! The real launchers: installing them, and the private Slurm cluster in which they are mixed.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use crate::packages::{self, Unavailable};
use crate::{cargo, process};

/// Each MPI has a folder of its own, since all call their launcher `mpirun`.
const CONDA_PACKAGES: [(&str, &str); 2] = [
    ("main", "openmpi=5.0.11 python=3.11 pytorch-cpu=2.13.0"),
    ("mpich", "mpich=5.0.2"),
];
const INTEL_MPI: &str = "impi_rt==2021.19.3";

pub struct Launchers(PathBuf);

impl Launchers {
    pub fn install() -> Result<Self> {
        packages::require(&[packages::NAMESPACES, packages::SLURM])?;
        let remedy = "the Slurm cluster needs root, with the right to make namespaces".to_owned();
        process::run(Command::new("unshare").args(["--net", "--mount", "true"]))
            .context(Unavailable(remedy))?;
        let home = packages::cache_folder()?.join("launchers");
        packages::install_once(&home, &format!("{CONDA_PACKAGES:?} {INTEL_MPI}"), || {
            for (folder, names) in CONDA_PACKAGES {
                packages::from_conda_forge(&home.join(folder), names)?;
            }
            let mut venv = Command::new(home.join("main/bin/python"));
            process::run(venv.args(["-m", "venv"]).arg(home.join("intel")))?;
            let mut pip = Command::new(home.join("intel/bin/pip"));
            process::run(pip.args(["install", "--quiet", INTEL_MPI]))
        })?;
        Ok(Self(home))
    }

    pub fn torchrun(&self) -> PathBuf {
        self.0.join("main/bin/torchrun")
    }

    /// Tells the tests that `command` runs where the launchers are.
    pub fn show_to(&self, mut command: Command) -> Command {
        command.envs([
            ("TENSORVERBS_TEST_TORCHRUN", self.torchrun()),
            ("TENSORVERBS_TEST_OPEN_MPI", self.0.join("main/bin/mpirun")),
            ("TENSORVERBS_TEST_MPICH", self.0.join("mpich/bin/mpiexec")),
            (
                "TENSORVERBS_TEST_INTEL_MPI",
                self.0.join("intel/bin/mpiexec"),
            ),
        ]);
        command
    }

    /// A command that runs `program` on the login host of a new cluster.
    pub fn in_slurm_cluster(&self, program: &Path) -> Command {
        let mut cluster = Command::new("bash");
        cluster.arg(cargo::workspace_root().join("xtask/src/test/slurm.sh"));
        cluster.arg(program);
        // The tests may themselves run in a job of another cluster.
        for (name, _) in env::vars_os() {
            if name.as_encoded_bytes().starts_with(b"SLURM") {
                cluster.env_remove(name);
            }
        }
        self.show_to(cluster)
    }
}
