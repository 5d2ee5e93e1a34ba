//! Runs tests of the unsafe paths under valgrind's memcheck, with the processes that they start.

use std::process::Command;
use std::sync::Mutex;
use std::time::{Duration, Instant};
use std::{fs, iter, thread};

use anyhow::{Context, Result, ensure};

use super::libtest;
use crate::cargo::{self, Executable};
use crate::packages::{self, Package};
use crate::process::{Output, Process, find_program};

/// A test binary's name, and its arguments. The longest runs come first.
pub type Run = (&'static str, &'static str);

/// For CI.
pub const BRIEF: &[Run] = &[
    ("suite", "steps::shm::steps_do spread::tcp::the_known_cases"),
    (
        "transport",
        "strided_sources cancelling_gives a_held_buffer only_sealed a_bad_batch tensors::parts",
    ),
    (
        "connections",
        "every_size_arrives every_kind_of_memory scattered a_revoked_lease a_refused_call",
    ),
    ("memory", "adopt:: a_buffer_outlives trimming_releases"),
    ("global_allocator", "contents_survive unusual an_exiting"),
    (
        "gradient_sync",
        "empty_and_single narrow_floats gradients::",
    ),
    ("cm_endpoint", "copy::"),
    MEMCHECK_SEES_THE_POOL,
];

/// It leaves out what times, counts or limits something that valgrind changes, and forks beside
/// other threads, whose memory the child loses.
pub const THOROUGH: &[Run] = &[
    (
        "suite",
        "steps_do the_known_cases narrow_floats started_calls shm::long_buffers",
    ),
    (
        "transport",
        "batches:: callbacks:: communicators:: endings:: exports:: keyed:: paired:: \
         publishing:: tensors:: checksums",
    ),
    (
        "connections",
        "by_value:: leases:: messages:: transfers:: a_goodbye a_dropped_peer a_forked_child \
         --skip=four_gibibytes",
    ),
    ("gradient_sync", "kernels:: optimizer::"),
    (
        "memory",
        "adopt:: hooks:: lookup:: names:: pool:: pool_model:: --skip=100_000 --skip=absurd",
    ),
    ("global_allocator", "--skip=a_forked_child"),
    (
        "cm_endpoint",
        "copy:: link::tcp:: link::shm::bulk:: sixteen_full_queues unlike_devices a_named_link_outlives",
    ),
    ("device", "simulated --skip=a_forked_child"),
    MEMCHECK_SEES_THE_POOL,
];

const MEMCHECK_SEES_THE_POOL: Run = ("mr_registry", "--include-ignored memcheck::");

const VALGRIND: Package = ("valgrind", || find_program("valgrind").is_some());

const ERROR_MARKER: &str = "memcheck-error";

const OPTIONS: [&str; 5] = [
    "--quiet",
    "--trace-children=yes",
    // Otherwise a thread that spins keeps the one that it waits for from running.
    "--fair-sched=yes",
    "--leak-check=full",
    "--show-leak-kinds=definite",
];

/// For one run.
const LIMIT: Duration = Duration::from_secs(1800);

/// `build` is a Cargo command that builds the workspace's tests.
pub fn check(mut build: Command, runs: &[Run]) -> Result<String> {
    packages::require(&[&[VALGRIND]])?;
    let built = cargo::build(&mut build)?;
    let waiting = Mutex::new(runs.iter());
    let work = || {
        let next = || waiting.lock().ok()?.next();
        let run = |run: &Run| run_one(&built, run).with_context(|| format!("in {}", run.0));
        Vec::from_iter(iter::from_fn(next).map(run))
    };
    let cores = thread::available_parallelism()?.get();
    let passed = thread::scope(|scope| {
        let workers = Vec::from_iter((0..cores).map(|_| scope.spawn(work)));
        let outcomes = (workers.into_iter()).flat_map(|it| it.join().expect("it does not panic"));
        outcomes.sum::<Result<usize>>()
    })?;
    Ok(format!("{passed} tests, with no error or leak"))
}

/// Returns the number of tests.
fn run_one(built: &[Executable], &(name, arguments): &Run) -> Result<usize> {
    let binary = built.iter().find(|it| it.is_test && it.name == name);
    let binary = binary.context("it was not built")?;
    let (logs, start) = (tempfile::tempdir()?, Instant::now());
    let suppressions = cargo::workspace_root().join("xtask/src/test/valgrind.supp");
    let mut command = Command::new("valgrind");
    command.args(OPTIONS).args([
        // An exit status would not do, since tests kill their children.
        format!("--log-file={}/%p", logs.path().display()),
        format!("--error-markers={ERROR_MARKER},"),
        format!("--suppressions={}", suppressions.display()),
    ]);
    command
        .arg(&binary.path)
        .current_dir(&binary.package_folder);
    command.arg("--test-threads=1");
    command.args(arguments.split_whitespace());
    let mut process = Process::spawn("valgrind", command, Output::Kept)?;
    let (ended, lines) = (process.wait(LIMIT), process.finish());

    let mut errors = 0;
    for log in fs::read_dir(logs.path())? {
        let log = fs::read_to_string(log?.path())?;
        errors += log.matches(ERROR_MARKER).count();
        print!("{log}");
    }
    ended.inspect_err(|_| println!("{}", lines.join("\n")))?;
    ensure!(errors == 0, "memcheck reported {errors} errors");
    for filter in (arguments.split_whitespace()).filter(|it| !it.starts_with("--")) {
        let has_run = |line: &String| line.contains(filter) && !line.contains("... ignored");
        ensure!(lines.iter().any(has_run), "no test matches {filter}");
    }
    let passed = libtest::passed(&lines);
    println!("{name}: {passed} tests in {} s", start.elapsed().as_secs());
    Ok(passed)
}
