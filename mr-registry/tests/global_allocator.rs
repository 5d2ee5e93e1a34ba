//! The whole test program runs on the pool allocator.

#[path = "memory/loopback.rs"]
#[expect(dead_code, reason = "the other test program uses the rest")]
mod loopback;
#[path = "../../verbs-core/tests/device/simulation.rs"]
mod simulation;
#[path = "memory/support.rs"]
#[expect(dead_code, reason = "the other test program uses the rest")]
mod support;

use std::alloc::{self, Layout};
use std::cell::RefCell;
use std::hint::black_box;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use mr_registry::{Access, PoolAllocator, Region, Registry};
use support::*;

#[global_allocator]
static ALLOCATOR: PoolAllocator = PoolAllocator::with_threshold(64 * KIB);

fn region_of(bytes: &[u8]) -> Option<Region> {
    Registry::global().find(bytes.as_ptr(), bytes.len())
}

#[test]
fn large_vecs_are_in_private_remote_read_slabs_and_small_ones_are_not() {
    let large = pattern(1, 64 * KIB);
    let slab = region_of(&large).unwrap();
    assert_eq!(slab.access(), Access::RemoteRead);
    assert!(slab.shared_file().is_none());
    assert!(region_of(&pattern(1, 64 * KIB - 1)).is_none());
}

#[test]
fn contents_survive_growing_and_shrinking_across_the_threshold() {
    let mut bytes = Vec::new();
    for byte in pattern(2, 3 * MIB) {
        bytes.push(byte);
    }
    assert!(region_of(&bytes).is_some() && bytes == pattern(2, 3 * MIB));
    bytes.truncate(1000);
    bytes.shrink_to_fit();
    assert!(region_of(&bytes).is_none() && bytes == pattern(2, 1000));
}

#[test]
fn reused_memory_is_zeroed_when_asked() {
    in_own_process(|| {
        let dirty = black_box(vec![0xffu8; MIB]);
        let address = dirty.as_ptr();
        drop(dirty);
        let zeroed = black_box(vec![0u8; MIB]);
        assert!(zeroed.as_ptr() == address && zeroed.iter().all(|&byte| byte == 0));
    });
}

#[test]
fn unusual_alignments_are_met_and_absurd_sizes_fail_cleanly() {
    let layout = Layout::from_size_align(MIB, 4 * MIB).unwrap();
    // SAFETY: the layout is not empty, and the block is freed with it.
    unsafe {
        let ptr = black_box(alloc::alloc(layout));
        assert!(!ptr.is_null() && ptr.addr().is_multiple_of(4 * MIB));
        alloc::dealloc(ptr, layout);
    }
    assert!(
        black_box(&mut Vec::<u8>::new())
            .try_reserve(1 << 62)
            .is_err()
    );
}

#[test]
fn an_adopted_vec_shadows_its_slab_and_not_its_neighbours() {
    in_own_process(|| {
        let [before, adopted, after] = [1, 2, 3].map(|seed| pattern(seed, 100 * KIB));
        let slab = region_of(&adopted).unwrap().id();
        let guard = Registry::global().adopt_with(adopted, Access::RemoteReadWrite);
        assert_eq!(
            region_of(guard.as_slice().unwrap()).unwrap().id(),
            guard.region().id()
        );
        assert_eq!(
            [before, after].map(|bytes| region_of(&bytes).unwrap().id()),
            [slab; 2]
        );
    });
}

/// The pool's own tables pass the threshold here, so it allocates from within itself.
#[test]
fn thousands_of_allocations_are_counted_freed_and_trimmed() {
    in_own_process(|| {
        let mut held: Vec<_> = (0..4000)
            .map(|_| Vec::<u8>::with_capacity(64 * KIB))
            .collect();
        assert!(ALLOCATOR.stats().buffers >= 4000);
        let mut keep = false;
        held.retain(|_| {
            keep = !keep;
            keep
        });
        drop(held);
        let stats = ALLOCATOR.stats();
        assert_eq!((stats.buffers, ALLOCATOR.trim()), (0, stats.reserved_bytes));
        assert_eq!(Registry::global().stats().regions, 0);
    });
}

#[test]
fn requests_of_rising_size_do_not_pile_up_slabs() {
    in_own_process(|| {
        for mebibytes in (65..128).step_by(2) {
            black_box(Vec::<u8>::with_capacity(mebibytes * MIB));
        }
        assert!(Registry::global().stats().bytes <= 3 * 128 * MIB);
        ALLOCATOR.trim();
        for mebibytes in [130, 140, 150] {
            black_box(Vec::<u8>::with_capacity(mebibytes * MIB));
        }
        assert_eq!(ALLOCATOR.stats().reserved_bytes, 150 * MIB);
    });
}

#[test]
fn registered_slabs_do_not_pile_up_either() {
    simulation::strictly(|| {
        let device = loopback::Loopback::open();
        for len in (2..=40).step_by(2).map(|size| size * MIB) {
            let values = vec![0u8; len];
            region_of(&values).unwrap().keys(&device.pd).unwrap();
            assert!(Registry::global().stats().registered_bytes <= 4 * len);
        }
    });
}

#[test]
fn an_exiting_thread_can_free_and_allocate() {
    struct AllocatesLast(Vec<u8>);
    static WAS_POOLED: AtomicBool = AtomicBool::new(false);
    impl Drop for AllocatesLast {
        fn drop(&mut self) {
            self.0 = pattern(1, 5 * MIB);
            WAS_POOLED.store(region_of(&self.0).is_some(), Ordering::Relaxed);
        }
    }
    thread_local!(static LAST: RefCell<AllocatesLast> = const { RefCell::new(AllocatesLast(Vec::new())) });
    thread::spawn(|| LAST.with_borrow_mut(|last| last.0 = pattern(0, MIB)))
        .join()
        .unwrap();
    assert!(WAS_POOLED.load(Ordering::Relaxed));
}

#[test]
fn a_forked_child_has_its_own_copy_and_can_allocate_while_other_threads_do() {
    in_own_process(|| {
        let mut inherited = pattern(3, MIB);
        let done = AtomicBool::new(false);
        let children_succeeded = thread::scope(|scope| {
            scope.spawn(|| {
                while !done.load(Ordering::Relaxed) {
                    // Mapping a new slab each time keeps this thread inside the allocator.
                    black_box(Vec::<u8>::with_capacity(8 * MIB));
                    ALLOCATOR.trim();
                }
            });
            let succeeded = (0..30).all(|_| {
                holds_after_fork(|| {
                    inherited.fill(0);
                    inherited = pattern(4, 3 * MIB);
                    region_of(&inherited).is_some()
                })
            });
            done.store(true, Ordering::Relaxed);
            succeeded
        });
        assert!(children_succeeded && inherited == pattern(3, MIB));
    });
}

#[test]
#[ignore = "needs an RDMA device"]
fn rdma_reads_a_plain_vec_and_trimming_deregisters_it() {
    in_own_process(|| {
        let device = loopback::Loopback::open();
        let (before, values) = (pinned_bytes(), pattern(5, 100 * KIB));
        let slab = region_of(&values).unwrap();
        assert!(!slab.is_registered(&device.pd));
        let offset = values.as_ptr().addr() - slab.as_ptr().addr();
        let source = mr_registry::Subregion::new(slab, offset..offset + values.len()).unwrap();
        let copy = lone_pool().build().alloc(values.len()).unwrap();
        device.read(&copy, source).unwrap();
        assert!(holds(&copy, 5));

        drop((copy, values));
        black_box(Vec::<u8>::with_capacity(10 * MIB));
        assert_eq!(pinned_bytes(), before + 2 * MIB);
        ALLOCATOR.trim();
        assert_eq!(pinned_bytes(), before);
    });
}
