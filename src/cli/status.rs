//! `tensorverbs status`.

use std::fs;
use std::io::{self, Write};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, bail};

use crate::cli::exit;
use crate::status::{self, ANSWER_TIMEOUT, Survey};
use crate::{Config, TransportError};

const EXAMPLES: &str = "\
Examples:
  tensorverbs status
  tensorverbs status --json | jq '.groups[].ranks[] | select(.state == \"late\")'
  tensorverbs status --trace calls.json      # for https://ui.perfetto.dev";

/// Show what every rank of this host's jobs is doing, and who is late, frozen or dead.
///
/// Run it on any host of a job, with the job's key. It works while the job is stuck. The exit status
/// is 0 whatever state a job is in, and 1 if no job is found.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Arguments {
    /// Print one JSON object.
    #[arg(long)]
    json: bool,

    /// Also write each rank's latest calls there, as a trace that Perfetto opens.
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,

    /// Show only the groups that have this process.
    #[arg(long)]
    pid: Option<u32>,

    /// How long a rank has to answer, before it counts as frozen [default: 2].
    #[arg(long, value_name = "SECONDS", value_parser = seconds)]
    timeout: Option<Duration>,
}

fn seconds(text: &str) -> Result<Duration, &'static str> {
    let number = text.trim().parse().ok().filter(|&number| number > 0.0);
    let time = number.and_then(|number| Duration::try_from_secs_f64(number).ok());
    time.ok_or("write a number of seconds above 0, such as 2.5")
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let config = Config::from_env().map_err(TransportError::from)?;
    let mut survey = status::of_host(config, arguments.timeout.unwrap_or(ANSWER_TIMEOUT))?;
    let found = survey.groups.len();
    if let Some(pid) = arguments.pid {
        (survey.groups).retain(|group| group.ranks.iter().any(|it| it.process == Some(pid)));
    }
    let remarks = remarks(&survey);
    if arguments.json {
        print(serde_json::to_string_pretty(&survey)?)?;
    }
    match (&survey.groups[..], arguments.pid) {
        ([], Some(pid)) if found > 0 => bail!("no group that was found has process {pid}"),
        ([], _) if remarks.is_empty() => bail!(
            "no job is running on this host; run this on one of a job's hosts, and in its container, \
             once its ranks have joined"
        ),
        ([], _) => bail!("no job here has answered: {}", remarks.join("; and ")),
        _ if arguments.json => {}
        (groups, _) => print(Vec::from_iter(groups.iter().map(ToString::to_string)).join("\n\n"))?,
    }
    remarks
        .iter()
        .for_each(|it| exit::say(format!("not shown: {it}")));
    let Some(path) = &arguments.trace else {
        return Ok(());
    };
    fs::write(path, status::trace(&survey.groups)).with_context(|| format!("cannot write {path:?}"))
}

/// About the processes that are in no group of the report.
fn remarks(survey: &Survey) -> Vec<String> {
    let ids = survey.silent.iter().flatten().map(|id| format!(" {id}"));
    let silent = format!(
        "no answer, being frozen or too busy for --timeout (pid{})",
        String::from_iter(ids)
    );
    let other_key = "another key; run this as the job's user, or with its TENSORVERBS_KEY";
    let other_release = "another release; use the `tensorverbs` program that came with it";
    let kinds = [
        (survey.silent.len(), ["gives", "give"], &*silent),
        (survey.with_another_key, ["holds", "hold"], other_key),
        (survey.of_another_release, ["runs", "run"], other_release),
    ];
    let remark = |(count, [one, several], what): (usize, [&str; 2], &str)| match count {
        0 => None,
        1 => Some(format!("1 process {one} {what}")),
        _ => Some(format!("{count} processes {several} {what}")),
    };
    kinds.into_iter().filter_map(remark).collect()
}

fn print(text: String) -> Result<()> {
    match io::stdout().write_all((text + "\n").as_bytes()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        written => written.context("cannot print"),
    }
}
