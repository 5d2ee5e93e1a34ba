//! Two hosts of two ranks, whose cable loses everything for a while.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};
use std::{fs, thread};

use tensorverbs::tensor_transport::{ConnectionError, ErrorKind};
use tensorverbs::{Error, Group, Link, Result};

use crate::support::traffic::{Round, Training};
use crate::support::two_hosts::{set_cable_cut, with_two_hosts};
use crate::support::{Job, SharedFolder, assert_mentions, clock, eventually};

const HOSTS: [&str; 4] = ["1", "2", "2", "1"];

fn job(peer_timeout: &'static str) -> Job {
    Job::new(Link::Tcp, HOSTS.len())
        .in_namespaces(&HOSTS)
        .env("MASTER_ADDR", "192.0.2.1")
        .env("TENSORVERBS_LINK", "auto")
        .env("TENSORVERBS_PEER_TIMEOUT", peer_timeout)
}

/// Counts its rounds, and goes on until rank 0 says that it is enough.
fn work(group: &Group, rounds: &AtomicU64, is_enough: &AtomicBool) -> Result<()> {
    let largest = 2 << 20;
    let mut training = Training::new(group, largest / 16)?;
    let mut stops = [0u8];
    while stops == [0] {
        let seed = rounds.load(Relaxed);
        Round { seed, largest }.everything(group)?;
        training.step()?;
        stops = [is_enough.load(Relaxed).into()];
        group.broadcast(&mut stops, 0)?;
        rounds.fetch_add(1, Relaxed);
    }
    Ok(())
}

/// Rank 0 runs `meddle` beside the work, once that is under way.
fn work_while(meddle: impl FnOnce(&AtomicU64) + Send) -> (Group, Result<()>) {
    let group = tensorverbs::join_from_env().unwrap();
    let (rounds, is_enough) = (AtomicU64::new(0), AtomicBool::new(false));
    let outcome = thread::scope(|scope| {
        if group.rank() == 0 {
            scope.spawn(|| {
                eventually(|| rounds.load(Relaxed) > 0);
                meddle(&rounds);
                is_enough.store(true, Relaxed);
            });
        }
        work(&group, &rounds, &is_enough)
    });
    (group, outcome)
}

#[test]
#[ignore = "needs iproute2 and user namespaces"]
fn a_short_one_changes_no_result() {
    with_two_hosts(|| {
        job("30").run_unjoined(|_| {
            let (_, outcome) = work_while(|rounds| {
                set_cable_cut(true);
                let before = rounds.load(Relaxed);
                thread::sleep(Duration::from_millis(1200));
                assert!(rounds.load(Relaxed) <= before + 1, "nothing was cut");
                set_cable_cut(false);
                eventually(|| rounds.load(Relaxed) > before + 1);
            });
            outcome.unwrap();
        });
    });
}

#[test]
#[ignore = "needs iproute2 and user namespaces"]
fn a_long_one_ends_every_rank_and_they_can_join_again_afterwards() {
    const PEER_TIMEOUT: Duration = Duration::from_secs(3);
    with_two_hosts(|| {
        let folder = SharedFolder::new();
        job("3").sharing(&folder).run_unjoined(|rank| {
            let (group, outcome) = work_while(|rounds| {
                set_cable_cut(true);
                clock::mark(&folder.join("cut"));
                // The last round before the cut must not be the last of the work.
                let before = rounds.load(Relaxed);
                thread::sleep(PEER_TIMEOUT / 2);
                assert!(rounds.load(Relaxed) <= before + 1, "nothing was cut");
            });
            let Err(Error::Transport(error)) = outcome else {
                panic!("{outcome:?}");
            };
            clock::assert_within(3 * PEER_TIMEOUT, &folder.join("cut"));
            let is_typed = matches!(
                error.kind(),
                ErrorKind::Connection(ConnectionError::Silent(PEER_TIMEOUT))
                    | ErrorKind::Poisoned(_)
            );
            assert!(is_typed, "{error}");
            assert_mentions(&error, &["silent", "TENSORVERBS_PEER_TIMEOUT"]);
            let start = Instant::now();
            group.barrier().unwrap_err();
            assert!(start.elapsed() < 2 * PEER_TIMEOUT);

            drop(group);
            fs::write(folder.join(rank.to_string()), "").unwrap();
            eventually(|| (0..HOSTS.len()).all(|it| folder.join(it.to_string()).exists()));
            if rank == 0 {
                set_cable_cut(false);
            }
            work_while(|_| ()).1.unwrap();
        });
    });
}
