//! `cargo xtask soak`: the soak test of the root package, for longer than CI runs it.

use std::ffi::OsString;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result};
use lexopt::prelude::*;

use crate::cargo;
use crate::process::{Output, Process};
use crate::soft_roce::{self, Guests};

/// For a guest's boot, the warm-up and the last sample.
const MARGIN: Duration = Duration::from_secs(600);

pub fn main(mut args: lexopt::Parser) -> Result<()> {
    let (mut minutes, mut is_emulated) = (20u32, false);
    while let Some(arg) = args.next()? {
        match arg {
            Long("minutes") => minutes = args.value()?.parse::<std::num::NonZeroU32>()?.get(),
            Long("soft-roce") => is_emulated = true,
            other => return Err(other.unexpected().into()),
        }
    }
    if is_emulated {
        soft_roce::prepare()?;
    }
    let built = cargo::build(&mut cargo::command(
        "test --no-run --package tensorverbs --test soak",
    ))?;
    let test = built.into_iter().find(|it| it.name == "soak");
    let test = test.context("Cargo did not build the soak test")?;

    let seconds = 60 * u64::from(minutes);
    let limit = Duration::from_secs(seconds) + MARGIN;
    let mut words: Vec<OsString> = vec![
        "env".into(),
        format!("TENSORVERBS_TEST_SOAK_SECONDS={seconds}").into(),
        test.path.into(),
        "--nocapture".into(),
    ];
    if is_emulated {
        words.push("--ignored".into());
        return Guests::new(1, limit).run(&soft_roce::job_folder()?, &words);
    }
    let mut command = Command::new(&words[0]);
    command.args(&words[1..]);
    Process::spawn("the soak", command, Output::Inherited)?.wait(limit)
}
