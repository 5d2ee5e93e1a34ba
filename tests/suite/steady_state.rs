//! Once warm, a collective costs no heap allocation, and no registration.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicU64, Ordering};

use tensorverbs::{AdamW, Link, ParameterServer, Parts, ReduceOp};

use crate::support::Job;

on_every_link!(warm_collectives_neither_allocate_nor_register);

static ALLOCATIONS: AtomicU64 = AtomicU64::new(0);

#[global_allocator]
static COUNTING: Counting = Counting;

struct Counting;

// SAFETY: every call goes to the system allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.fetch_add(1, Ordering::Relaxed);
        // SAFETY: passed on to the caller.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, start: *mut u8, layout: Layout) {
        // SAFETY: passed on to the caller.
        unsafe { System.dealloc(start, layout) }
    }
}

fn warm_collectives_neither_allocate_nor_register(link: Link) {
    const COUNT: usize = 17_001;
    Job::new(link, 3).run(|group| {
        let node = group.transport();
        let mut tensor = node.zeros::<f32>([COUNT]).unwrap();
        let builder = ParameterServer::builder(&group).optimizer(AdamW::new(0.1));
        let mut server = builder.parameter("w", vec![0.0; COUNT]).build().unwrap();
        let mut heap = vec![0f32; COUNT];

        // Queues grow whenever timing makes them longer than before, so some rounds do allocate.
        let mut fewest = u64::MAX;
        for _ in 0..10 {
            let before = ALLOCATIONS.load(Ordering::Relaxed);
            for _ in 0..3 {
                group.barrier().unwrap();
                group.all_reduce(&mut heap, ReduceOp::Sum).unwrap();
                group.all_reduce(&mut heap[..10], ReduceOp::Sum).unwrap();
                group
                    .all_reduce(tensor.as_mut_slice::<f32>().unwrap(), ReduceOp::Sum)
                    .unwrap();
                tensor = group.all_reduce_tensor(tensor, ReduceOp::Sum).unwrap();
                tensor = group.broadcast_tensor(tensor, 1).unwrap();
                server.step().unwrap();
                let (all, own) = (
                    tensor.as_mut_slice::<f32>().unwrap(),
                    &mut heap[..COUNT / 3],
                );
                group.reduce(all, ReduceOp::Sum, 2).unwrap();
                group
                    .reduce_scatter(all, own, Parts::Even, ReduceOp::Sum)
                    .unwrap();
                group.all_gather(own, all, Parts::Even).unwrap();
            }
            fewest = fewest.min(ALLOCATIONS.load(Ordering::Relaxed) - before);
        }
        assert_eq!(fewest, 0);
        for (rank, _) in group.links() {
            let report = node.report(group.peer(rank).unwrap()).unwrap();
            assert_eq!(report.registrations, 0);
        }
        group.barrier().unwrap();
    });
}
