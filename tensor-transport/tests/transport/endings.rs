//! Deadlines, cancellation, aborts and closing.

use std::time::Instant;

use tensor_transport::{ConnectionError, ErrorKind, Link, limits};

use crate::support::*;

on_every_link!(
    simulated too:
    deadlines_end_both_sides_and_leave_nothing_behind,
    cancelling_gives_the_tensor_back,
    cancelling_at_any_moment_is_whole_or_an_error,
    dropping_a_step_fails_what_is_left_of_it,
    aborting_a_step_spares_the_others,
    aborting_a_peer_or_everything_gives_the_reason,
    closing_waits_for_sends_and_reports_a_lost_one,
);

fn deadlines_end_both_sides_and_leave_nothing_behind(link: Link) {
    let (a, b) = pair(link);
    for len in [SMALL, LARGE] {
        let failure = assert_fails!(
            a.send(b.peer(), "x", patterned(&a, len, 1))
                .timeout(BRIEF)
                .wait(),
            ErrorKind::Timeout(_)
        );
        assert_eq!(
            (failure.error().peer(), failure.error().operation()),
            (Some(b.peer()), Some("send"))
        );
        assert_pattern(&failure.into_tensor().unwrap(), len, 1);
        assert_fails!(
            a.with_timeout(BRIEF)
                .send_from(b.peer(), "x", &pattern(len, 1)),
            ErrorKind::Timeout(_)
        );
        sync(&a, &b);
        assert_fails!(
            b.recv(a.peer(), "x")
                .deadline(Instant::now() + BRIEF)
                .wait(),
            ErrorKind::Timeout(_)
        );

        // It expires with nobody waiting, too.
        let unattended = b.recv(a.peer(), "x").timeout(BRIEF);
        eventually(|| unattended.is_finished());

        let receiving = b.recv(a.peer(), "x");
        a.send_from(b.peer(), "x", &pattern(len, 2)).unwrap();
        assert_pattern(&receiving.wait().unwrap(), len, 2);
    }
}

fn cancelling_gives_the_tensor_back(link: Link) {
    let (a, b) = pair(link);
    for len in [SMALL, LARGE] {
        let cancelled = assert_fails!(
            a.send(b.peer(), "x", patterned(&a, len, 1)).cancel(),
            ErrorKind::Cancelled
        );
        assert_pattern(&cancelled.into_tensor().unwrap(), len, 1);
        sync(&a, &b);
        let cancelled = assert_fails!(
            b.recv_into(a.peer(), "x", patterned(&b, len, 2)).cancel(),
            ErrorKind::Cancelled
        );
        assert_pattern(&cancelled.into_tensor().unwrap(), len, 2);

        // A dropped receive takes nothing, and a dropped send goes on.
        drop(b.recv(a.peer(), "x"));
        drop(a.send(b.peer(), "x", patterned(&a, len, 3)));
        assert_pattern(&b.recv(a.peer(), "x").wait().unwrap(), len, 3);
    }
}

fn cancelling_at_any_moment_is_whole_or_an_error(link: Link) {
    let (a, b) = pair(link);
    let (len, rounds) = if link == Link::Rdma {
        (1 << 20, 12)
    } else {
        (6 << 20, 60)
    };
    for round in 0..rounds {
        let key = (round as u64, "x");
        let receiving = b.recv_into(a.peer(), key, b.zeros::<u8>([len]).unwrap());
        let sending = a.send(b.peer(), key, patterned(&a, len, round));
        std::thread::sleep(std::time::Duration::from_micros(round as u64 * 100));
        if round % 2 == 0 {
            let mut source = sending
                .cancel()
                .unwrap_or_else(|failure| failure.into_tensor().unwrap());
            source.as_bytes_mut().unwrap().fill(0xAB);
            if let Ok(tensor) = receiving.timeout(BRIEF).wait() {
                assert_pattern(&tensor, len, round);
            }
        } else {
            match receiving.cancel().map_err(|failure| failure.into_tensor()) {
                Ok(tensor) => assert_pattern(&tensor, len, round),
                // The sender may be slow to let go of its half.
                Err(None) => assert_eq!(link, Link::Shm),
                Err(Some(mut tensor)) => {
                    tensor.as_bytes_mut().unwrap().fill(0xAB);
                    drop(sending.timeout(BRIEF).wait());
                    sync(&a, &b);
                    assert!(tensor.as_bytes().unwrap() == vec![0xAB; len]);
                }
            }
        }
    }
    let receiving = b.recv(a.peer(), "after");
    a.send_from(b.peer(), "after", &pattern(len, 9)).unwrap();
    assert_pattern(&receiving.wait().unwrap(), len, 9);
}

fn dropping_a_step_fails_what_is_left_of_it(link: Link) {
    let (a, b) = pair(link);
    let unwanted = [SMALL, LARGE].map(|len| a.send(b.peer(), (0, "x"), patterned(&a, len, 0)));
    let spared = [
        a.send(b.peer(), (1, "x"), patterned(&a, SMALL, 1)),
        a.send(b.peer(), "x", patterned(&a, SMALL, 2)),
    ];
    let waiting = b.recv(a.peer(), (0, "y"));
    sync(&a, &b);
    b.drop_step(0);
    for operation in unwanted.into_iter().chain([waiting]) {
        assert_fails!(operation.wait(), ErrorKind::StepDropped(0));
    }
    assert_pattern(&b.recv(a.peer(), (1, "x")).wait().unwrap(), SMALL, 1);
    assert_pattern(&b.recv(a.peer(), "x").wait().unwrap(), SMALL, 2);
    spared
        .into_iter()
        .for_each(|send| drop(send.wait().unwrap()));
}

fn aborting_a_step_spares_the_others(link: Link) {
    let (a, b) = pair(link);
    let pending = [
        a.recv(b.peer(), (5, "x")),
        a.send(b.peer(), (5, "y"), patterned(&a, LARGE, 0)),
        b.recv(a.peer(), (5, "z")),
    ];
    let spared = b.recv(a.peer(), (6, "x"));
    a.abort_step(5, "the loss is NaN");
    let later = [
        a.recv(b.peer(), (5, "x")),
        b.send(a.peer(), (5, "w"), patterned(&b, SMALL, 0)),
    ];
    for operation in pending.into_iter().chain(later) {
        let failure = assert_fails!(operation.wait(), ErrorKind::Aborted(_));
        assert!(failure.to_string().contains("the loss is NaN"), "{failure}");
    }
    a.send_from(b.peer(), (6, "x"), &[1u8]).unwrap();
    spared.wait().unwrap();

    a.drop_step(5);
    sync(&a, &b);
    let again = b.recv(a.peer(), (5, "x"));
    a.send_from(b.peer(), (5, "x"), &[2u8]).unwrap();
    assert_eq!(again.wait().unwrap().as_bytes().unwrap(), [2]);
}

fn aborting_a_peer_or_everything_gives_the_reason(link: Link) {
    let ((a, b), c) = (pair(link), node(link));
    let pending = [a.recv(b.peer(), "x"), b.recv(a.peer(), "x")];
    let (with_c, notice) = (a.recv(c.peer(), "x"), a.next_notice());
    a.abort_peer(b.peer(), "it is too slow\x1b[2J");
    for operation in pending.into_iter().chain([a.recv(b.peer(), "later")]) {
        let failure = assert_fails!(operation.wait(), ErrorKind::Aborted(_));
        assert!(
            failure.to_string().ends_with("it is too slow [2J"),
            "{failure}"
        );
    }
    c.send_from(a.peer(), "x", &[1u8]).unwrap();
    with_c.wait().unwrap();

    let on_c = c.recv(a.peer(), "y");
    a.abort("shutting down");
    assert_fails!(notice.wait(), ErrorKind::Aborted(_));
    assert!(
        on_c.wait()
            .unwrap_err()
            .to_string()
            .contains("shutting down")
    );
    assert_fails!(a.export(patterned(&a, SMALL, 0)), ErrorKind::Aborted(_));
    let newcomer = node(link);
    assert_fails!(newcomer.recv(a.peer(), "x").wait(), ErrorKind::Aborted(_));
}

fn closing_waits_for_sends_and_reports_a_lost_one(link: Link) {
    let (a, b) = pair(link);
    drop(a.send(b.peer(), "wanted", patterned(&a, LARGE, 1)));
    drop(
        a.send(b.peer(), "unwanted", patterned(&a, SMALL, 2))
            .timeout(BRIEF),
    );
    let (on_a, on_b) = (a.recv(b.peer(), "never"), b.recv(a.peer(), "never"));
    std::thread::scope(|scope| {
        let closing = scope.spawn(|| a.close());
        std::thread::sleep(2 * BRIEF);
        assert_pattern(&b.recv(a.peer(), "wanted").wait().unwrap(), LARGE, 1);
        let error = assert_fails!(closing.join().unwrap(), ErrorKind::Timeout(_));
        assert!(error.to_string().contains("\"unwanted\""), "{error}");
    });
    assert_fails!(on_a.wait(), ErrorKind::Closed);
    assert_fails!(a.recv(b.peer(), "later").wait(), ErrorKind::Closed);
    assert_fails!(on_b.wait(), ErrorKind::Connection(ConnectionError::Closed));
}

#[test]
fn bad_arguments_are_refused_with_the_tensor() {
    let (a, b) = pair(Link::Shm);
    let long = "x".repeat(limits::NAME_BYTES + 1);
    let failure = assert_fails!(
        a.send(b.peer(), &long, patterned(&a, SMALL, 1)).wait(),
        ErrorKind::Limit { .. }
    );
    let mut tensor = failure.into_tensor().unwrap();
    assert_fails!(
        a.recv_into(b.peer(), "x", tensor.share()).wait(),
        ErrorKind::ReadOnly
    );
    assert_fails!(
        a.notify(b.peer(), &[0; limits::NOTICE_BYTES + 1]).wait(),
        ErrorKind::Limit { .. }
    );
    assert_fails!(a.connect("no port").wait(), ErrorKind::Resolve(_));

    drop(b.notify(a.peer(), &[0; limits::NOTICE_BYTES + 1]));
    let longest = (u64::MAX, &long[1..]);
    let receiving = b.recv(a.peer(), longest);
    a.send(b.peer(), longest, tensor).wait().unwrap();
    assert_pattern(&receiving.wait().unwrap(), SMALL, 1);
    assert_fails!(b.close(), ErrorKind::Limit { .. });
}

#[test]
fn a_full_pool_fails_both_ends_and_then_recovers() {
    let a = node(Link::Shm);
    let b = builder(Link::Shm)
        .pool(tensor_transport::Pool::builder().max_bytes(2 << 20).build())
        .build()
        .unwrap();
    let sending = a.send(b.peer(), "x", patterned(&a, 3 << 20, 0));
    assert_fails!(b.recv(a.peer(), "x").wait(), ErrorKind::Memory(_));
    assert!(
        assert_fails!(sending.wait(), ErrorKind::Refused(_))
            .to_string()
            .contains("capped")
    );
    let sending = a.send(b.peer(), "x", patterned(&a, LARGE, 1));
    assert_pattern(&b.recv(a.peer(), "x").wait().unwrap(), LARGE, 1);
    sending.wait().unwrap();
}
