//! Checks each published crate by itself: with no feature, and then with each one alone.
//!
//! `cargo hack --each-feature` would replace only the inner loop, and would be one more program to
//! install. The list of published crates and the check of their dependencies would stay.

use std::iter;

use anyhow::{Context, Result, ensure};

use crate::{cargo, process, published};

/// What only the command line uses.
const COMMAND_LINE_CRATES: [&str; 5] = ["anyhow", "bytesize", "clap", "indicatif", "signal-hook"];

pub fn check() -> Result<String> {
    let mut builds = 0;
    for package in published::crates()? {
        let selection = format!("--package {} --no-default-features", package.name);
        for feature in iter::once("").chain(package.features()) {
            let mut clippy = cargo::checking(&format!("clippy {selection} --features={feature}"));
            process::run(clippy.args(["--", "--deny", "warnings"]))?;
            builds += 1;
        }
        require_no_command_line(&selection).context(package.name)?;
    }
    Ok(format!("{builds} builds"))
}

fn require_no_command_line(selection: &str) -> Result<()> {
    let mut tree = cargo::command(&format!("tree {selection} --edges=no-dev --prefix=none"));
    for line in process::read(tree.arg("--color=never"))?.lines() {
        let name = line.split(' ').next().unwrap_or_default();
        ensure!(
            !COMMAND_LINE_CRATES.contains(&name),
            "the library depends on {name}"
        );
    }
    Ok(())
}
