//! Versions of a set of tensors, and their readers.

use std::sync::atomic::{AtomicBool, Ordering};

use tensor_transport::{ConnectionError, ErrorKind, Link, Node, Publication};

use crate::support::*;

on_every_link!(
    simulated too:
    readers_list_and_fetch_all_some_or_a_range,
    a_reader_waits_for_a_newer_version,
    a_reader_never_sees_two_versions,
    only_sealed_memory_on_this_host_is_mapped,
);

const TENSORS: [(&str, usize); 3] = [("small", SMALL), ("large", LARGE), ("empty", 0)];

fn model(node: &Node, seed: usize) -> Publication {
    let add = |all: Publication, (name, len)| all.tensor(name, patterned(node, len, seed + len));
    TENSORS
        .into_iter()
        .fold(Publication::new().metadata("seed", seed.to_string()), add)
}

fn readers_list_and_fetch_all_some_or_a_range(link: Link) {
    let (publisher, reader) = (node(link), node(link));
    assert_eq!(publisher.publish("model", model(&publisher, 4)).unwrap(), 1);
    let version = reader.latest(publisher.peer(), "model").wait().unwrap();
    assert_eq!(
        (version.number(), version.metadata()["seed"].as_str()),
        (1, "4")
    );
    assert_eq!(
        Vec::from_iter(
            version
                .tensors()
                .map(|(name, layout)| (name, layout.byte_len()))
        ),
        TENSORS
    );

    let all = version.fetch_all().wait().unwrap();
    assert_eq!(all.len(), 3);
    all.iter()
        .zip(TENSORS)
        .for_each(|(tensor, (_, len))| assert_pattern(tensor, len, 4 + len));
    let some = version.fetch_many(["large", "small"]).wait().unwrap();
    some.iter()
        .zip([LARGE, SMALL])
        .for_each(|(tensor, len)| assert_pattern(tensor, len, 4 + len));
    assert!(version.fetch_many([""; 0]).wait().unwrap().is_empty());

    assert_pattern(
        &version
            .fetch_into("large", reader.zeros::<u8>([LARGE]).unwrap())
            .wait()
            .unwrap(),
        LARGE,
        4 + LARGE,
    );
    let mut own = vec![0u8; LARGE];
    version.fetch_slice("large", &mut own).unwrap();
    assert_bytes(&own, LARGE, 4 + LARGE);
    assert_pattern(
        &version.fetch_bytes("large", 1000..201_000).wait().unwrap(),
        200_000,
        1004 + LARGE,
    );
    assert_pattern(
        &version
            .fetch_bytes_into("small", 3, reader.zeros::<f32>([2]).unwrap())
            .wait()
            .unwrap(),
        8,
        7 + SMALL,
    );

    assert_fails!(version.fetch("absent").wait(), ErrorKind::NotFound { .. });
    assert_fails!(
        version.fetch_bytes("small", 1..SMALL + 1).wait(),
        ErrorKind::Connection(ConnectionError::OutOfRange { .. })
    );
    assert_fails!(
        version.fetch_slice("small", &mut [0f32; 25]),
        ErrorKind::Mismatch { .. }
    );
}

fn a_reader_waits_for_a_newer_version(link: Link) {
    let (publisher, reader) = pair(link);
    let first = reader.latest(publisher.peer(), "model");
    sync(&reader, &publisher);
    assert!(!first.is_finished());
    publisher.publish("model", model(&publisher, 1)).unwrap();
    let first = first.wait().unwrap();
    assert_fails!(first.next().timeout(BRIEF).wait(), ErrorKind::Timeout(_));

    // Reads that were granted finish, and later ones are told.
    let (granted, second) = (first.fetch("large"), first.next());
    sync(&reader, &publisher);
    publisher.publish("model", model(&publisher, 2)).unwrap();
    assert_pattern(&granted.wait().unwrap(), LARGE, 1 + LARGE);
    assert_fails!(
        first.fetch("large").wait(),
        ErrorKind::Superseded { version: 1, .. }
    );
    let second = second.wait().unwrap();
    assert_pattern(&second.fetch("small").wait().unwrap(), SMALL, 2 + SMALL);

    publisher.unpublish("model");
    assert_fails!(
        second.fetch("small").wait(),
        ErrorKind::Superseded { version: 2, .. }
    );
    assert_eq!(publisher.pool().stats().allocated_bytes, 0);
    assert_eq!(publisher.publish("model", Publication::new()).unwrap(), 3);
}

fn a_reader_never_sees_two_versions(link: Link) {
    let (publisher, done) = (node(link), AtomicBool::new(false));
    let read = || {
        let reader = node(link);
        let mut version = reader.latest(publisher.peer(), "model").wait().unwrap();
        for _ in 0..if link == Link::Rdma { 3 } else { 40 } {
            let all = loop {
                match version.fetch_all().wait() {
                    Ok(all) => break all,
                    superseded => drop(assert_fails!(superseded, ErrorKind::Superseded { .. })),
                }
                version = version.next().wait().unwrap();
            };
            all.iter().zip(TENSORS).for_each(|(tensor, (_, len))| {
                assert_pattern(tensor, len, version.number() as usize + len)
            });
        }
    };
    std::thread::scope(|scope| {
        scope.spawn(|| {
            for seed in (1..).take_while(|_| !done.load(Ordering::Relaxed)) {
                publisher.publish("model", model(&publisher, seed)).unwrap();
                // The pauses vary, so that some reads are overtaken and some are not.
                std::thread::sleep(std::time::Duration::from_micros(100 << (seed % 12)));
            }
        });
        let results = [scope.spawn(read), scope.spawn(read)].map(|reader| reader.join());
        done.store(true, Ordering::Relaxed);
        assert!(results.iter().all(Result::is_ok));
    });
}

fn only_sealed_memory_on_this_host_is_mapped(link: Link) {
    let (publisher, reader) = pair(link);
    publisher.publish("model", model(&publisher, 1)).unwrap();
    let version = reader.latest(publisher.peer(), "model").wait().unwrap();
    assert_fails!(version.map("large").wait(), ErrorKind::NotMappable);

    publisher
        .publish("model", model(&publisher, 2).mappable())
        .unwrap();
    let version = version.next().wait().unwrap();
    assert_pattern(&version.fetch("large").wait().unwrap(), LARGE, 2 + LARGE);
    if link != Link::Shm {
        assert_fails!(version.map("large").wait(), ErrorKind::NotMappable);
        return;
    }
    let received = || reader.report(publisher.peer()).unwrap().bytes_received;
    let before = received();
    let mapped = TENSORS.map(|(name, _)| version.map(name).wait().unwrap());
    assert_eq!(
        (received(), reader.pool().stats().allocated_bytes),
        (before, 0)
    );
    publisher
        .publish("model", model(&publisher, 3).mappable())
        .unwrap();
    drop(publisher);
    for (mut tensor, (_, len)) in mapped.into_iter().zip(TENSORS) {
        assert_pattern(&tensor, len, 2 + len);
        assert!(!tensor.reclaim());
    }
}

#[test]
fn a_name_used_twice_is_refused_and_the_tensors_come_back() {
    let publisher = node(Link::Tcp);
    let twice = model(&publisher, 0).tensor("small", patterned(&publisher, 1, 0));
    assert_eq!(
        assert_fails!(
            publisher.publish("model", twice),
            ErrorKind::Duplicate { .. }
        )
        .into_tensors()
        .len(),
        4
    );
}
