use std::thread;

use mr_registry::{Access, Buffer, Error, Pool, Region, Registry};

use crate::support::*;

#[test]
fn handles_cross_threads_and_buffers_are_small() {
    fn thread_safe<T: Send + Sync + 'static>() {}
    thread_safe::<(Pool, Buffer, Region, Registry, Error)>();
    assert!(size_of::<Buffer>() <= 4 * size_of::<usize>());
}

#[test]
fn a_default_pool_lists_shared_slabs_in_the_global_registry() {
    let buffer = Pool::new().alloc(100).unwrap();
    let region = Registry::global().find(buffer.as_ptr(), 100).unwrap();
    assert_eq!(region.id(), buffer.region().id());
    assert_eq!(
        (region.len(), region.access()),
        (2 * MIB, Access::RemoteReadWrite)
    );
    assert!(region.shared_file().is_some());
}

#[test]
fn trying_to_allocate_never_grows_the_pool() {
    let pool = lone_pool().build();
    assert!(pool.try_alloc(1).unwrap().is_none());
    let _first = pool.alloc(MIB).unwrap();
    let second = pool.try_alloc(MIB).unwrap().unwrap();
    assert_eq!(second.len(), MIB);
    assert!(pool.try_alloc(1).unwrap().is_none());
    assert!(pool.try_alloc(usize::MAX).unwrap().is_none());
    assert_eq!(pool.stats().slabs_created, 1);
}

#[test]
fn slabs_double_the_pool_up_to_the_slab_size() {
    let pool = lone_pool().slab_size(8 * MIB).build();
    let buffers: Vec<_> = (0..25).map(|_| pool.alloc(MIB).unwrap()).collect();
    let mut slabs: Vec<_> = buffers.iter().map(Buffer::region).collect();
    slabs.dedup_by_key(|slab| slab.id());
    assert_eq!(
        slabs
            .iter()
            .map(|slab| slab.len() / MIB)
            .collect::<Vec<_>>(),
        [2, 2, 4, 8, 8, 8]
    );
}

#[test]
fn lasting_buffers_leave_no_spare_room_and_enlarge_no_later_slab() {
    let pool = lone_pool().build();
    let _lasting = [40, 40, 10].map(|mib| pool.alloc_lasting(mib * MIB).unwrap());
    assert_eq!(pool.stats().reserved_bytes, 90 * MIB);
    let _small = [pool.alloc(1).unwrap(), pool.alloc_lasting(1).unwrap()];
    assert_eq!(pool.stats().reserved_bytes, 92 * MIB);
}

#[test]
fn oversize_requests_get_their_own_slabs_which_do_not_pile_up() {
    let pool = lone_pool().slab_size(2 * MIB).build();
    let _small = pool.alloc(1).unwrap();
    for len in [4 * MIB, 6 * MIB, 8 * MIB, 8 * MIB] {
        assert_eq!(pool.alloc(len).unwrap().region().len(), len);
        assert_eq!(pool.stats().reserved_bytes, 2 * MIB + len);
    }
    assert_eq!(pool.stats().slabs_created, 4);
}

#[test]
fn the_cap_is_an_error_with_the_sizes_and_idle_slabs_make_way() {
    let pool = lone_pool().max_bytes(5 * MIB).build();
    let held: Vec<_> = (0..5).map(|_| pool.alloc(MIB).unwrap()).collect();
    let error = pool.alloc(777).unwrap_err();
    assert!(
        matches!(error, Error::PoolFull { requested: 777, allocated, .. } if allocated == 5 * MIB)
    );
    assert!(error.to_string().contains("777") && error.to_string().contains("5242880"));
    drop(held);
    assert_eq!(pool.alloc(5 * MIB).unwrap().len(), 5 * MIB);
    assert_eq!(pool.stats().slabs, 1);
}

#[test]
fn absurd_sizes_are_errors_that_leave_the_pool_as_it_was() {
    for pool in [
        lone_pool().build(),
        lone_pool().max_bytes(usize::MAX - 1).build(),
    ] {
        drop(pool.alloc(1).unwrap());
        let before = pool.stats();
        for len in [1 << 46, isize::MAX as usize, usize::MAX - 4096, usize::MAX] {
            let error = pool.alloc_zeroed(len).unwrap_err();
            assert!(matches!(
                error,
                Error::OutOfMemory { .. } | Error::PoolFull { .. }
            ));
            assert!(error.to_string().contains(&len.to_string()), "{error}");
        }
        assert_eq!(pool.stats(), before);
    }
}

#[test]
fn slab_sizes_of_zero_give_the_smallest_slabs() {
    let buffer = lone_pool()
        .first_slab_size(0)
        .slab_size(0)
        .build()
        .alloc(1)
        .unwrap();
    assert_eq!(buffer.region().len(), rustix::param::page_size());
}

#[test]
fn a_buffer_outlives_its_pool_and_keeps_only_its_own_slab() {
    let pool = lone_pool().build();
    let mut kept = pool.alloc(2 * MIB).unwrap();
    let other_slab = pool.alloc(2 * MIB).unwrap().region().downgrade();
    let own_slab = kept.region().downgrade();
    drop(pool);
    fill(&mut kept, 1);
    assert!(holds(&kept, 1) && !other_slab.is_alive());
    drop(kept);
    assert!(!own_slab.is_alive());
}

#[test]
fn trimming_releases_idle_slabs_only() {
    let pool = lone_pool().build();
    let mut kept = pool.alloc(2 * MIB).unwrap();
    fill(&mut kept, 3);
    let idle = pool.alloc(100).unwrap();
    let (address, idle_slab) = (idle.as_ptr(), idle.region().downgrade());
    assert_eq!(pool.trim(), 0);
    drop(idle);

    let stats = pool.stats();
    assert_eq!(
        (stats.slabs, stats.reserved_bytes, stats.idle_bytes),
        (2, 4 * MIB, 2 * MIB)
    );
    assert_eq!((stats.buffers, stats.allocations), (1, 2));
    assert_eq!(
        (stats.allocated_bytes, stats.peak_allocated_bytes),
        (2 * MIB, 2 * MIB + 128)
    );
    assert_eq!(pool.trim(), 2 * MIB);
    assert!(!idle_slab.is_alive() && pool.registry().find(address, 1).is_none());
    assert_eq!(
        (pool.stats().slabs, pool.stats().largest_free_bytes),
        (1, 0)
    );
    assert!(holds(&kept, 3));
}

#[test]
fn racing_threads_never_share_bytes() {
    let pool = lone_pool()
        .first_slab_size(16 * KIB)
        .slab_size(64 * KIB)
        .build();
    thread::scope(|scope| {
        for thread in 0..4 {
            let pool = &pool;
            scope.spawn(move || {
                let mut held = Vec::new();
                for round in 0..2000 {
                    let seed = round * 4 + thread;
                    let mut buffer = pool.alloc(seed * 613 % 9000).unwrap();
                    fill(&mut buffer, seed);
                    held.push((buffer, seed));
                    if round % 16 == 15 {
                        assert!(held.drain(..).all(|(buffer, seed)| holds(&buffer, seed)));
                        pool.trim();
                    }
                }
            });
        }
    });
    assert_eq!(
        (pool.stats().allocations, pool.stats().allocated_bytes),
        (8000, 0)
    );
}

#[test]
fn a_forked_child_cannot_allocate_its_parents_memory() {
    in_own_process(|| {
        let pool = lone_pool().build();
        let mut buffer = Some(pool.alloc(100).unwrap());
        fill(buffer.as_mut().unwrap(), 5);
        assert!(holds_after_fork(|| {
            drop(buffer.take());
            matches!(pool.alloc_zeroed(100), Err(Error::Forked)) && Pool::new().alloc(1).is_ok()
        }));
        assert!(holds(buffer.as_ref().unwrap(), 5) && pool.alloc(100).is_ok());
    });
}
