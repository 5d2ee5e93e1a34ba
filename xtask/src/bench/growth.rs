//! `cargo xtask bench growth`: how costs grow with regions, tensors in flight and ranks.

use anyhow::{Result, ensure};

use crate::{cargo, process};

/// The model of the schedules is in that crate's unit tests. It counts, so any profile will do.
const MODEL: &str = "test -p gradient-sync --lib -- --ignored --nocapture --quiet traffic::table";

pub fn main(mut args: lexopt::Parser) -> Result<()> {
    if let Some(argument) = args.next()? {
        return Err(argument.unexpected().into());
    }
    process::run(&mut cargo::command("bench --bench growth"))?;
    let output = process::read(&mut cargo::command(MODEL))?;
    let is_harness = |line: &str| {
        ["running ", ".", "test "]
            .iter()
            .any(|it| line.starts_with(it))
    };
    let table = Vec::from_iter(output.lines().filter(|line| !is_harness(line))).join("\n");
    ensure!(table.contains('|'), "the model printed no table");
    println!("\n{}", table.trim());
    Ok(())
}
