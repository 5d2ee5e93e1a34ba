use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use mr_registry::{Pool, Registry};

use crate::support::*;

#[test]
fn a_range_must_lie_wholly_in_one_region_of_that_registry() {
    let pool = lone_pool().build();
    let buffer = pool.alloc(1).unwrap();
    let slab = buffer.region();
    let find = |offset, len| {
        pool.registry()
            .find(slab.as_ptr().wrapping_offset(offset), len)
    };
    assert_eq!(find(0, slab.len()).unwrap().id(), slab.id());
    assert_eq!(find(1000, 24).unwrap().id(), slab.id());
    assert!(
        find(1, slab.len()).is_none() && find(-1, 2).is_none() && find(1, usize::MAX).is_none()
    );
    assert!(Registry::new().find(slab.as_ptr(), 1).is_none());
}

#[test]
fn racing_writers_lose_no_entry_and_never_hide_one_from_a_reader() {
    let registry = Registry::new();
    let small_pool = || {
        Pool::builder()
            .registry(registry.clone())
            .slab_size(0)
            .build()
    };
    let lasting = small_pool().alloc(1).unwrap();
    let done = AtomicBool::new(false);
    thread::scope(|scope| {
        let writers = [(); 3].map(|()| {
            scope.spawn(|| {
                for _ in 0..1000 {
                    let buffer = small_pool().alloc(1).unwrap();
                    assert_eq!(
                        registry.find(buffer.as_ptr(), 1).unwrap().id(),
                        buffer.region().id()
                    );
                }
            })
        });
        scope.spawn(|| {
            while !done.load(Ordering::Relaxed) {
                assert_eq!(
                    registry.find(lasting.as_ptr(), 1).unwrap().id(),
                    lasting.region().id()
                );
            }
        });
        let results = writers.map(|writer| writer.join());
        done.store(true, Ordering::Relaxed);
        assert!(results.iter().all(Result::is_ok));
    });
}
