//! Slabs that a GPU's pool releases, and peers' slabs that a GPU has pinned.

use tensorverbs::Link;

use super::{Pair, while_stopped, with_a_peer_that_wakes_or_dies};
use crate::shortages::release::{mapped_bytes, open_memfds, other_process};
use crate::support::{Job, eventually};

with_a_gpu!(device_tensors_of_rising_size_do_not_pile_up);

const MIB: usize = 1 << 20;

fn pass(pair: &Pair, len: usize, ends: [bool; 2]) {
    let node = pair.node(ends[pair.rank]);
    let operation = match pair.rank {
        0 => node.send(pair.other, "x", node.zeros::<u8>([len]).unwrap()),
        _ => node.recv(pair.other, "x"),
    };
    assert_eq!(operation.wait().unwrap().byte_len(), len);
}

fn device_tensors_of_rising_size_do_not_pile_up(link: Link) {
    Job::new(link, 2).run(|group| {
        let pair = Pair::new(group);
        for len in (3..=21).step_by(2).map(|size| size * MIB) {
            pass(&pair, len, [true, true]);
        }
        let stats = pair.gpu.pool().stats();
        assert!(stats.reserved_bytes <= 3 * 22 * MIB, "{stats:?}");
        pair.group.barrier().unwrap();
    });
}

/// The double keeps a memfd for each allocation that it has made or opened.
fn allocations() -> usize {
    open_memfds("cuda-double")
}

#[test]
#[ignore = "needs the CUDA test double"]
fn on_the_double_a_released_slab_is_freed_only_once_its_peer_has_closed_it() {
    with_a_peer_that_wakes_or_dies(|pair, signal| {
        let process = other_process(&pair.group);
        pair.assert_sends(1000, [true, true]);
        // Beside its slab, rank 0 has what peers probe, and rank 1 has rank 0's slab.
        assert_eq!(allocations(), 2);
        pair.group.barrier().unwrap();
        if pair.rank == 0 {
            let outcome =
                while_stopped(process, signal, || (pair.gpu.pool().trim(), allocations()));
            assert_eq!(outcome, (2 * MIB, 2));
        }
        eventually(|| allocations() == 1);
    });
}

#[test]
#[ignore = "needs a CUDA driver"]
fn a_peers_large_slab_is_staged_until_it_is_pinned_and_is_unmapped_on_release() {
    const LEN: usize = 40 * MIB;
    Job::new(Link::Shm, 2).run(|group| {
        let pair = Pair::new(group);
        let is_staged = || {
            let before = pair.report().staged_bytes;
            pass(&pair, LEN, [false, true]);
            let mut staged = [pair.report().staged_bytes - before];
            (pair
                .group
                .all_reduce(&mut staged, tensorverbs::ReduceOp::Max))
            .unwrap();
            staged != [0]
        };
        assert!(is_staged());
        eventually(|| !is_staged());
        let mapped = mapped_bytes();
        pair.group.barrier().unwrap();
        if pair.rank == 0 {
            assert!(pair.host.pool().trim() >= LEN);
        }
        eventually(|| mapped_bytes() <= mapped - LEN);
        pair.group.barrier().unwrap();
    });
}
