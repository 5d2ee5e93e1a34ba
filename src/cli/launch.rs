//! `tensorverbs launch`.

use std::ffi::OsString;
use std::process::Command;

use crate::cli::ranks::{self, Output};

const EXAMPLES: &str = "\
Examples:
  tensorverbs launch --ranks 4 -- ./train --epochs 3
  tensorverbs launch --ranks 4 --restarts 10 -- python elastic.py
  tensorverbs launch --ranks 3 -- tensorverbs doctor
  TENSORVERBS_LINK=tcp tensorverbs launch --ranks 2 -- ./train";

/// Start the ranks of a job on this machine.
///
/// Each gets RANK, LOCAL_RANK, WORLD_SIZE, LOCAL_WORLD_SIZE, and a MASTER_ADDR and MASTER_PORT on
/// loopback. Their output is prefixed by rank, signals are passed on, and when one fails the rest
/// are stopped.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Arguments {
    /// How many processes to start.
    #[arg(long, value_name = "N", value_parser = ranks::count())]
    ranks: usize,

    /// For an elastic job: start a rank that fails again, and let the others go on, up to N times in all.
    #[arg(long, value_name = "N", default_value_t = 0)]
    restarts: usize,

    /// The program that each rank runs, and its arguments.
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

pub fn run(arguments: &Arguments) -> anyhow::Result<()> {
    ranks::run(
        arguments.ranks,
        arguments.restarts,
        Output::Prefixed,
        || {
            let mut command = Command::new(&arguments.command[0]);
            command.args(&arguments.command[1..]);
            command
        },
    )
}
