//! What a join says at `warn`.

use std::sync::Mutex;
use std::{fs, thread};

use tensorverbs::Link;
use tracing_subscriber::filter::LevelFilter;

use crate::support::{Job, SharedFolder, assert_mentions, eventually};

on_every_link!(a_healthy_join_and_leave_warn_of_nothing);

/// Starts to record this process's warnings, and returns a way to read them.
pub fn record() -> impl Fn() -> String {
    let log = tempfile::NamedTempFile::new().unwrap();
    tracing_subscriber::fmt()
        .with_max_level(LevelFilter::WARN)
        .with_ansi(false)
        .with_writer(Mutex::new(log.reopen().unwrap()))
        .init();
    move || fs::read_to_string(log.path()).unwrap()
}

fn a_healthy_join_and_leave_warn_of_nothing(link: Link) {
    Job::new(link, 4).run_unjoined(|_| {
        let warnings = record();
        for _ in 0..if link == Link::Rdma { 1 } else { 10 } {
            drop(tensorverbs::join_from_env().unwrap());
        }
        assert_eq!(warnings(), "");
    });
}

#[test]
fn every_rank_that_waits_says_for_whom() {
    let folder = SharedFolder::new();
    // Rank 2 is late in the first copy, and rank 0 in the second.
    let job = Job::new(Link::Tcp, 3).copies(2).sharing(&folder);
    job.run_unjoined(|rank| {
        let (copy, warnings) = (Job::copy(), record());
        let late = [2, 0][copy];
        let has_warned = |rank| folder.join(format!("{copy} {rank}"));
        let join = || tensorverbs::join_from_env().unwrap().barrier().unwrap();
        if rank == late {
            eventually(|| (0..3).all(|other| other == late || has_warned(other).exists()));
            return join();
        }
        let joining = thread::spawn(join);
        eventually(|| warnings().ends_with('\n'));
        fs::write(has_warned(rank), "").unwrap();
        joining.join().unwrap();
        let expected = format!("rank {rank} is still waiting for rank {late} ");
        assert_mentions(warnings(), &[&expected]);
        assert_eq!(warnings().lines().count(), 1, "{}", warnings());
    });
}
