//! `cargo xtask bench rdma`: the host's own time on the simulated NIC, and two hosts beside
//! perftest and Open MPI.

mod all_reduce;
mod bandwidth;
mod guests;

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result};
use lexopt::prelude::*;

use crate::{cargo, process};

type Part = (&'static str, fn(usize) -> Result<()>);

const PARTS: [Part; 3] = [
    ("host-time", |_| host_time()),
    ("perftest", bandwidth::on_guests),
    ("allreduce", all_reduce::on_guests),
];
const MASTER_PORT: &str = "29500";
/// Every part builds all of these, as Cargo builds the libraries again for each other selection.
const BUILD: &str = "build --release --package tensorverbs --package tensor-transport \
                     --bin tensorverbs --example beside_perftest --bench host_time";

pub fn main(mut args: lexopt::Parser) -> Result<()> {
    let (mut parts, mut rounds) = (Vec::new(), 3);
    let (mut server, mut rank, mut device) = (None, None, None);
    while let Some(arg) = args.next()? {
        match arg {
            Long("rounds") => rounds = args.value()?.parse::<NonZeroUsize>()?.get(),
            Long("server") => server = Some(args.value()?.string()?),
            Long("rank") => rank = Some(args.value()?.parse()?),
            Long("device") => device = Some(args.value()?.string()?),
            Value(ref name) => match PARTS.iter().find(|part| name == part.0) {
                Some(part) => parts.push(*part),
                None => return Err(arg.unexpected().into()),
            },
            other => return Err(other.unexpected().into()),
        }
    }
    match (server, rank, device) {
        (None, None, None) if parts.is_empty() => run_all(&PARTS, rounds),
        (None, None, None) => run_all(&parts, rounds),
        (Some(server), Some(rank @ (0 | 1)), Some(device)) if parts.is_empty() => {
            bandwidth::on_this_host(&server, rank, &device, rounds)
        }
        _ => {
            let usage = "real hosts take --server, --device and --rank 0 or 1, and no part";
            Err(lexopt::Error::from(usage).into())
        }
    }
}

/// Carries on after a failure, and returns the first.
fn run_all(parts: &[Part], rounds: usize) -> Result<()> {
    let outcomes = Vec::from_iter(parts.iter().map(|(name, run)| {
        println!("\n== rdma {name} ==");
        run(rounds).inspect_err(|error| println!("{error:#}"))
    }));
    outcomes.into_iter().collect()
}

fn host_time() -> Result<()> {
    process::run(&mut Command::new(build("host_time")?))
}

fn build(name: &str) -> Result<PathBuf> {
    let built = cargo::build(&mut cargo::command(BUILD))?;
    let executable = built.into_iter().find(|it| it.name == name);
    Ok(executable
        .with_context(|| format!("Cargo did not build {name}"))?
        .path)
}
