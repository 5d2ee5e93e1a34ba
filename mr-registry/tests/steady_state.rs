//! The hot path stays off the heap.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::hint::black_box;

use mr_registry::{Buffer, Pool};

struct Counting;

thread_local!(static ALLOCATIONS: Cell<usize> = const { Cell::new(0) });

// SAFETY: every call is passed to `System`.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's conditions are `System`'s.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, ptr: *mut u8, layout: Layout) {
        // SAFETY: as above.
        unsafe { System.dealloc(ptr, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

fn allocations_in(work: impl FnOnce()) -> usize {
    let before = ALLOCATIONS.get();
    work();
    ALLOCATIONS.get() - before
}

#[test]
fn allocating_finding_and_freeing_do_not_allocate() {
    let pool = Pool::new();
    let mut held: Vec<Option<Buffer>> = (0..500).map(|_| None).collect();
    let mut cycle = || {
        for step in 0..2000 {
            let buffer = pool.alloc(step * 7919 % 80_000).unwrap();
            assert!(
                pool.registry()
                    .find(buffer.as_ptr(), buffer.len())
                    .is_some()
            );
            held[step * 37 % 500] = Some(buffer);
        }
        held.fill_with(|| None);
    };
    assert!(allocations_in(&mut cycle) > 0);
    // The first cycle that starts with every slab in place may still lengthen the tables.
    cycle();
    assert_eq!(allocations_in(&mut cycle), 0);
}

#[test]
#[ignore = "needs an RDMA device"]
fn rdma_keys_do_not_allocate_once_registered() {
    let context = verbs_core::devices().unwrap()[0].open().unwrap();
    let pd = context.create_protection_domain().unwrap();
    let buffer = Pool::new().alloc(100).unwrap();
    let keys = || {
        black_box(buffer.region().keys(&pd).unwrap());
    };
    assert!(allocations_in(keys) > 0);
    assert_eq!(allocations_in(keys), 0);
}
