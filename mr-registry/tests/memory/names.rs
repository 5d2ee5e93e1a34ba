use std::sync::Barrier;
use std::thread;

use mr_registry::{Access, Error, Region, Registry, Subregion};

use crate::support::*;

fn region(len: usize) -> Region {
    Region::private(len, Access::RemoteRead).unwrap()
}

#[test]
fn the_same_buffer_can_be_named_twice_and_lookup_checks_the_size() {
    let (registry, pool) = (Registry::new(), lone_pool().build());
    let [_first, weights] = [100, 400].map(|len| pool.alloc(len).unwrap());
    for _ in 0..2 {
        registry.insert_named("w", &weights).unwrap();
    }
    assert_eq!(registry.stats().names, 1);
    let found = registry.find_named_sized("w", 400).unwrap();
    assert_eq!(
        (found.as_ptr().cast_const(), found.len()),
        (weights.as_ptr(), 400)
    );

    let error = registry.find_named_sized("w", 404).unwrap_err();
    assert!(matches!(
        error,
        Error::WrongSize {
            expected: 404,
            actual: 400,
            ..
        }
    ));
    assert!(
        matches!(registry.find_named("b"), Err(Error::UnknownName { name, .. }) if name == "b")
    );
}

#[test]
fn another_size_or_address_is_an_error_that_shows_both() {
    let (registry, memory) = (Registry::new(), region(4096));
    let span = |range| Subregion::new(memory.clone(), range).unwrap();
    let first = registry.insert_named("w", span(0..400)).unwrap();
    for other in [span(0..404), span(64..464)] {
        let message = registry
            .insert_named("w", other.clone())
            .unwrap_err()
            .to_string();
        for span in [&first, &other] {
            assert!(
                message.contains(&format!("{} bytes at {:p}", span.len(), span.as_ptr())),
                "{message}"
            );
        }
    }
    assert_eq!(
        registry.find_named_sized("w", 400).unwrap().as_ptr(),
        first.as_ptr()
    );
    assert!(matches!(
        Subregion::new(memory, 1..4097),
        Err(Error::OutOfBounds { .. })
    ));
}

#[test]
fn a_name_keeps_its_region_until_it_is_replaced_or_removed() {
    let registry = Registry::new();
    let old = registry
        .insert_named("w", region(10))
        .unwrap()
        .region()
        .downgrade();
    assert!(old.is_alive());
    assert_eq!(
        registry
            .replace_named("w", region(20))
            .unwrap()
            .unwrap()
            .len(),
        10
    );
    assert!(!old.is_alive());
    assert_eq!(registry.remove_named("w").unwrap().len(), 20);
    assert!(registry.remove_named("w").is_none());
    assert!(registry.replace_named("w", region(30)).unwrap().is_none());
    assert_eq!(registry.find_named("w").unwrap().len(), 30);
}

#[test]
fn of_threads_that_race_for_a_name_exactly_one_wins() {
    const NAMES: usize = 2000;
    let (registry, start) = (Registry::new(), Barrier::new(4));
    let wins = thread::scope(|scope| {
        let racers = [1, 2, 3, 4].map(|len| {
            let (registry, start, mine) = (&registry, &start, region(len));
            scope.spawn(move || {
                let wins = |name: &usize| {
                    start.wait();
                    registry
                        .insert_named(&name.to_string(), mine.clone())
                        .is_ok()
                };
                (0..NAMES)
                    .filter(wins)
                    .map(|name| (name, len))
                    .collect::<Vec<_>>()
            })
        });
        racers.map(|racer| racer.join().unwrap()).concat()
    });
    assert_eq!(wins.len(), NAMES);
    assert!(
        wins.iter()
            .all(|(name, len)| registry.find_named_sized(&name.to_string(), *len).is_ok())
    );
}

#[test]
fn keys_need_a_domain() {
    let registry = Registry::new();
    let buffer = registry.adopt(vec![0u8; 8]);
    assert!(matches!(
        registry.keys(buffer.as_ptr(), 8),
        Err(Error::NoDomain)
    ));
}
