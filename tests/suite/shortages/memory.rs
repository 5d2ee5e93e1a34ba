//! Memory, address space and locked memory.

use std::fs;

use rustix::process::{Resource, geteuid};
use tensorverbs::{
    Group, GroupBuilder, Link, NodeBuilder, ParameterServer, Pool, ReduceOp, Sgd, Tensor,
};

use super::set_limit;
use crate::sandboxes::{assert_works, reason};
use crate::support::traffic::{Round, pattern};
use crate::support::{Job, assert_mentions, log, packets};

const ROOM: usize = 24 << 20;
const TOO_LONG: usize = 40 << 20;

/// Of two ranks, rank 1 gets a shortage from `leave`, which is told how many bytes to leave, or `None`
/// to end the shortage. Both ranks' errors must mention `words`.
pub fn assert_survives(
    join: impl Fn() -> Group,
    words: &[&str],
    mut leave: impl FnMut(&Group, Option<usize>),
) {
    let group = join();
    let (node, other) = (group.transport(), group.peer(1 - group.rank()).unwrap());
    let (expected, mut heap) = (pattern(TOO_LONG, 1), vec![0u8; TOO_LONG]);
    let initial = vec![1f32; TOO_LONG / 4];
    let mut leave = |room| (group.rank() == 1).then(|| leave(&group, room));
    let pass = || match group.rank() {
        0 => node.send(other, "x", node.tensor_from(&expected, [TOO_LONG]).unwrap()),
        _ => node.recv(other, "x"),
    };
    let build = |group: &Group| {
        let builder = ParameterServer::builder(group).parameter("w", &initial[..]);
        builder.optimizer(Sgd::new(1.0)).build().map(drop)
    };

    leave(Some(ROOM));
    assert_mentions(pass().wait().unwrap_err(), words);
    if group.rank() == 0 {
        pass().wait().unwrap();
    } else {
        node.recv_slice(other, "x", &mut heap).unwrap();
        assert!(heap == expected);
    }
    let (seed, largest) = (0, 1 << 20);
    Round { seed, largest }.everything(&group).unwrap();
    assert_mentions(build(&group).unwrap_err(), words);

    leave(None);
    assert!(pass().wait().unwrap().as_bytes().unwrap() == expected);
    build(&join()).unwrap();
}

fn leave_address_space(room: Option<usize>) {
    let table = fs::read_to_string("/proc/self/statm").unwrap();
    let pages: usize = table.split(' ').next().unwrap().parse().unwrap();
    let in_use = pages * rustix::param::page_size();
    set_limit(Resource::As, room.map(|room| (in_use + room) as u64));
}

#[test]
fn the_limit_on_address_space_is_named_to_both_ranks() {
    for link in [Link::Shm, Link::Tcp] {
        Job::new(link, 2).run_unjoined(|_| {
            let join = || tensorverbs::join_from_env().unwrap();
            assert_survives(join, &["ulimit -v"], |_, room| leave_address_space(room));
        });
    }
}

#[test]
fn a_pool_grows_by_less_where_doubling_does_not_fit() {
    Job::new(Link::Tcp, 1).run_unjoined(|_| {
        let pool = Pool::new();
        let _held = pool.alloc(2 * ROOM).unwrap();
        leave_address_space(Some(ROOM));
        pool.alloc(1 << 20).unwrap();
    });
}

fn join_with(pool: &Pool) -> Group {
    let node = NodeBuilder::from_env().unwrap().pool(pool.clone());
    GroupBuilder::from_env().unwrap().node(node).join().unwrap()
}

#[test]
fn the_pools_cap_is_named_to_both_ranks() {
    const CAP: usize = 4 * TOO_LONG;
    Job::new(Link::Shm, 2).run_unjoined(|rank| {
        let pool = Pool::builder().max_bytes(CAP << (1 - rank)).build();
        let mut _ballast = None;
        assert_survives(
            || join_with(&pool),
            &["raise max_bytes"],
            |_, room| _ballast = room.map(|room| pool.alloc_lasting(CAP - room).unwrap()),
        );
    });
}

#[test]
fn a_collective_that_finds_the_pool_full_fails_on_every_rank() {
    Job::new(Link::Tcp, 3).run_unjoined(|rank| {
        let pool = Pool::builder().max_bytes(ROOM).build();
        let group = join_with(&pool);
        let take = || group.transport().zeros::<u8>([4096]).ok();
        let ballast = Vec::<Tensor>::from_iter(std::iter::from_fn(take).take_while(|_| rank == 1));
        let error = group.all_reduce(&mut vec![1f32; 1 << 20], ReduceOp::Sum);
        assert_mentions(error.unwrap_err(), &["raise max_bytes"]);
        drop((ballast, group));
        let (seed, largest) = (0, 1 << 20);
        Round { seed, largest }
            .everything(&join_with(&pool))
            .unwrap();
    });
}

/// The kernel ends a process that makes a larger file, and counts a memfd as one.
#[test]
fn a_limit_on_the_size_of_files_is_not_fatal() {
    let job = Job::new(Link::Tcp, 2).env("TENSORVERBS_LINK", "auto");
    job.run_unjoined(|_| {
        log::record();
        set_limit(Resource::Fsize, Some(64 << 10));
        let group = tensorverbs::join_from_env().unwrap();
        assert_mentions(reason(&group), &["not shm", "64 KiB", "ulimit -f"]);
        assert_works(&group, Link::Tcp);
        assert_mentions(log::recorded(), &["the slab is private"]);
    });
}

#[test]
#[ignore = "needs an RDMA device"]
fn rdma_names_the_limit_on_locked_memory_and_stages_what_does_not_fit() {
    const NOBODY: u32 = 65_534;
    let test = |rank| {
        if rank == 1 {
            set_limit(Resource::Memlock, Some(64 << 10));
            // SAFETY: the call takes no pointer.
            assert!(!geteuid().is_root() || unsafe { libc::setuid(NOBODY) } == 0);
        }
        let error = tensorverbs::join_from_env().unwrap_err();
        assert_mentions(error, &["64 KiB", "ulimit -l unlimited"]);

        if rank == 1 {
            set_limit(Resource::Memlock, Some(3 << 20));
        }
        let group = tensorverbs::join_from_env().unwrap();
        let (node, other) = (group.transport(), group.peer(1 - rank).unwrap());
        let copied_in = |seed| {
            let before = node.report(other).unwrap().copied_bytes;
            let largest = 3 << 20;
            Round { seed, largest }.collectives(&group).unwrap();
            node.report(other).unwrap().copied_bytes - before
        };
        let staged = copied_in(0);
        set_limit(Resource::Memlock, None);
        group.barrier().unwrap();
        let afterwards = copied_in(0);
        assert!(staged > afterwards + (1 << 20), "{staged}, {afterwards}");
    };
    packets::require(|| Job::new(Link::Rdma, 2).run_unjoined(test));
}
