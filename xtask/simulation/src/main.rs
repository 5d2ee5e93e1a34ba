//! Runs whole jobs of the real libraries on a simulated system, and checks what comes of each call.

mod faults;
mod job;
mod os;
mod rank;
mod run;
mod seeds;
mod trace;
mod verdict;
mod work;

use std::process::ExitCode;

const USAGE: &str = "usage: simulation --seed SEED [--trace] | --seeds FIRST..END";

fn main() -> ExitCode {
    let arguments = Vec::from_iter(std::env::args().skip(1));
    let range = |text: &str| {
        let (first, end) = text.split_once("..")?;
        Some(first.parse().ok()?..end.parse().ok()?)
    };
    match Vec::from_iter(arguments.iter().map(String::as_str))[..] {
        ["--seed", seed, ref rest @ ..] if matches!(rest, [] | ["--trace"]) => {
            if let Ok(seed) = seed.parse() {
                run::run(seed, !rest.is_empty());
            }
        }
        ["--seeds", seeds] => {
            if let Some(seeds) = range(seeds) {
                return seeds::run_all(seeds);
            }
        }
        _ => {}
    }
    eprintln!("{USAGE}");
    ExitCode::from(2)
}
