//! Memory that a rank no longer needs goes back to the system, on its peers too.

use std::fs;

use rustix::process::{Pid, Resource, Signal, getpid, kill_process};
use tensorverbs::{Group, Link, Pool, ReduceOp};

use super::set_limit;
use crate::support::{Job, eventually};

on_every_link!(tensors_of_rising_size_do_not_pile_up);

const MIB: usize = 1 << 20;

/// The bytes of the memfds that this process maps, whether they are its own or a peer's.
pub fn mapped_bytes() -> usize {
    let maps = fs::read_to_string("/proc/self/maps").unwrap();
    let len = |line: &str| {
        let mut ends = (line.split(['-', ' '])).map(|end| usize::from_str_radix(end, 16).unwrap());
        let start = ends.next().unwrap();
        ends.next().unwrap() - start
    };
    let is_slab = |line: &&str| line.contains("/memfd:mr-registry");
    maps.lines().filter(is_slab).map(len).sum()
}

/// The descriptors of this process whose memfd has a name that starts so.
pub fn open_memfds(name: &str) -> usize {
    let prefix = format!("/memfd:{name}");
    let entries = fs::read_dir("/proc/self/fd").unwrap().flatten();
    let files = entries.filter_map(|entry| fs::read_link(entry.path()).ok());
    (files.filter(|file| file.to_string_lossy().starts_with(&prefix))).count()
}

/// The process of the other of two ranks.
pub fn other_process(group: &Group) -> Pid {
    let own = getpid().as_raw_pid();
    let mut both = [own];
    group.all_reduce(&mut both, ReduceOp::Sum).unwrap();
    Pid::from_raw(both[0] - own).unwrap()
}

pub fn is_stopped(process: Pid) -> bool {
    let status = fs::read_to_string(format!("/proc/{}/status", process.as_raw_pid()));
    status.unwrap().contains("T (stopped)")
}

fn tensors_of_rising_size_do_not_pile_up(link: Link) {
    // A software NIC is too slow for every size, and its guest too small.
    let (first, last) = if link == Link::Rdma {
        (5, 21)
    } else {
        (65, 127)
    };
    let bound = (2 * last + 128) * MIB;
    Job::new(link, 2).run(|group| {
        let (node, other) = (group.transport(), group.peer(1 - group.rank()).unwrap());
        let descriptors = open_memfds("mr-registry");
        for len in (first..=last).step_by(2).map(|size| size * MIB) {
            let operation = match group.rank() {
                0 => node.send(other, "x", node.zeros::<u8>([len]).unwrap()),
                _ => node.recv(other, "x"),
            };
            assert_eq!(operation.wait().unwrap().byte_len(), len);
            let stats = node.pool().stats();
            assert!(stats.reserved_bytes <= bound, "{stats:?}");
        }
        eventually(|| mapped_bytes() <= 2 * bound);
        assert!(open_memfds("mr-registry") <= descriptors + 4);
        group.barrier().unwrap();
    });
}

/// The owner stops, so no later call or heartbeat of its own can tell the peer.
#[test]
fn an_idle_peer_unmaps_a_slab_as_soon_as_it_is_released() {
    const LEN: usize = 64 * MIB;
    Job::new(Link::Shm, 2).run(|group| {
        let (other, process) = (group.peer(1 - group.rank()).unwrap(), other_process(&group));
        let (node, pool) = (group.transport(), Pool::new());
        if group.rank() == 0 {
            let tensor = node.with_pool(&pool).zeros::<u8>([LEN]).unwrap();
            drop(node.send(other, "x", tensor).wait().unwrap());
            group.barrier().unwrap();
            assert_eq!(pool.trim(), LEN);
            kill_process(getpid(), Signal::STOP).unwrap();
        } else {
            node.recv_slice(other, "x", &mut vec![0u8; LEN]).unwrap();
            assert!(mapped_bytes() >= LEN);
            group.barrier().unwrap();
            eventually(|| is_stopped(process) && mapped_bytes() < LEN);
            kill_process(process, Signal::CONT).unwrap();
        }
        group.barrier().unwrap();
    });
}

/// Under `ulimit -f`, a new slab is private, so no peer can map the copy of a heap slice. The
/// other rank's pool memory keeps the call out of the arena.
#[test]
fn heap_slices_go_through_the_pool_again_after_a_shortage() {
    Job::new(Link::Shm, 2).run(|group| {
        let (node, other) = (group.transport(), group.peer(1 - group.rank()).unwrap());
        let mut pooled = (group.rank() == 0).then(|| node.zeros::<u8>([3 * MIB]).unwrap());
        let mut copied_in_all_reduce = || {
            let before = node.report(other).unwrap().copied_bytes;
            let mut heap = vec![0u8; 3 * MIB];
            let values = pooled
                .as_mut()
                .map_or(&mut heap[..], |it| it.as_bytes_mut().unwrap());
            values.fill(1);
            group.all_reduce(values, ReduceOp::Sum).unwrap();
            assert!(values.iter().all(|&sum| sum == 2));
            (node.report(other).unwrap().copied_bytes - before) as usize
        };
        set_limit(Resource::Fsize, Some(64 << 10));
        assert!(copied_in_all_reduce() >= MIB);
        set_limit(Resource::Fsize, None);
        node.pool().trim();
        group.barrier().unwrap();
        assert!(copied_in_all_reduce() < MIB);
        group.barrier().unwrap();
    });
}
