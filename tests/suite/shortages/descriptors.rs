//! File descriptors.

use std::fs::{self, File};
use std::time::Duration;
use std::{env, iter, thread};

use rustix::process::Resource;
use tensorverbs::{Error, GroupBuilder, Link, Node, NodeBuilder, Result};

use super::set_limit;
use crate::support::clock::load_during;
use crate::support::traffic::{Round, Training, swap};
use crate::support::{Job, SharedFolder, assert_mentions, eventually};

on_every_link!(a_caller_that_runs_out_at_any_stage_says_so);

const LIMIT: u64 = 200;
const REMEDY: [&str; 1] = ["ulimit -n"];
/// Enough for the pool to grow, and for TCP to send pages.
const ROUND: Round = Round {
    seed: 0,
    largest: 1 << 20,
};

/// Holds all the descriptors that this process may have, but so many.
fn hoard(spare: usize) -> Vec<File> {
    set_limit(Resource::Nofile, Some(LIMIT));
    let mut files = Vec::from_iter(iter::from_fn(|| File::open("/dev/null").ok()));
    files.truncate(files.len() - spare);
    files
}

fn node() -> Result<Node> {
    let host = env::var("MASTER_ADDR").unwrap().parse().unwrap();
    Ok(NodeBuilder::from_env()?.bind(host).build()?)
}

/// The process is new, so this also meets whatever is loaded or opened once and then remembered.
fn a_caller_that_runs_out_at_any_stage_says_so(link: Link) {
    const MOST_SPARE: usize = 40;
    let folder = SharedFolder::new();
    let (address, finished) = (folder.join("address"), folder.join("finished"));
    let round = Round {
        largest: if link == Link::Rdma { 20_000 } else { 3 << 20 },
        ..ROUND
    };
    Job::new(link, 2).sharing(&folder).run_unjoined(|rank| {
        if rank == 0 {
            let node = node().unwrap();
            let draft = folder.join("draft");
            fs::write(&draft, node.peer().address().unwrap().to_string()).unwrap();
            fs::rename(draft, &address).unwrap();
            while !finished.exists() {
                let caller = node.accept().timeout(Duration::from_millis(50)).wait();
                // The caller hangs up at its first error.
                if let Ok(Err(error)) = caller.map(|caller| round.with_peer(&node, caller)) {
                    assert!(!error.to_string().contains("timed out"), "{error}");
                }
            }
            return;
        }
        eventually(|| address.exists());
        let address = fs::read_to_string(&address).unwrap();
        let call = || {
            let node = node()?;
            let peer = node.connect(&address).wait()?;
            assert_eq!(node.report(peer).unwrap().link, link);
            round.with_peer(&node, peer)
        };
        let attempt = |spare| {
            let _hoard = hoard(spare);
            call().err()
        };
        let errors = Vec::from_iter((0..MOST_SPARE).map_while(attempt));
        fs::write(&finished, "").unwrap();
        let unclear = |error: &&Error| !error.to_string().contains(REMEDY[0]);
        let unclear = Vec::from_iter(errors.iter().filter(unclear));
        assert!(unclear.is_empty(), "{unclear:#?}");
        assert!((5..MOST_SPARE).contains(&errors.len()), "{errors:#?}");
    });
}

#[test]
fn a_rank_that_runs_out_at_any_stage_of_a_job_says_so_and_the_next_job_works() {
    const MOST_SPARE: usize = 22;
    let folder = SharedFolder::new();
    // All at once, since a rank that never hears from the other waits for its timeout.
    let job = Job::new(Link::Shm, 2).copies(2 * (MOST_SPARE + 1));
    job.sharing(&folder).run_unjoined(|rank| {
        let (spare, is_short) = (Job::copy() / 2, Job::copy() % 2 == rank);
        let work = |timeout| {
            let builder = GroupBuilder::from_env()?;
            let group = builder.timeout(Duration::from_secs(timeout)).join()?;
            ROUND.everything(&group)?;
            Training::new(&group, 1000)?.step()
        };
        let meet = |name: &str| {
            let file = |rank| folder.join(format!("{name} {} {rank}", Job::copy()));
            fs::write(file(rank), "").unwrap();
            eventually(|| file(1 - rank).exists());
        };
        meet("started");
        let hoard = is_short.then(|| hoard(spare));
        let outcome = work(if spare == MOST_SPARE { 90 } else { 6 });
        drop(hoard);
        meet("tried");
        work(90).unwrap();
        match outcome {
            Ok(()) => assert!(spare > 5),
            Err(error) if spare == MOST_SPARE => panic!("{error}"),
            Err(error) if is_short => assert_mentions(error, &REMEDY),
            Err(_) => {}
        }
    });
}

#[test]
fn a_node_with_none_left_keeps_its_peers_and_lets_callers_wait() {
    for link in [Link::Shm, Link::Tcp] {
        Job::new(link, 2).run(|group| {
            let (own, other) = (group.transport(), group.peer(1 - group.rank()).unwrap());
            // The short rank's pool has room, and the other's makes slabs that it cannot take.
            if group.rank() == 0 {
                drop(own.zeros::<u8>([32 << 20]).unwrap());
            }
            let hoard = (group.rank() == 0).then(|| hoard(0));
            let (seed, largest) = (0, 3 << 20);
            Round { seed, largest }.collectives(&group).unwrap();

            if group.rank() == 1 {
                let caller = node().unwrap();
                let calling = caller.connect(other.address().unwrap());
                swap(own, other, &[]).unwrap();
                assert_eq!(calling.wait().unwrap(), other);
            } else {
                let error = own.zeros::<u8>([64 << 20]).unwrap_err();
                assert_mentions(error, &["200 open files", "ulimit -n"]);
                swap(own, other, &[]).unwrap();
                let load = load_during(|| thread::sleep(Duration::from_millis(500)));
                assert!(load < 0.05, "{load} of a core");
                drop(hoard);
            }
            Round { seed, largest }.everything(&group).unwrap();
        });
    }
}
