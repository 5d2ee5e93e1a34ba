//! What a pool releases as it grows, and what other threads can do meanwhile.

use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use mr_registry::device::DeviceHeap;
use mr_registry::{Access, Buffer, Error, Pool, PoolBuilder, Region, Result, WeakRegion};
use proptest::prelude::*;

use crate::support::*;

const PATIENCE: Duration = Duration::from_secs(30);
const VAST: usize = 1 << 40;
const SLAB: usize = 128 * MIB;

/// Its slabs are never touched, so they cost nothing. A gate holds up each one of its size.
#[derive(Debug)]
struct Heap {
    capacity: usize,
    slabs: Mutex<Vec<(WeakRegion, usize)>>,
    gate: Option<Gate>,
}

fn on_heap(settings: PoolBuilder, capacity: usize, gate: Option<Gate>) -> Pool {
    let slabs = Mutex::default();
    settings
        .on_device(Arc::new(Heap {
            capacity,
            slabs,
            gate,
        }))
        .build()
}

#[derive(Debug)]
struct Gate {
    len: usize,
    reached: Sender<()>,
    opened: Mutex<Receiver<()>>,
}

// SAFETY: each region is new. It stands in for a device's, and nothing reads or writes it.
unsafe impl DeviceHeap for Heap {
    fn available(&self) -> Result<usize> {
        let slabs = self.slabs.lock().unwrap();
        let live = slabs.iter().filter(|(slab, _)| slab.is_alive());
        Ok(live.fold(self.capacity, |left, (_, len)| left - len))
    }

    fn allocate(&self, len: usize) -> Result<Region> {
        if let Some(gate) = self.gate.as_ref().filter(|gate| gate.len == len) {
            gate.reached.send(()).unwrap();
            let opened = gate.opened.lock().unwrap().recv_timeout(PATIENCE);
            opened.expect("another thread waits for this growth");
        }
        assert!(len <= self.available()?);
        let slab = Region::private(len, Access::Local)?;
        self.slabs.lock().unwrap().push((slab.downgrade(), len));
        Ok(slab)
    }

    fn zero(&self, _: &mut Buffer) -> Result<()> {
        unreachable!("no test asks for zeros")
    }
}

fn untouched_pool() -> Pool {
    on_heap(lone_pool(), VAST, None)
}

/// Runs `meanwhile` while another thread is making a slab of `slab` bytes for a buffer of `len`.
/// The slab is finished once `meanwhile` has sent on its channel, or has returned.
fn during_growth(
    settings: PoolBuilder,
    [len, slab]: [usize; 2],
    meanwhile: impl FnOnce(&Pool, &Sender<()>),
) {
    let ((reached, has_reached), (open, opened)) = (channel(), channel());
    let gate = Gate {
        len: slab,
        reached,
        opened: Mutex::new(opened),
    };
    let pool = on_heap(settings, VAST, Some(gate));
    thread::scope(|scope| {
        let growing = scope.spawn(|| pool.alloc(len).unwrap());
        has_reached.recv_timeout(PATIENCE).unwrap();
        meanwhile(&pool, &open);
        open.send(()).unwrap();
        growing.join().unwrap();
    });
}

#[track_caller]
fn assert_bounded(pool: &Pool) {
    let stats = pool.stats();
    let bound = 2 * stats.peak_allocated_bytes + SLAB;
    assert!(stats.reserved_bytes <= bound, "{stats:?}");
}

#[test]
fn a_pool_holds_at_most_twice_its_peak_and_a_slab() {
    let rising = |from: usize, step| Vec::from_iter((from..SLAB).step_by(step));
    let zigzag = (65..128).flat_map(|size| [size * MIB, (130 - size) * MIB]);
    for sizes in [
        rising(65 * MIB, 2 * MIB),
        rising(MIB, MIB),
        rising(1, 777_777),
        Vec::from_iter((1..40).map(|step| step * step * 300 * KIB)),
        Vec::from_iter(zigzag),
    ] {
        // A small buffer that stays must not hold a large slab.
        for (at_once, lasting) in [(1, 0), (3, 0), (1, 600 * KIB), (1, 3 * MIB)] {
            let (pool, mut kept) = (untouched_pool(), Vec::new());
            for &len in &sizes {
                let _live = Vec::from_iter((0..at_once).map(|_| pool.alloc(len).unwrap()));
                kept.extend((lasting > 0).then(|| pool.alloc(lasting).unwrap()));
                assert_bounded(&pool);
            }
        }
    }
}

#[test]
fn sizes_that_alternate_make_no_slab_after_the_first_round() {
    let pool = untouched_pool();
    let round = || {
        for (count, mebibytes) in [(1, 65), (30, 3), (1, 127), (2, 70), (1, 300), (100, 1)] {
            let _live = Vec::from_iter((0..count).map(|_| pool.alloc(mebibytes * MIB).unwrap()));
        }
        pool.stats().slabs_created
    };
    assert_eq!([round(); 3], [round(), round(), round()]);
}

#[test]
fn a_full_device_gets_a_larger_slab_once_the_idle_one_is_really_free() {
    let pool = on_heap(lone_pool(), 100 * MIB, None);
    let peers_share = pool.alloc(60 * MIB).unwrap().region().clone();
    thread::scope(|scope| {
        let growing = scope.spawn(|| pool.alloc(80 * MIB));
        while pool.stats().slabs > 0 {
            thread::yield_now();
        }
        drop(peers_share);
        growing.join().unwrap().unwrap();
    });
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 64, failure_persistence: None, ..Default::default() })]

    #[test]
    fn any_work_that_repeats_reaches_a_steady_state(
        steps in prop::collection::vec((0..4usize, 1..200usize, 10..21u32), 1..40),
    ) {
        let pool = untouched_pool();
        let round = || {
            let mut live = [const { None }; 4];
            for &(slot, units, unit_bits) in &steps {
                live[slot] = Some(pool.alloc(units << unit_bits).unwrap());
            }
            pool.stats().slabs_created
        };
        let counts = [(); 12].map(|()| round());
        prop_assert_eq!(counts[7], counts[11]);
    }
}

#[test]
fn other_threads_go_on_while_one_makes_a_large_slab() {
    during_growth(lone_pool(), [2048 * MIB; 2], |pool, _| {
        assert!(pool.try_alloc(1).unwrap().is_none());
        let (grown, reused) = (pool.alloc(100).unwrap(), pool.alloc(100).unwrap());
        assert!(pool.try_alloc(100).unwrap().is_some());
        assert!(pool.registry().find(reused.as_ptr(), 100).is_some());
        assert_eq!((pool.stats().slabs, pool.stats().buffers), (1, 2));
        drop((grown, reused));
        assert_eq!(pool.trim(), 2 * MIB);
    });
}

/// Lets the growth end while `allocate` runs, or before if this thread is slow.
fn as_growth_ends<T: Send>(open: &Sender<()>, allocate: impl FnOnce() -> T + Send) -> T {
    thread::scope(|scope| {
        let allocating = scope.spawn(allocate);
        thread::sleep(Duration::from_millis(50));
        open.send(()).unwrap();
        allocating.join().unwrap()
    })
}

#[test]
fn threads_that_one_slab_can_serve_make_one_slab() {
    during_growth(lone_pool(), [100, 2 * MIB], |pool, open| {
        as_growth_ends(open, || pool.alloc(100).unwrap());
        assert_eq!(pool.stats().slabs_created, 1);
    });
}

#[test]
fn a_slab_that_is_being_made_counts_against_the_cap() {
    let settings = lone_pool().max_bytes(300 * MIB);
    during_growth(settings, [200 * MIB; 2], |pool, open| {
        let outcome = as_growth_ends(open, || pool.alloc(150 * MIB));
        assert!(matches!(outcome, Err(Error::PoolFull { .. })));
    });
}
