//! `cargo xtask gpu`: the GPU tests and benchmark on a real driver, here or packed for another host.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use lexopt::prelude::*;

use crate::cargo::{self, Executable};
use crate::process;
use crate::python::{self, Python};

const FOLDER: &str = "tensorverbs-gpu";

pub fn main(mut args: lexopt::Parser) -> Result<()> {
    let mut archive = None;
    while let Some(arg) = args.next()? {
        match arg {
            Long("pack") => archive = Some(PathBuf::from(args.value()?)),
            other => return Err(other.unexpected().into()),
        }
    }
    let parent = tempfile::tempdir()?;
    let folder = parent.path().join(FOLDER);
    assemble(&folder)?;
    let Some(archive) = archive else {
        return process::run(&mut Command::new(folder.join("run.sh")));
    };
    process::run(
        Command::new("tar")
            .arg("-czf")
            .arg(&archive)
            .arg("-C")
            .arg(parent.path())
            .arg(FOLDER),
    )?;
    let mebibytes = fs::metadata(&archive)?.len() as f64 / f64::from(1 << 20);
    println!(
        "{} has {mebibytes:.1} MiB; unpack it on the GPU host, and run {FOLDER}/run.sh",
        archive.display()
    );
    Ok(())
}

fn assemble(folder: &Path) -> Result<()> {
    let built = cargo::build(&mut cargo::command(
        "build --release --package tensorverbs --package gpu-direct --features tensorverbs/cuda \
         --bin tensorverbs --example gpu_bench --test suite --test gpu",
    ))?;
    fs::create_dir(folder)?;
    for name in ["tensorverbs", "gpu_bench", "suite", "gpu"] {
        let executable = built.iter().find(|executable| executable.name == name);
        let executable = executable.with_context(|| format!("Cargo did not build {name}"))?;
        fs::copy(&executable.path, folder.join(name))?;
    }
    // The GPU host needs PyTorch, and may lack pip's index.
    let mut pip = Python::with_torch(python::USUAL_TORCH)?.pip();
    pip.args(["--no-compile", "--target"])
        .arg(folder.join("site"));
    process::run(pip.arg(python::wheel()?).args(python::TEST_TOOLS))?;
    let sources = [
        "python/tests",
        "pyproject.toml",
        "xtask/src/bench/torch_calls.py",
    ];
    let mut copy = Command::new("cp");
    process::run(
        copy.arg("-r")
            .args(sources)
            .arg(folder)
            .current_dir(cargo::workspace_root()),
    )?;
    let script = folder.join("run.sh");
    fs::write(&script, include_str!("run.sh"))?;
    Ok(fs::set_permissions(script, Permissions::from_mode(0o755))?)
}

/// A folder for `LD_LIBRARY_PATH` in which the test double is the driver, if it was built with
/// these tests.
pub fn double_beside(built: &[Executable]) -> Result<Option<PathBuf>> {
    let tests = built.iter().filter(|executable| executable.is_test);
    let mut libraries = tests.map(|test| test.path.with_file_name("libcuda_double.so"));
    let Some(library) = libraries.find(|library| library.exists()) else {
        return Ok(None);
    };
    let folder = library.with_file_name("cuda-double");
    fs::create_dir_all(&folder)?;
    for link in ["libcuda.so", "libcuda.so.1"].map(|name| folder.join(name)) {
        ensure!(
            link.exists() || symlink("../libcuda_double.so", &link).is_ok(),
            "cannot make {link:?}"
        );
    }
    Ok(Some(folder))
}
