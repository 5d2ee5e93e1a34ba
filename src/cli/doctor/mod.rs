//! `tensorverbs doctor`: a survey gathers facts, a diagnosis finds the problems in them, and a
//! report is printed as text or JSON.

mod diagnosis;
mod gather;
mod pairs;
mod report;
mod survey;
mod text;

use std::io::{self, Write};

use anyhow::{Context, Result, ensure};

use self::report::{Host, Report};
use crate::cm_endpoint::environment::variable;
use crate::gradient_sync::JoinError;
use crate::{Error, Group, GroupBuilder};

const EXAMPLES: &str = "\
Examples:
  tensorverbs doctor                                    # this host
  tensorverbs doctor --json | jq '.hosts[].problems'
  tensorverbs launch --ranks 3 -- tensorverbs doctor    # and every pair of ranks
  srun --nodes 4 tensorverbs doctor";

/// Show what this host offers, which link a peer would get, and how to mend each problem.
///
/// As the ranks of a job, it also tests every pair of them, and rank 0 prints for all. The exit
/// status is 0 whatever is wrong with a host, and 1 if the join or a pair fails.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Arguments {
    /// Print one JSON object.
    #[arg(long)]
    json: bool,
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let mut host = survey::this_host();
    let job = job().unwrap_or_else(|error| {
        host.clues.bad_settings.push(error.to_string());
        None
    });
    host.problems = diagnosis::of_host(&host);
    match job.map(GroupBuilder::join) {
        Some(Ok(group)) => examine_job(&group, &host, arguments),
        alone => {
            print(&Report::new(vec![host], Vec::new()), arguments)?;
            Ok(alone.transpose().map(drop)?)
        }
    }
}

/// The job that this process is a rank of, if any.
fn job() -> Result<Option<GroupBuilder>, Error> {
    match GroupBuilder::from_env() {
        Err(Error::Unset { name: "RANK", .. }) if variable("WORLD_SIZE").is_none() => Ok(None),
        Err(Error::Join(JoinError::NotATask { .. })) => Ok(None),
        other => other.map(Some),
    }
}

fn examine_job(group: &Group, own: &Host, arguments: &Arguments) -> Result<()> {
    let pairs = pairs::test_all(group)?;
    let failed = pairs.iter().filter(|pair| pair.error.is_some()).count();
    let (hosts, count) = (gather::from_all(group, own)?, pairs.len());
    if group.rank() == 0 {
        let mut report = Report::new(report::merge_alike(hosts), pairs);
        report.problems = diagnosis::of_pairs(&report.hosts, &report.pairs);
        print(&report, arguments)?;
    }
    // A launcher stops rank 0 once another has failed, so the report must be out before that.
    group.barrier()?;
    ensure!(failed == 0, "{failed} of {count} pairs of ranks failed");
    Ok(())
}

fn print(report: &Report, arguments: &Arguments) -> Result<()> {
    let text = match arguments.json {
        true => serde_json::to_string_pretty(report)? + "\n",
        false => text::of(report),
    };
    match io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        written => written.context("cannot print"),
    }
}
