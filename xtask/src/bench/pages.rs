//! `cargo xtask bench pages`: batches of scattered KV pages on shared memory, beside NIXL.

use std::ffi::OsStr;
use std::num::NonZeroUsize;

use anyhow::{Context, Result};
use lexopt::prelude::*;

use super::peers::{isolated, median, mpi_folder};
use crate::python::{Python, USUAL_TORCH};
use crate::{cargo, packages, process};

/// Each is a number of pages, and their size in KiB.
const BATCHES: [(usize, usize); 6] = [
    (256, 4),
    (4096, 4),
    (256, 32),
    (4096, 32),
    (256, 128),
    (4096, 128),
];

pub fn main(mut args: lexopt::Parser) -> Result<()> {
    let mut rounds = 3;
    while let Some(arg) = args.next()? {
        match arg {
            Long("rounds") => rounds = args.value()?.parse::<NonZeroUsize>()?.get(),
            other => return Err(other.unexpected().into()),
        }
    }
    packages::require(&[packages::NAMESPACES])?;
    let built = cargo::build(&mut cargo::command("bench --bench pages --no-run"))?;
    let rust = built.iter().find(|it| it.name == "pages");
    let rust = rust.context("Cargo built no program")?.path.as_os_str();
    let ours = Python::with_wheel(USUAL_TORCH)?.program("python");
    let theirs = mpi_folder()?.with_file_name("python/bin/python");
    let script = cargo::workspace_root().join("xtask/peers/pages.py");
    let [ours, theirs, script] = [&ours, &theirs, &script].map(|it| it.as_os_str());
    let contenders: [(&str, &[&OsStr], &str); _] = [
        ("NIXL, Python", &[theirs, script], "nixl"),
        ("Rust, pool", &[rust], "pool"),
        ("Rust, heap", &[rust], "heap"),
        ("Python, pool", &[ours, script], "pool"),
        ("Python, heap", &[ours, script], "heap"),
    ];

    let mut times = contenders.map(|_| Vec::new());
    for _ in 0..rounds {
        for ((_, program, kind), times) in contenders.iter().zip(&mut times) {
            times.push(measure(program, kind)?);
        }
    }
    let heads = BATCHES.map(|(pages, kib)| format!(" {pages} × {kib} KiB |"));
    println!("\nEach cell has µs, and in brackets NIXL's time divided by that.\n");
    println!(
        "| pages |{}\n|---|{}",
        heads.concat(),
        "--:|".repeat(BATCHES.len())
    );
    for ((name, ..), own) in contenders.iter().zip(&times) {
        let cell = |batch: usize| {
            let time = median(own.iter().map(|round| round[batch]));
            let ratios = (times[0].iter().zip(own)).map(|(nixl, own)| nixl[batch] / own[batch]);
            format!(" {time:.0} ({:.1}) |", median(ratios))
        };
        println!(
            "| {name} |{}",
            String::from_iter((0..BATCHES.len()).map(cell))
        );
    }
    Ok(())
}

/// Microseconds, for each batch.
fn measure(program: &[&OsStr], kind: &str) -> Result<Vec<f64>> {
    let batches = BATCHES.map(|(pages, kib)| format!("{pages}x{}", kib << 10));
    let mut command = isolated();
    command.env("TENSORVERBS_KEY", "for a network that nothing else is on");
    command.env("TENSORVERBS_BIND", "127.0.0.1");
    let output = process::read(command.args(program).arg(kind).args(&batches))?;
    let time_of = |batch: &String| {
        let mut rows = output.lines().filter_map(|line| line.split_once(','));
        let time = rows
            .find(|row| row.0 == batch)
            .and_then(|row| row.1.parse().ok());
        time.with_context(|| format!("{kind} left out {batch}:\n{output}"))
    };
    batches.iter().map(time_of).collect()
}
