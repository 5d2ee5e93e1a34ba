//! `cargo xtask bench torch`: each call of `torch.distributed`, beside Gloo and DeepSpeed.

use std::path::PathBuf;
use std::{fs, thread};

use anyhow::{Result, ensure};
use lexopt::prelude::*;

use crate::python::{Python, USUAL_TORCH};
use crate::{packages, process};

const DEEPSPEED: &str = "deepspeed==0.20.4";

pub fn main(mut args: lexopt::Parser) -> Result<()> {
    let (mut release, mut ranks) = (USUAL_TORCH.to_owned(), 2usize);
    let (mut filter, mut sizes) = (String::new(), Vec::new());
    while let Some(arg) = args.next()? {
        match arg {
            Long("torch") => release = args.value()?.string()?,
            Long("ranks") => ranks = args.value()?.parse()?,
            Long("filter") => filter = args.value()?.string()?,
            Long("sizes") => sizes = args.value()?.parse_with(super::sizes)?,
            other => return Err(other.unexpected().into()),
        }
    }
    let python = Python::with_wheel(&release)?;
    let mut torchrun = python.command(&format!(
        "-m torch.distributed.run --standalone --local-addr=127.0.0.1 --nproc-per-node={ranks} \
         xtask/src/bench/torch_calls.py"
    ));
    torchrun.arg(format!("--filter={filter}"));
    if !sizes.is_empty() {
        (torchrun.arg("--sizes")).args(sizes.iter().map(usize::to_string));
    }
    // Its op spins and never yields, so it needs a core for each rank.
    if ranks <= thread::available_parallelism().map_or(1, usize::from) {
        (torchrun.arg("--deepspeed")).arg(install_deepspeed(&python, &release)?);
    }
    let file = tempfile::NamedTempFile::new()?;
    process::run(torchrun.arg("--misses").arg(file.path()))?;
    let misses = fs::read_to_string(file.path())?;
    ensure!(misses.is_empty(), "missed: {misses}");
    Ok(())
}

/// Has its own build compile the shared-memory op, into a folder that no test's Python sees.
fn install_deepspeed(python: &Python, release: &str) -> Result<PathBuf> {
    let home = packages::cache_folder()?.join(format!("deepspeed-for-torch-{release}"));
    packages::install_once(&home, DEEPSPEED, || {
        packages::require(&[packages::CXX])?;
        let mut pip = python.pip();
        pip.envs([("DS_ACCELERATOR", "cpu"), ("DS_BUILD_SHM_COMM", "1")]);
        pip.args("--no-deps --no-build-isolation --no-cache-dir --upgrade --target".split(' '));
        process::run(pip.arg(&home).arg(DEEPSPEED))
    })?;
    Ok(home)
}
