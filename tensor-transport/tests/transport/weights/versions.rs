//! Which version a subscriber gets, as trainers and readers come and go.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::Duration;

use tensor_transport::weights::{Targets, WeightPublisher, WeightSubscriber};
use tensor_transport::{ErrorKind, Link};

use super::{NAME, publish, subscriber, together, update};
use crate::support::slow_link::slow_pair;
use crate::support::{
    BRIEF, LARGE, PATIENCE, assert_pattern, builder, eventually, node, patterned,
};

on_every_link!(the_ranks_of_a_job_get_one_version_while_the_trainer_runs_ahead);

fn the_ranks_of_a_job_get_one_version_while_the_trainer_runs_ahead(link: Link) {
    let (trainer, is_over) = (node(link), AtomicBool::new(false));
    let mut publisher = WeightPublisher::new(&trainer, NAME).unwrap();
    let mut readers = [0, 1, 2].map(|rank| {
        let node = node(link);
        (
            subscriber(&node, &trainer)
                .in_job("engine", rank, 3)
                .unwrap(),
            patterned(&node, LARGE, 0),
        )
    });
    thread::scope(|scope| {
        scope.spawn(|| {
            for number in (1..).take_while(|_| !is_over.load(Relaxed)) {
                assert_eq!(
                    publish(&mut publisher, &patterned(&trainer, LARGE, number)),
                    number as u64
                );
            }
        });
        let numbers = together(&mut readers, |_, (subscriber, tensor)| {
            [(); 8].map(|()| {
                let number = update(subscriber, tensor).unwrap().number;
                assert_pattern(tensor, LARGE, number as usize);
                number
            })
        });
        is_over.store(true, Relaxed);
        assert!(
            numbers
                .iter()
                .all(|it| *it == numbers[0] && it.is_sorted_by(|a, b| a < b)),
            "{numbers:?}"
        );
    });
}

#[test]
fn a_slow_reader_finishes_its_version_and_the_trainer_keeps_few() {
    const LEN: usize = 6 << 20;
    let (reader, trainer) = slow_pair(PATIENCE);
    let mut publisher = WeightPublisher::new(&trainer, NAME).unwrap();
    let (mut tensor, weights) = (
        patterned(&reader, LEN, 0),
        [1, 2].map(|it| patterned(&trainer, LEN, it)),
    );
    publish(&mut publisher, &weights[0]);
    let free = trainer.pool().stats().allocated_bytes;
    thread::scope(|scope| {
        let reading = scope.spawn(|| update(&mut subscriber(&reader, &trainer), &mut tensor));
        eventually(|| super::relays::bytes_from(&reader, trainer.peer()) > 100_000);
        let mut versions = 0;
        while !reading.is_finished() {
            versions = publish(&mut publisher, &weights[1]);
            assert!(trainer.pool().stats().allocated_bytes < free + 2 * LEN);
            thread::sleep(BRIEF / 5);
        }
        assert!(versions > 3);
        assert_eq!(reading.join().unwrap().unwrap().number, 1);
    });
    assert_pattern(&tensor, LEN, 1);
}

#[test]
fn a_reader_follows_a_trainer_that_starts_late_and_restarts() {
    let reader = node(Link::Tcp);
    let address = node(Link::Tcp).peer().address().unwrap();
    let mut subscriber = WeightSubscriber::new(&reader, address, NAME).unwrap();
    let mut tensor = patterned(&reader, LARGE, 0);
    let mut poll = |it: &mut WeightSubscriber| {
        it.update_within(&mut Targets::new().tensor("w", &mut tensor), Duration::ZERO)
    };
    assert!(poll(&mut subscriber).unwrap().is_none());
    for life in 1..=2 {
        thread::scope(|scope| {
            scope.spawn(|| {
                thread::sleep(BRIEF);
                let trainer = builder(Link::Tcp).listen(address).build().unwrap();
                let mut publisher = WeightPublisher::new(&trainer, NAME).unwrap();
                publish(&mut publisher, &patterned(&trainer, LARGE, life));
                assert_eq!(publisher.wait_for_readers(1, PATIENCE).unwrap(), 1);
            });
            assert_eq!(update(&mut subscriber, &mut tensor).unwrap().number, 1);
        });
        assert_pattern(&tensor, LARGE, life);
    }
    let error = WeightSubscriber::new(&reader, "trainer", NAME).unwrap_err();
    assert!(matches!(error.kind(), ErrorKind::Resolve(_)), "{error}");
}

#[test]
fn the_trainer_waits_for_every_reader_that_has_not_left() {
    let (trainer, reader) = (node(Link::Shm), node(Link::Shm));
    let mut publisher = WeightPublisher::new(&trainer, NAME).unwrap();
    let (weights, mut tensor) = (patterned(&trainer, 10, 1), patterned(&reader, 10, 0));
    let [mut one, mut other] = [(); 2].map(|()| subscriber(&reader, &trainer));
    publish(&mut publisher, &weights);
    assert_fails!(publisher.wait_for_readers(1, BRIEF), ErrorKind::Timeout(_));
    update(&mut one, &mut tensor).unwrap();
    update(&mut other, &mut tensor).unwrap();
    assert_eq!(publisher.wait_for_readers(1, PATIENCE).unwrap(), 2);
    let again = one.update_within(&mut Targets::new().tensor("w", &mut tensor), Duration::ZERO);
    assert!(again.unwrap().is_none());

    publish(&mut publisher, &weights);
    update(&mut one, &mut tensor).unwrap();
    assert_fails!(publisher.wait_for_readers(1, BRIEF), ErrorKind::Timeout(_));
    drop(other);
    assert_eq!(publisher.wait_for_readers(1, PATIENCE).unwrap(), 1);
}

#[test]
fn one_ranks_misfit_fails_the_job_and_writes_nothing() {
    let (trainer, reader) = (node(Link::Shm), node(Link::Shm));
    let mut publisher = WeightPublisher::new(&trainer, NAME).unwrap();
    publish(&mut publisher, &patterned(&trainer, 10, 1));
    let mut ranks = [0, 1].map(|rank| {
        subscriber(&reader, &trainer)
            .in_job("engine", rank, 2)
            .unwrap()
    });
    together(&mut ranks, |rank, subscriber| {
        let mut tensor = patterned(&reader, 10 + rank, 0);
        let error = update(subscriber, &mut tensor).unwrap_err();
        assert!(
            error
                .to_string()
                .contains("on rank 1, the published weights do not fit"),
            "{error}"
        );
        assert_pattern(&tensor, 10 + rank, 0);
    });
}

#[test]
fn an_update_that_loses_its_trainer_is_no_version() {
    const LEN: usize = 20 << 20;
    let (reader, trainer) = slow_pair(PATIENCE);
    let mut publisher = WeightPublisher::new(&trainer, NAME).unwrap();
    let mut subscriber = subscriber(&reader, &trainer);
    publish(&mut publisher, &patterned(&trainer, 10, 1));
    update(&mut subscriber, &mut patterned(&reader, 10, 0)).unwrap();
    assert_eq!(subscriber.version(), Some(1));
    publish(&mut publisher, &patterned(&trainer, LEN, 2));
    thread::scope(|scope| {
        scope.spawn(|| {
            eventually(|| super::relays::bytes_from(&reader, trainer.peer()) > 100_000);
            drop(publisher);
        });
        update(&mut subscriber, &mut patterned(&reader, LEN, 0)).unwrap_err();
    });
    assert_eq!(subscriber.version(), None);
}
