//! Messages: sizes, order, flow control and sleeping.

use std::os::fd::AsFd;
use std::thread;
use std::time::Instant;

use cm_endpoint::{Error, MESSAGE_LIMIT};

use crate::support::{End, PATIENCE, Way, pair, pattern, sleep_on, until};

on_every_link!(
    simulated too:
    every_size_arrives_whole,
    ten_windows_wait_for_a_sleeping_receiver,
    no_wake_up_is_lost,
);

pub fn every_size_arrives_whole(way: Way) {
    let [mut a, mut b] = pair(way);
    let limit = a.message_limit();
    assert!(limit >= MESSAGE_LIMIT);
    let edges = (8..17).flat_map(|bit| [-25, -24, -1, 0, 1].map(|off| ((1 << bit) + off) as usize));
    let sizes = (0..230).chain(edges).chain([limit - 1, limit]);
    let sent = Vec::from_iter(
        sizes
            .filter(|&len| len <= limit)
            .map(|len| pattern(len, len)),
    );
    for message in &sent {
        let (head, payload) = message.split_at(message.len() / 3);
        a.send(head, payload).unwrap();
        b.send(&[], message).unwrap();
    }
    let refused = a.send(&[0], &vec![0; limit]).unwrap_err();
    assert!(matches!(refused, Error::MessageTooLong { len, .. } if len == limit + 1));

    until([&mut a, &mut b], |ends| {
        ends.iter().all(|end| end.seen.messages.len() >= sent.len())
    });
    for end in [&a, &b] {
        assert!(end.seen.messages == sent);
        let counters = end.stats();
        assert_eq!(counters.messages_sent, sent.len() as u64);
        assert_eq!(counters.messages_received, sent.len() as u64);
        assert_eq!(counters.message_bytes, sent.concat().len() as u64);
    }
}

pub fn ten_windows_wait_for_a_sleeping_receiver(way: Way) {
    let [mut a, mut b] = pair(way);
    let message = |number| pattern(number, MESSAGE_LIMIT);
    let mut window = 0;
    while a.is_flushed() {
        a.send(&message(window), &[]).unwrap();
        window += 1;
    }
    for number in window..10 * window {
        a.send(&message(number), &[]).unwrap();
    }
    while !a.turn() {}
    assert!(!a.is_flushed());

    until([&mut a, &mut b], |[_, b]| {
        b.seen.messages.len() >= 10 * window
    });
    assert!(a.is_flushed());
    for (number, arrived) in b.seen.messages.iter().enumerate() {
        assert!(*arrived == message(number), "message {number}");
    }
}

/// Each end sleeps on its descriptor alone, with no timer that would hide a missed wake-up.
fn no_wake_up_is_lost(way: Way) {
    let rounds = if way == Way::RdmaCm { 100 } else { 5000 };
    // Now and then a burst fills the link, so that the sender sleeps for room too.
    let burst = |round: usize| if round % 50 == 49 { 40 } else { 1 };
    let wait = |end: &mut End, count: usize| {
        while end.seen.messages.len() < count || !end.is_flushed() {
            assert!(end.error.is_none(), "{:?}", end.error);
            if end.turn() {
                assert!(sleep_on(&[end.as_fd()], Instant::now() + PATIENCE / 4));
            }
        }
        assert_eq!(end.seen.messages.drain(..).count(), count);
    };
    let [mut a, mut b] = pair(way);
    thread::scope(|scope| {
        scope.spawn(|| {
            for round in 0..rounds {
                let payload = vec![7; (burst(round) - 1) * 400];
                (0..burst(round)).for_each(|_| a.send(&[], &payload).unwrap());
                wait(&mut a, 1);
            }
        });
        for round in 0..rounds {
            wait(&mut b, burst(round));
            b.send(b"next", &[]).unwrap();
        }
    });
}
