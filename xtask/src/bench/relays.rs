//! `cargo xtask bench relays`: a model for many readers, each on a host with a slow link.

use std::process::Command;

use anyhow::{Context, Result};

use super::rounds;
use crate::{cargo, packages, process};

/// Each is a number of readers, and whether they relay.
const CASES: [(usize, bool); 4] = [(1, true), (4, true), (16, true), (4, false)];

pub fn main(args: lexopt::Parser) -> Result<()> {
    packages::require(&[packages::NAMESPACES])?;
    let built = cargo::build(&mut cargo::command("build --release --bench relays"))?;
    let program = built.iter().find(|it| it.name == "relays");
    let program = &program.context("Cargo built no program")?.path;
    rounds::table(args, |times| {
        for (readers, relays) in CASES {
            let mut command = Command::new("unshare");
            command.args([
                "--map-root-user",
                "--net",
                "--mount",
                "--pid",
                "--fork",
                "sh",
            ]);
            command.arg(cargo::workspace_root().join("xtask/src/bench/relays.sh"));
            command
                .arg(program)
                .args([readers.to_string(), relays.to_string()]);
            let output = process::read(
                command.env("TENSORVERBS_KEY", "for a network that nothing else is on"),
            )?;
            let column = if relays { "with relays" } else { "without" };
            times.push((
                format!("{readers} readers"),
                column.into(),
                output.trim().parse()?,
            ));
        }
        Ok(())
    })
}
