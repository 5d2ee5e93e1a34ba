//! What a long transfer does to the rest of a connection's traffic.

use cm_endpoint::{Outcome, Rights};

use crate::support::{Kind, Memory, Way, pair, pattern, until};

on_every_link!(simulated too: a_long_transfer_holds_up_nothing_and_shows_its_progress);

fn a_long_transfer_holds_up_nothing_and_shows_its_progress(way: Way) {
    const LENGTHS: [usize; 2] = [40 << 20, 300_000];
    let [mut owner, mut holder] = pair(way);
    let lent = LENGTHS.map(|len| Memory::holding(Kind::Pool, &pattern(len, len)));
    let local = LENGTHS.map(|len| Memory::blank(Kind::Pool, len));
    let leases = [0, 1].map(|it| owner.lend(it as u64, &lent[it], Rights::Read));

    holder.read_all(0, &leases[0], &local[0]);
    until([&mut owner, &mut holder], |[_, it]| {
        it.stats().moved_bytes > 0
    });
    assert!(holder.is_transferring());
    owner.send(b"beside", b"").unwrap();
    let mark = owner.flush_mark();
    holder.read_all(1, &leases[1], &local[1]);
    until([&mut owner, &mut holder], |[owner, holder]| {
        owner.is_flushed_to(mark) && !holder.seen.finished.is_empty()
    });
    assert_eq!(holder.seen.finished, [(1, Outcome::Done)]);

    until([&mut owner, &mut holder], |[_, it]| {
        it.seen.finished.len() == 2
    });
    assert!((0..2).all(|it| local[it].bytes() == lent[it].bytes()));
    assert_eq!(holder.stats().moved_bytes, (LENGTHS[0] + LENGTHS[1]) as u64);
    assert!(!holder.is_transferring());
}
