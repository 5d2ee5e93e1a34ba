//! The `tensorverbs` program, for packages that ship it inside another executable.

mod bench;
mod doctor;
mod exit;
mod launch;
mod log;
mod model;
mod options;
mod ranks;
mod status;

use std::ffi::OsString;

use clap::Parser;

pub use self::log::forward_log;
use crate::cm_endpoint::environment;

const EXAMPLES: &str = "\
Examples:
  tensorverbs doctor
  tensorverbs launch --ranks 4 -- ./train --epochs 3
  tensorverbs status
  tensorverbs bench allreduce --ranks 4 --bytes 4KiB,16MiB
  tensorverbs serve model.safetensors --listen 0.0.0.0:29700
  tensorverbs fetch trainer:29700 --output model.safetensors
  tensorverbs export runs/7 --output model.safetensors

Settings come from TENSORVERBS_ variables, such as TENSORVERBS_KEY and TENSORVERBS_LINK.
The exit status is 0, 1 for a failure, or 2 for wrong usage.";

/// Move tensors between processes, over RDMA, shared memory or TCP.
#[derive(Parser)]
#[command(version, after_help = EXAMPLES)]
struct Arguments {
    /// Log each connection and operation. Twice logs everything.
    #[arg(short, long, global = true, action = clap::ArgAction::Count)]
    verbose: u8,

    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
    Doctor(doctor::Arguments),
    Launch(launch::Arguments),
    Status(status::Arguments),
    Bench(bench::Arguments),
    Serve(model::serve::Arguments),
    Fetch(model::fetch::Arguments),
    Export(model::export::Arguments),
}

/// Runs the program on `arguments`, which leave out its name, and returns its exit status.
///
/// It takes over the process's signals and its `tracing` subscriber, so the process should end
/// afterwards. `bench` starts the program again for each rank. `itself` is the command that does
/// so, with its first arguments, if that is not simply the current executable.
pub fn run(arguments: impl IntoIterator<Item = OsString>, itself: Option<&[OsString]>) -> u8 {
    let mut words = Vec::from_iter(["tensorverbs".into()].into_iter().chain(arguments));
    if let Some(command) = words.get_mut(1)
        && !command.as_encoded_bytes().starts_with(b"-")
    {
        *command = options::tidy(command).into();
    }
    let Arguments { verbose, command } = match Arguments::try_parse_from(words) {
        Ok(arguments) => arguments,
        Err(help) => {
            // If it fails there is nobody to tell.
            let _ = help.print();
            return if help.use_stderr() { 2 } else { 0 };
        }
    };
    if let Err(error) = log::start(verbose) {
        return exit::report(Err(error.into()));
    }
    for unknown in environment::unknown() {
        exit::say(format!("warning: {unknown}"));
    }
    exit::report(match command {
        Command::Doctor(arguments) => doctor::run(&arguments),
        Command::Launch(arguments) => launch::run(&arguments),
        Command::Status(arguments) => status::run(&arguments),
        Command::Bench(arguments) => bench::run(&arguments, itself),
        Command::Serve(arguments) => model::serve::run(&arguments),
        Command::Fetch(arguments) => model::fetch::run(&arguments),
        Command::Export(arguments) => model::export::run(&arguments),
    })
}
