//! Copies and fences cost no heap allocation once they have run.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use mr_registry::Fence;
use mr_registry::device::{CopyKind, Device};

use crate::support::*;

thread_local!(static ALLOCATIONS: Cell<usize> = const { Cell::new(0) });

struct Counting;

// SAFETY: it only counts, and leaves the rest to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller meets the same conditions.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, ptr: *mut u8, layout: Layout) {
        // SAFETY: the caller meets the same conditions.
        unsafe { System.dealloc(ptr, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

pub fn allocations_in(work: impl FnOnce()) -> usize {
    let before = ALLOCATIONS.get();
    work();
    ALLOCATIONS.get() - before
}

#[test]
#[ignore = "needs a CUDA driver"]
fn copies_and_fences_do_not_allocate() {
    alone(&[], || {
        let gpu = gpu();
        let stream = gpu.stream().unwrap();
        let round = || {
            let (mut host, mut device) = (
                gpu.staging(64).unwrap(),
                gpu.pool().alloc_zeroed(64).unwrap(),
            );
            gpu.upload(&[1; 64], &mut device).unwrap();
            // SAFETY: both buffers outlive the copy.
            let copy = unsafe {
                gpu.start_copies(
                    CopyKind::DeviceToHost,
                    &[range(device.as_ptr(), host.as_mut_ptr(), 64)],
                )
            }
            .unwrap();
            while !gpu.is_done(copy).unwrap() {}
            stream.fence().unwrap().wait().unwrap();
        };
        assert!(allocations_in(round) > 0);
        assert_eq!(allocations_in(|| (0..100).for_each(|_| round())), 0);
    });
}
