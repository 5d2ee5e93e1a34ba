//! The command line.

mod bench;
mod exit;
mod launch;
mod model;
mod options;
mod ranks;

use std::process::ExitCode;

use clap::Parser;

/// Move tensors between processes, over RDMA, shared memory or TCP.
#[derive(Parser)]
#[command(version)]
enum Command {
    Bench(bench::Arguments),
    Serve(model::serve::Arguments),
    Fetch(model::fetch::Arguments),
    Launch(launch::Arguments),
}

fn main() -> ExitCode {
    exit::report(match Command::parse() {
        Command::Bench(arguments) => bench::run(&arguments),
        Command::Serve(arguments) => model::serve::run(&arguments),
        Command::Fetch(arguments) => model::fetch::run(&arguments),
        Command::Launch(arguments) => launch::run(&arguments),
    })
}
