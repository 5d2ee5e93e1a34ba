//! The `tensorverbs` program.

use std::env;
use std::process::ExitCode;

fn main() -> ExitCode {
    tensorverbs::cli::run(env::args_os().skip(1), None).into()
}
