//! `cargo xtask bench weights`: GPT-2 from FSDP2 to tensor parallelism, beside Gloo, NIXL and Mooncake.

use std::path::Path;

use anyhow::{Result, ensure};

use super::peers::{isolated, mpi_folder};
use super::rounds::{self, Times};
use crate::python::{Python, USUAL_TORCH};
use crate::{cargo, packages, process};

pub fn main(args: lexopt::Parser) -> Result<()> {
    packages::require(&[packages::NAMESPACES, packages::MOONCAKE])?;
    let ours = Python::with_wheel(USUAL_TORCH)?.program("python");
    let theirs = mpi_folder()?.with_file_name("python/bin/python");
    let contenders = [
        ("shared memory", &ours, "shm"),
        ("TCP", &ours, "tcp"),
        ("Gloo", &ours, "gloo"),
        ("NIXL", &theirs, "nixl"),
        ("Mooncake, TCP", &theirs, "mooncake"),
    ];
    rounds::table(args, |times| {
        for (column, python, kind) in contenders {
            times.extend(measure(column, python, kind)?);
        }
        Ok(())
    })
}

/// The script prints lines of `ROW|VALUE`.
fn measure(column: &str, python: &Path, kind: &str) -> Result<Times> {
    let mut command = isolated();
    let script = cargo::workspace_root().join("xtask/peers/weights.py");
    command.arg(python).arg(script).arg(kind).envs([
        ("TENSORVERBS_KEY", "for a network that nothing else is on"),
        ("TENSORVERBS_BIND", "127.0.0.1"),
        ("GLOO_SOCKET_IFNAME", "lo"),
        ("OMP_NUM_THREADS", "1"),
    ]);
    let output = process::read(&mut command)?;
    let rows = output.lines().filter_map(|line| line.split_once('|'));
    let cells = rows.filter_map(|(row, it)| Some((row.into(), column.into(), it.parse().ok()?)));
    let cells = Times::from_iter(cells);
    ensure!(!cells.is_empty(), "{column} printed no time:\n{output}");
    Ok(cells)
}
