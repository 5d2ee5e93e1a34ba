//! `cargo xtask bench parameters`, `checkpoint` and `candle`: the parameter server on two ranks.

use std::process::Command;

use anyhow::{Context, Result, ensure};

use super::rounds::{self, Times};
use crate::python::{Python, USUAL_TORCH};
use crate::{cargo, process};

pub fn main(part: &str, args: lexopt::Parser) -> Result<()> {
    let (features, python) = match part {
        "candle" => ("--features candle", None),
        _ => ("", Some(Python::with_torch(USUAL_TORCH)?)),
    };
    let build = format!("build --release --bin tensorverbs --bench training {features}");
    let built = cargo::build(&mut cargo::command(&build))?;
    let path_of = |name| built.iter().find(|it| it.name == name).context(name);
    let (launcher, rank) = (path_of("tensorverbs")?, path_of("training")?);
    rounds::table(args, |times| {
        let mut ours = Command::new(&launcher.path);
        ours.args(["launch", "--ranks", "2", "--"]).arg(&rank.path);
        measure(ours.env("RAYON_NUM_THREADS", "1").arg(part), times)?;
        (python.iter())
            .try_for_each(|it| measure(it.command("xtask/peers/training.py").arg(part), times))
    })
}

fn measure(command: &mut Command, times: &mut Times) -> Result<()> {
    let folder = rounds::folder_on_disk()?;
    let (output, before) = (process::read(command.arg(folder.path()))?, times.len());
    for line in output.lines().map(|it| it.trim_start_matches("[rank 0] ")) {
        if let [row, column, time] = Vec::from_iter(line.split('|'))[..] {
            times.push((row.into(), column.into(), time.parse()?));
        }
    }
    ensure!(times.len() > before, "no time was printed:\n{output}");
    Ok(())
}
