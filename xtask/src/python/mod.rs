//! The Python package: its wheel, and environments with PyTorch to try it in.

pub mod stages;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use crate::{cargo, packages, process};

/// The release that CI tests. conda-forge has it without CUDA's gigabytes.
pub const USUAL_TORCH: &str = "2.13.0";
pub const TEST_TOOLS: [&str; 2] = ["pytest", "expecttest"];

/// An environment with one release of PyTorch, kept between runs.
pub struct Python(PathBuf);

impl Python {
    pub fn with_torch(release: &str) -> Result<Self> {
        let own = Self(packages::cache_folder()?.join(format!("torch-{release}")));
        packages::install_once(&own.0, &format!("{TEST_TOOLS:?} maturin"), || {
            if release == USUAL_TORCH {
                let names = format!("python=3.11 pip numpy pytorch-cpu={release}");
                packages::from_conda_forge(&own.0, &names)?;
            } else {
                process::run(
                    Self::with_torch(USUAL_TORCH)?
                        .command("-m venv")
                        .arg(&own.0),
                )?;
                process::run(own.pip().args(["numpy", &format!("torch=={release}")]))?;
            }
            process::run(own.pip().args(TEST_TOOLS).arg("maturin"))
        })?;
        Ok(own)
    }

    /// The same, with this checkout's wheel.
    pub fn with_wheel(release: &str) -> Result<Self> {
        let (own, wheel) = (Self::with_torch(release)?, wheel()?);
        process::run(
            own.pip()
                .args(["--force-reinstall", "--no-deps"])
                .arg(wheel),
        )?;
        Ok(own)
    }

    pub fn program(&self, name: &str) -> PathBuf {
        self.0.join("bin").join(name)
    }

    /// The interpreter with these words, in the checkout, and with every listener on loopback.
    pub fn command(&self, words: &str) -> Command {
        let mut command = Command::new(self.program("python"));
        command
            .args(words.split_whitespace())
            .current_dir(cargo::workspace_root());
        command.envs([
            ("TENSORVERBS_BIND", "127.0.0.1"),
            ("GLOO_SOCKET_IFNAME", "lo"),
        ]);
        command.env("OMP_NUM_THREADS", "1").env_remove("PYTHONPATH");
        command
    }

    pub fn pip(&self) -> Command {
        let mut command = self.command("-m pip install --quiet --disable-pip-version-check");
        command.env("PIP_ROOT_USER_ACTION", "ignore");
        command
    }
}

pub fn tests_folder() -> PathBuf {
    cargo::workspace_root().join("python/tests")
}

/// Builds it in release.
pub fn wheel() -> Result<PathBuf> {
    let python = Python::with_torch(USUAL_TORCH)?;
    let folder = cargo::checks_folder().with_file_name("wheels");
    let is_wheel = |path: &Path| path.extension().is_some_and(|it| it == "whl");
    if folder.exists() {
        fs::remove_dir_all(&folder)?;
    }
    let mut build = Command::new(python.program("maturin"));
    build.args(["build", "--release", "--strip", "--quiet", "--out"]);
    process::run(build.arg(&folder).current_dir(cargo::workspace_root()))?;
    let mut files = fs::read_dir(&folder)?.flatten().map(|it| it.path());
    files
        .find(|it| is_wheel(it))
        .context("maturin built no wheel")
}
