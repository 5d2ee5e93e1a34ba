//! Runs a script on two guests, as the two ranks of a job on one RDMA device each.

use std::ffi::OsString;
use std::fs;
use std::time::Duration;

use anyhow::Result;

use super::MASTER_PORT;
use crate::soft_roce::{self, FIRST_ADDRESS, Guests};

const LIMIT_OF_A_ROUND: Duration = Duration::from_secs(600);

/// Returns what the script added to the file `$RESULTS`. The guests reach only each other, so the
/// key need not be secret.
pub fn run(script: &str, arguments: &[OsString], rounds: usize) -> Result<String> {
    let script = format!(
        "set -euo pipefail
        export RANK=$((HOST - 1)) WORLD_SIZE=2 MASTER_ADDR={FIRST_ADDRESS} MASTER_PORT={MASTER_PORT}
        export TENSORVERBS_KEY=benchmark TENSORVERBS_NICS=rxe0 RESULTS=/run/job/results
        {script}"
    );
    let shell = ["bash", "-c", &script, "bash"].map(OsString::from);
    let job = soft_roce::job_folder()?;
    let results = job.path().join("results");
    fs::write(&results, "")?;
    let guests = Guests::new(2, LIMIT_OF_A_ROUND.saturating_mul(rounds.try_into()?));
    guests.run(&job, &[&shell[..], arguments].concat())?;
    Ok(fs::read_to_string(results)?)
}
