//! The libraries' log, on the standard error.

use std::io::{self, Write};
use std::process::Command;
use std::sync::OnceLock;

use tensorverbs::cm_endpoint::environment;
use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::prelude::*;

use crate::exit::{self, Usage};

const VARIABLE: &str = "TENSORVERBS_LOG";
const EXPECTED: &str = "off, error, warn, info, debug or trace, \
    or a list such as warn,cm_endpoint=debug";
const CRATES: [&str; 6] = [
    "verbs_core",
    "mr_registry",
    "cm_endpoint",
    "gpu_direct",
    "tensor_transport",
    "gradient_sync",
];

/// The level that `-v` chose.
static CHOSEN: OnceLock<LevelFilter> = OnceLock::new();

/// `verbosity` is the number of times that `-v` was given, which outranks the variable.
pub fn start(verbosity: u8) -> Result<(), Usage> {
    let filter = match verbosity {
        0 => environment::parsed(VARIABLE, EXPECTED, parse)
            .map_err(|error| Usage(error.to_string()))?
            .unwrap_or_else(|| Targets::new().with_default(LevelFilter::WARN)),
        1 => Targets::new().with_default(*CHOSEN.get_or_init(|| LevelFilter::DEBUG)),
        _ => Targets::new().with_default(*CHOSEN.get_or_init(|| LevelFilter::TRACE)),
    };
    let lines = tracing_subscriber::fmt::layer()
        .with_ansi(false)
        .with_writer(|| Line);
    tracing_subscriber::registry()
        .with(filter)
        .with(lines)
        .init();
    Ok(())
}

/// Has a rank log what `-v` asked for.
pub fn pass_on(rank: &mut Command) {
    rank.envs(CHOSEN.get().map(|level| (VARIABLE, level.to_string())));
}

fn parse(text: &str) -> Option<Targets> {
    let text = text.replace(' ', "").replace('-', "_").to_lowercase();
    let filter: Targets = text.trim_matches(',').parse().ok()?;
    // A misspelt level would pass for a target, and turn the log off.
    let is_ours = |target: &str| CRATES.contains(&target.split("::").next().unwrap_or(target));
    let default = filter.default_level().unwrap_or(LevelFilter::WARN);
    let is_known = filter.iter().all(|(target, _)| is_ours(target));
    is_known.then(|| filter.with_default(default))
}

/// Each write is one whole event.
struct Line;

impl Write for Line {
    fn write(&mut self, event: &[u8]) -> io::Result<usize> {
        exit::say(String::from_utf8_lossy(event).trim_end());
        Ok(event.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
