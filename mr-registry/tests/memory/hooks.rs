use std::sync::mpsc;

use mr_registry::{Access, Error, Region, Registry, Result, Subregion};
use proptest::prelude::*;

/// A registry, and memory that outlives it for an imaginary allocator to carve up.
struct Arena {
    registry: Registry,
    memory: Region,
}

impl Arena {
    fn new(len: usize) -> Self {
        Self {
            registry: Registry::new(),
            memory: Region::private(len, Access::Local).unwrap(),
        }
    }

    fn at(&self, offset: usize) -> *mut u8 {
        self.memory.as_ptr().wrapping_add(offset)
    }

    fn alloc(&self, offset: usize, len: usize) -> Result<Region> {
        assert!(self.memory.contains(self.at(offset), len));
        // SAFETY: the range is in the arena, which each test keeps to its end.
        unsafe {
            self.registry
                .on_alloc(self.at(offset), len, Access::RemoteRead)
        }
    }

    fn find(&self, offset: usize, len: usize) -> Option<u64> {
        self.registry
            .find(self.at(offset), len)
            .map(|region| region.id())
    }
}

#[test]
fn a_region_in_use_outlives_its_eviction_and_is_not_found_again() {
    let arena = Arena::new(4096);
    let in_flight = arena.alloc(0, 1000).unwrap();
    let (release, released) = mpsc::channel();
    arena
        .registry
        .on_free_then(arena.at(0), move || _ = release.send(()))
        .unwrap();
    assert_eq!(arena.find(0, 1), None);
    assert!(released.try_recv().is_err());

    let successor = arena.alloc(0, 500).unwrap().id();
    drop(in_flight);
    assert!(released.try_recv().is_ok());
    assert_eq!(arena.find(0, 1), Some(successor));
}

#[test]
fn eviction_removes_the_names_in_the_chunk_and_releases_it_at_once() {
    let arena = Arena::new(4096);
    for (name, offset) in [("evicted", 0), ("kept", 100)] {
        let span = Subregion::new(arena.alloc(offset, 100).unwrap(), 10..20).unwrap();
        arena.registry.insert_named(name, span).unwrap();
    }
    let (release, released) = mpsc::channel();
    arena
        .registry
        .on_free_then(arena.at(0), move || _ = release.send(()))
        .unwrap();
    assert!(released.try_recv().is_ok());
    assert!(arena.registry.find_named("evicted").is_err());
    assert_eq!(
        arena.registry.find_named("kept").unwrap().as_ptr(),
        arena.at(110)
    );
}

#[test]
fn an_unknown_chunk_is_an_error_and_is_still_released() {
    let (release, released) = mpsc::channel();
    let result = Registry::new().on_free_then(std::ptr::null(), move || _ = release.send(()));
    assert!(matches!(
        result,
        Err(Error::UnknownChunk { address: 0, .. })
    ));
    assert!(released.try_recv().is_ok());
}

#[test]
fn each_of_100_000_chunks_is_found() {
    let arena = Arena::new(100_000 * 16);
    let ids: Vec<_> = (0..100_000)
        .map(|n| arena.alloc(n * 16, 16).unwrap().id())
        .collect();
    assert!(
        ids.iter()
            .enumerate()
            .all(|(n, &id)| arena.find(n * 16 + 3, 13) == Some(id))
    );
    assert_eq!(arena.find(15, 2), None);
}

proptest! {
    #![proptest_config(ProptestConfig { failure_persistence: None, ..Default::default() })]

    #[test]
    fn lookup_agrees_with_a_list_of_chunks(
        steps in prop::collection::vec((0..4u8, 0..50usize, 1..12usize), 1..200),
    ) {
        let arena = Arena::new(64);
        let mut chunks: Vec<(usize, usize, u64)> = Vec::new();
        for (action, start, len) in steps {
            let end = start + len;
            match action {
                0 => {
                    let overlaps = chunks.iter().any(|chunk| chunk.0 < end && start < chunk.1);
                    let result = arena.alloc(start, len);
                    prop_assert_eq!(matches!(result, Err(Error::ChunkOverlap { .. })), overlaps);
                    chunks.extend(result.map(|region| (start, end, region.id())));
                }
                1 => {
                    let known = chunks.iter().any(|chunk| chunk.0 == start);
                    prop_assert_eq!(arena.registry.on_free(arena.at(start)).is_ok(), known);
                    chunks.retain(|chunk| chunk.0 != start);
                }
                _ => {
                    let expected = chunks.iter().find(|chunk| chunk.0 <= start && end <= chunk.1);
                    prop_assert_eq!(arena.find(start, len), expected.map(|chunk| chunk.2));
                }
            }
        }
        let stats = arena.registry.stats();
        let bytes = chunks.iter().map(|chunk| chunk.1 - chunk.0).sum();
        prop_assert_eq!((stats.regions, stats.bytes, stats.registered_bytes), (chunks.len(), bytes, 0));
    }
}
