//! The default timeout counts only time with no progress.

use std::thread;
use std::time::{Duration, Instant};

use tensor_transport::{Batch, ErrorKind, Link, Node, Piece, Publication};

use crate::support::slow_link::slow_pair;
use crate::support::*;

on_every_link!(
    simulated too:
    a_queue_that_moves_outlasts_the_timeout,
    a_busy_link_does_not_keep_an_unmatched_call_waiting,
    waits_for_others_have_no_timeout_of_their_own,
    a_dropped_send_outlives_its_nodes_last_handle,
);

const TIMEOUT: Duration = Duration::from_millis(1500);
/// It takes over twice the timeout on the slow link.
const LONG: usize = 14 << 20;

/// The connection is made under a longer timeout, for an emulated host's sake.
fn impatient_pair(link: Link) -> (Node, Node) {
    let [a, b] = [(); 2].map(|()| builder(link).timeout(TIMEOUT).build().unwrap());
    sync(&a, &b);
    (a, b)
}

#[test]
fn a_transfer_that_advances_outlasts_the_timeout_but_not_a_deadline() {
    let [(a, b), (c, d), (e, f)] = [(); 3].map(|()| slow_pair(TIMEOUT));
    let start = Instant::now();
    let sending = a.send(b.peer(), "x", patterned(&a, LONG, 1));
    let receiving = b.recv(a.peer(), "x");
    let export = c.export(patterned(&c, LONG, 2)).unwrap();
    let fetching = d.fetch(&export.descriptor());
    let _bounded = e.send(f.peer(), "x", patterned(&e, LONG, 3));
    assert_fails!(
        f.with_timeout(TIMEOUT).recv(e.peer(), "x").wait(),
        ErrorKind::Timeout(_)
    );

    sending.wait().unwrap();
    assert_pattern(&receiving.wait().unwrap(), LONG, 1);
    assert_pattern(&fetching.wait().unwrap(), LONG, 2);
    export.released().wait().unwrap();
    assert!(start.elapsed() > 2 * TIMEOUT);
}

#[test]
fn a_collective_neither_waits_for_a_stream_nor_times_out_in_a_long_read() {
    use tensor_transport::communicator::Access;

    let (a, b) = slow_pair(TIMEOUT);
    let communicators = [&a, &b].map(|it| it.communicator(0, vec![a.peer(), b.peer()]).unwrap());
    let (source, mut copy) = (pattern(LONG, 4), vec![0u8; LONG]);
    let meet = |rank: usize| {
        let communicator = &communicators[rank];
        let work = async {
            communicator.send(1 - rank, 0, &[], &[]).await?;
            communicator.recv(1 - rank, 0, |_| ()).await
        };
        communicator.run("barrier", &"barrier", work).unwrap();
    };
    thread::scope(|scope| {
        scope.spawn(|| {
            let lend = async {
                let span = a.span(source.as_ptr(), LONG);
                // SAFETY: the vector outlives the loan, and nothing writes it.
                unsafe { communicators[0].expose(1, 1, span, Access::Read) }
                    .await?
                    .await
            };
            communicators[0].run("lend", &"lend", lend).unwrap();
        });
        let read = async {
            let (lent, span) = (
                communicators[1].attach(0, 1).await?,
                b.span(copy.as_mut_ptr(), LONG),
            );
            // SAFETY: the vector outlives the read, and nothing else uses it.
            unsafe { lent.read(span, &[Piece::new(0, 0, LONG)]) }.await?;
            lent.release()
        };
        communicators[1].run("read", &"read", read).unwrap();
    });
    assert_bytes(&copy, LONG, 4);

    let stream = b.recv(a.peer(), "x");
    let _sending = a.send(b.peer(), "x", a.zeros::<u8>([10 * LONG]).unwrap());
    eventually(|| b.report(a.peer()).unwrap().copied_bytes > LONG as u64);
    thread::scope(|scope| {
        scope.spawn(|| (0..3).for_each(|_| meet(0)));
        (0..3).for_each(|_| meet(1));
    });
    assert!(!stream.is_finished());
    drop(stream);
}

fn a_queue_that_moves_outlasts_the_timeout(link: Link) {
    const COUNT: usize = 20;
    let (a, b) = impatient_pair(link);
    let len = |index: usize| [SMALL, LARGE][index % 2];
    let sends =
        Vec::from_iter((0..COUNT).map(|it| a.send(b.peer(), "x", patterned(&a, len(it), it))));
    let export = a.export(patterned(&a, SMALL, 7)).unwrap();
    let remote = b.open(&export.descriptor()).wait().unwrap();
    for index in 0..COUNT {
        thread::sleep(TIMEOUT / 10);
        assert_pattern(&b.recv(a.peer(), "x").wait().unwrap(), len(index), index);
        let mut bytes = [0; SMALL];
        (remote.read_slice(Batch::new([Piece::new(0, 0, SMALL)]), &mut bytes)).unwrap();
        assert_bytes(&bytes, SMALL, 7);
    }
    drop(remote);
    export.released().wait().unwrap();
    assert!(sends.into_iter().all(|send| send.wait().is_ok()));
}

fn a_busy_link_does_not_keep_an_unmatched_call_waiting(link: Link) {
    let (a, b) = impatient_pair(link);
    let unmatched = [
        a.send(b.peer(), "unwanted", patterned(&a, LARGE, 0)),
        a.recv(b.peer(), "unsent"),
    ];
    eventually(|| {
        let receiving = b.recv(a.peer(), "x");
        a.send(b.peer(), "x", patterned(&a, LARGE, 1))
            .wait()
            .unwrap();
        receiving.wait().unwrap();
        unmatched.iter().all(|it| it.is_finished())
    });
    for operation in unmatched {
        assert_fails!(operation.wait(), ErrorKind::Timeout(TIMEOUT));
    }
}

fn waits_for_others_have_no_timeout_of_their_own(link: Link) {
    let (a, b) = (builder(link).timeout(BRIEF).build().unwrap(), node(link));
    sync(&a, &b);
    let (caller, notice, arrival) = (a.accept(), a.next_notice(), a.next_arrival());
    let (first, unpublished) = (a.latest(b.peer(), "m"), a.latest(b.peer(), "other"));
    let _pair = a.pair(b.peer(), "p", patterned(&a, SMALL, 0)).unwrap();
    assert_fails!(
        a.with_timeout(5 * BRIEF).next_notice().wait(),
        ErrorKind::Timeout(_)
    );

    b.notify(a.peer(), b"now").wait().unwrap();
    assert_eq!(notice.wait().unwrap().bytes(), b"now");
    b.write_paired(&[a.peer()], "p", patterned(&b, SMALL, 1))
        .wait()
        .unwrap();
    assert_pattern(arrival.wait().unwrap().tensor(), SMALL, 1);
    b.publish("m", Publication::new()).unwrap();
    assert_eq!(first.wait().unwrap().number(), 1);
    let c = node(link);
    sync(&c, &a);
    assert_eq!(caller.wait().unwrap(), c.peer());
    drop(b);
    assert_fails!(unpublished.wait(), ErrorKind::Connection(_));
}

fn a_dropped_send_outlives_its_nodes_last_handle(link: Link) {
    let (a, b) = pair(link);
    let receiving = b.recv(a.peer(), "x");
    drop(a.send(b.peer(), "x", patterned(&a, LONG, 5)));
    drop(a);
    assert_pattern(&receiving.wait().unwrap(), LONG, 5);
}
