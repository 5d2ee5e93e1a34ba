//! The pool against a list of the buffers that should be alive.

use mr_registry::{Buffer, Error};
use proptest::prelude::*;
use proptest::sample::Index;

use crate::support::*;

const CAP: usize = MIB;

#[derive(Clone, Debug)]
enum Step {
    Alloc { len: usize, zeroed: bool },
    Free(Index),
    Trim,
}

fn step() -> impl Strategy<Value = Step> {
    let len = prop_oneof![Just(0), 1..300usize, 300..20 * KIB, 60 * KIB..300 * KIB];
    prop_oneof![
        6 => (len, any::<bool>()).prop_map(|(len, zeroed)| Step::Alloc { len, zeroed }),
        4 => any::<Index>().prop_map(Step::Free),
        1 => Just(Step::Trim),
    ]
}

fn size_of_slabs_holding(live: &[(Buffer, usize)]) -> usize {
    let mut slabs: Vec<_> = live
        .iter()
        .map(|(b, _)| (b.region().id(), b.region().len()))
        .collect();
    slabs.sort_unstable();
    slabs.dedup();
    slabs.iter().map(|(_, len)| len).sum()
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 64, failure_persistence: None, ..Default::default() })]

    #[test]
    fn buffers_are_disjoint_aligned_findable_and_within_the_cap(
        steps in prop::collection::vec(step(), 1..120),
    ) {
        let page = rustix::param::page_size();
        let pool = lone_pool().first_slab_size(16 * KIB).slab_size(256 * KIB).max_bytes(CAP).build();
        let mut live: Vec<(Buffer, usize)> = Vec::new();
        for (seed, step) in steps.into_iter().enumerate() {
            match step {
                Step::Alloc { len, zeroed } => {
                    match if zeroed { pool.alloc_zeroed(len) } else { pool.alloc(len) } {
                        Ok(mut buffer) => {
                            prop_assert_eq!(buffer.len(), len);
                            let align = if len >= 64 * KIB { page } else { 64 };
                            prop_assert_eq!(buffer.as_ptr().addr() % align, 0);
                            prop_assert!(!zeroed || buffer.as_slice()?.iter().all(|&byte| byte == 0));
                            fill(&mut buffer, seed);
                            live.push((buffer, seed));
                        }
                        Err(Error::PoolFull { .. }) => {
                            prop_assert!(size_of_slabs_holding(&live) + len.max(1) > CAP);
                        }
                        Err(error) => return Err(error.into()),
                    }
                }
                Step::Free(_) if live.is_empty() => {}
                Step::Free(which) => {
                    let (buffer, seed) = live.swap_remove(which.index(live.len()));
                    prop_assert!(holds(&buffer, seed));
                }
                Step::Trim => {
                    pool.trim();
                    prop_assert_eq!(pool.stats().idle_bytes, 0);
                }
            }
            let stats = pool.stats();
            prop_assert!(stats.reserved_bytes <= CAP);
            prop_assert_eq!(stats.buffers, live.len());
            prop_assert_eq!(stats.reserved_bytes - stats.idle_bytes, size_of_slabs_holding(&live));
            for (buffer, _) in &live {
                let found = pool.registry().find(buffer.as_ptr(), buffer.len());
                prop_assert_eq!(found.map(|region| region.id()), Some(buffer.region().id()));
            }
        }
        prop_assert!(live.drain(..).all(|(buffer, seed)| holds(&buffer, seed)));
        let stats = pool.stats();
        prop_assert_eq!((stats.allocated_bytes, stats.idle_bytes), (0, stats.reserved_bytes));
    }
}
