//! Some seed gives each order that verbs allows, and none gives another.

use std::collections::BTreeSet;

use verbs_core::simulated::*;
use verbs_core::*;

use crate::support::*;

/// What the seeds make of a scene.
fn outcomes<T: Ord>(scene: impl FnMut(u64) -> T) -> Vec<T> {
    Vec::from_iter(BTreeSet::from_iter((0..200).map(scene)))
}

#[test]
fn nothing_moves_until_a_step_and_a_seed_repeats_its_run() {
    let run = |seed| {
        let (rig, mut story) = (Rig::new(seed), Vec::new());
        rig.write(1);
        (rig.b).post(SendRequest::read(2, rig.b.segment(0..LEN), rig.a.remote()));
        assert_eq!((rig.a.poll(), rig.b.bytes()), (vec![], vec![2; 4096]));
        while rig.fabric.step() {
            story.push((rig.a.poll(), rig.b.poll(), rig.b.bytes()));
        }
        story
    };
    assert!((0..20).all(|seed| run(seed) == run(seed)));
    assert!((1..20).any(|seed| run(seed) != run(0)));
}

#[test]
fn polling_alone_moves_an_interleaved_fabric_and_its_seed_repeats_too() {
    let polls = |seed| {
        let fabric = Fabric::install(Pace::Interleaved, seed).unwrap();
        let [end, peer] = [1, 2].map(|fill| {
            End::new(
                add_device(&fabric, Default::default()),
                fill,
                AccessFlags::empty(),
            )
        });
        connect([&end, &peer], |_, _| {});
        end.post(SendRequest::read(1, end.segment(0..LEN), peer.remote()));
        (0..100).position(|_| end.poll() == [(1, None)]).unwrap()
    };
    assert!((0..20).all(|seed| polls(seed) == polls(seed)));
    assert!(outcomes(polls).len() > 1);
}

#[test]
fn the_last_byte_can_land_first_but_a_completion_follows_them_all() {
    let came_early = outcomes(|seed| {
        let (rig, mut came_early) = (Rig::new(seed), false);
        rig.b.receive(0, 0..LEN);
        rig.a.post(SendRequest::send(1, rig.a.segment(0..LEN)));
        while rig.b.poll().is_empty() {
            assert!(rig.fabric.step());
            came_early |= matches!(rig.b.bytes()[..], [2, .., 1]);
        }
        assert_eq!(rig.b.bytes(), [1; 4096]);
        came_early
    });
    assert_eq!(came_early, [false, true]);
}

#[test]
fn a_send_overtakes_a_read_unless_it_is_fenced() {
    let overtakes = |is_fenced| {
        outcomes(|seed| {
            let rig = Rig::new(seed);
            rig.b.receive(0, 0..1);
            (rig.a).post(SendRequest::read(1, rig.a.segment(0..LEN), rig.b.remote()));
            (rig.a).post(SendRequest::send(2, Segment::EMPTY).fenced(is_fenced));
            while rig.b.poll().is_empty() {
                assert!(rig.fabric.step());
            }
            let is_unread = rig.a.bytes().contains(&1);
            rig.settle();
            assert_eq!(rig.a.poll(), [(1, None), (2, None)]);
            is_unread
        })
    };
    assert_eq!(overtakes(false), [false, true]);
    assert_eq!(overtakes(true), [false]);
}

#[test]
fn a_write_overtakes_a_write_only_with_relaxed_ordering_and_nothing_else_does() {
    let overtakes = |access| {
        outcomes(|seed| {
            let (rig, mut overtakes) = (Rig::with(seed, Default::default(), access), false);
            let mut rest = rig.b.remote();
            rest.address += 64;
            rig.b.receive(0, 0..1);
            (rig.a).post(SendRequest::write(1, rig.a.segment(64..LEN), rest));
            (rig.a).post(SendRequest::write(2, rig.a.segment(0..64), rig.b.remote()));
            rig.a.post(SendRequest::send(3, Segment::EMPTY));
            (rig.a).post(SendRequest::read(4, rig.a.segment(0..LEN), rig.b.remote()));
            while rig.b.poll().is_empty() {
                assert!(rig.fabric.step());
                overtakes |= rig.b.bytes()[0] == 1 && rig.b.bytes().contains(&2);
            }
            assert_eq!(rig.b.bytes(), [1; 4096]);
            rig.settle();
            assert_eq!(rig.a.bytes(), [1; 4096]);
            overtakes
        })
    };
    assert_eq!(overtakes(AccessFlags::empty()), [false]);
    assert_eq!(overtakes(AccessFlags::RELAXED_ORDERING), [false, true]);
}

#[test]
fn a_late_write_can_land_after_its_completion_but_not_after_a_reads() {
    let is_late = |late_writes, reads| {
        outcomes(|seed| {
            let options = DeviceOptions::default().late_writes(late_writes);
            let rig = Rig::with(seed, options, AccessFlags::empty());
            rig.write(1);
            if reads {
                (rig.a).post(SendRequest::read(2, rig.a.segment(0..1), rig.b.remote()));
            }
            while !rig.a.poll().contains(&(1 + u64::from(reads), None)) {
                assert!(rig.fabric.step());
            }
            let is_late = rig.b.bytes().contains(&2);
            drop(rig.a);
            while rig.fabric.step() {}
            assert_eq!(rig.b.bytes(), [1; 4096]);
            is_late
        })
    };
    assert_eq!(is_late(true, false), [false, true]);
    assert_eq!(is_late(true, true), [false]);
    assert_eq!(is_late(false, false), [false]);
}

#[test]
fn a_reply_can_be_reported_before_the_send_that_it_answers() {
    let orders = |options: DeviceOptions| {
        outcomes(|seed| {
            let rig = Rig::with(seed, options.clone(), AccessFlags::empty());
            rig.a.receive(2, 0..1);
            rig.b.receive(0, 0..1);
            rig.a.post(SendRequest::send(1, Segment::EMPTY));
            while rig.b.poll().is_empty() {
                assert!(rig.fabric.step());
            }
            rig.b.post(SendRequest::send(0, Segment::EMPTY));
            rig.settle();
            Vec::from_iter(rig.a.poll().iter().map(|it| it.0))
        })
    };
    assert_eq!(orders(DeviceOptions::default()), [[1, 2], [2, 1]]);
    let always = DeviceOptions::default().receives_first(true);
    assert_eq!(orders(always), [[2, 1]]);
}

#[test]
fn a_request_can_fail_although_it_was_carried_out() {
    let rig = Rig::new(0);
    rig.b.receive(0, 0..1);
    rig.a.post(SendRequest::send(1, Segment::EMPTY));
    while rig.b.poll().is_empty() {
        assert!(rig.fabric.step());
    }
    (rig.fabric).set_reachable(&rig.a.device, &rig.b.device, false);
    rig.exhaust();
    assert_eq!(rig.a.poll(), [(1, Some(CompletionStatus::RetriesExceeded))]);
}
