//! The libraries' log, on the standard error or for another language's own log.

use std::io::{self, Write};
use std::process::Command;
use std::sync::OnceLock;

use tracing::{Level, Metadata};
use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::fmt::MakeWriter;
use tracing_subscriber::prelude::*;

use crate::cli::exit::{self, Usage};
use crate::cm_endpoint::{self, environment};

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
        0 => filter_from_env().map_err(|error| Usage(error.to_string()))?,
        1 => Targets::new().with_default(*CHOSEN.get_or_init(|| LevelFilter::DEBUG)),
        _ => Targets::new().with_default(*CHOSEN.get_or_init(|| LevelFilter::TRACE)),
    };
    let lines = tracing_subscriber::fmt::layer()
        .with_ansi(false)
        .with_writer(Lines(|_, line| exit::say(line)));
    // A subscriber that is there already stays.
    let _ = tracing_subscriber::registry()
        .with(filter)
        .with(lines)
        .try_init();
    Ok(())
}

/// Gives `sink` each event that `TENSORVERBS_LOG` lets through: its level, from `"ERROR"` and
/// `"WARN"` to `"TRACE"`, and its text. It does nothing if the process has a `tracing` subscriber.
///
/// `sink` runs on a node's threads and under its locks, so it must not block or use a node.
///
/// # Errors
/// If the variable has a bad value.
pub fn forward_log(sink: fn(&'static str, &str)) -> cm_endpoint::Result<()> {
    let lines = tracing_subscriber::fmt::layer()
        .with_ansi(false)
        .without_time()
        .with_level(false)
        .with_writer(Lines(sink));
    let subscriber = tracing_subscriber::registry().with(filter_from_env()?);
    if subscriber.with(lines).try_init().is_ok() {
        // Reading the filter has spent the libraries' one warning of these, with nobody listening.
        for unknown in environment::unknown() {
            tracing::warn!(target: "cm_endpoint::environment", "{unknown}");
        }
    }
    Ok(())
}

fn filter_from_env() -> cm_endpoint::Result<Targets> {
    let chosen = environment::parsed(VARIABLE, EXPECTED, parse)?;
    Ok(chosen.unwrap_or_else(|| Targets::new().with_default(LevelFilter::WARN)))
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

struct Lines(fn(&'static str, &str));

impl MakeWriter<'_> for Lines {
    type Writer = Line;

    fn make_writer(&self) -> Line {
        Line(self.0, Level::ERROR)
    }

    fn make_writer_for(&self, event: &Metadata<'_>) -> Line {
        Line(self.0, *event.level())
    }
}

/// Each write is one whole event.
struct Line(fn(&'static str, &str), Level);

impl Write for Line {
    fn write(&mut self, event: &[u8]) -> io::Result<usize> {
        self.0(self.1.as_str(), String::from_utf8_lossy(event).trim_end());
        Ok(event.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
