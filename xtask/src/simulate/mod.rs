//! `cargo xtask simulate`: whole jobs on a virtual clock, from seeds.

mod planted;

use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result};
use lexopt::prelude::*;

use crate::{cargo, process};

const ALL_SEEDS: &str = "0..100000";
const ELASTIC: &str = "--elastic";
const BUILD: &str = "build --package tensorverbs-simulation";

pub fn main(mut args: lexopt::Parser) -> Result<()> {
    let mut arguments = vec!["--seeds".into(), ALL_SEEDS.into()];
    let (mut kind, mut is_traced) = (None, false);
    while let Some(arg) = args.next()? {
        match arg {
            Long("planted") => return planted::check_each(),
            Long("seeds") => arguments = vec!["--seeds".into(), args.value()?],
            Long("seed") => arguments = vec!["--seed".into(), args.value()?],
            Long("elastic") => kind = Some(ELASTIC),
            Long("weights") => kind = Some("--weights"),
            Long("trace") => is_traced = true,
            other => return Err(other.unexpected().into()),
        }
    }
    arguments.extend(is_traced.then(|| "--trace".into()));
    process::run(
        Command::new(build(
            cargo::command(BUILD).args(["--profile", "simulation"]),
        )?)
        .args(kind)
        .args(arguments),
    )
}

fn build(command: &mut Command) -> Result<PathBuf> {
    let program = cargo::build(command)?.pop();
    Ok(program.context("the simulation was not built")?.path)
}
