//! The calls that own their buffers.

#![forbid(unsafe_code)]

use std::panic::{AssertUnwindSafe, catch_unwind};

use cm_endpoint::{Error, Lease, Outcome, Piece, Rights};
use mr_registry::{Buffer, Pool, Registry};

use crate::support::{End, Way, pair, pattern, until};

on_every_link!(
    simulated too:
    buffers_are_read_written_and_given_back,
    a_refused_call_gives_its_buffer_back,
    a_cancelled_or_revoked_read_gives_its_buffer_back,
    buffers_are_reclaimed_from_a_dead_connection,
);

fn pooled(pool: &Pool, bytes: &[u8]) -> Buffer {
    let mut buffer = pool.alloc(bytes.len()).unwrap();
    buffer.as_mut_slice().unwrap().copy_from_slice(bytes);
    buffer
}

fn lend(owner: &mut End, holder: &mut End, buffer: Buffer, rights: Rights) -> Lease {
    owner.lend_buffer(1, buffer, rights, b"about it").unwrap();
    until([owner, holder], |[_, it]| !it.seen.lent.is_empty());
    let (lease, message) = holder.seen.lent.remove(0);
    assert_eq!(message, b"about it");
    lease
}

fn whole(lease: &Lease) -> [Piece; 1] {
    [Piece::new(0, 0, lease.len())]
}

fn buffers_are_read_written_and_given_back(way: Way) {
    let [mut owner, mut holder] = pair(way);
    let (pool, registry) = (Pool::new(), Registry::new());
    for (adopted, len) in [(false, 0), (false, 3 << 20), (true, 100), (true, 3 << 20)] {
        let buffer = |seed| match adopted {
            true => registry.adopt(pattern(seed, len)),
            false => pooled(&pool, &pattern(seed, len)),
        };
        let lease = lend(&mut owner, &mut holder, buffer(1), Rights::ReadWrite);
        let all = whole(&lease);
        holder.read_into(2, &lease, buffer(2), &all).unwrap();
        until([&mut owner, &mut holder], |[_, it]| {
            !it.seen.transferred.is_empty()
        });
        holder.write_from(3, &lease, buffer(3), &all).unwrap();
        // Too early, so it has to wait for the write.
        holder.release(&lease, true);
        until([&mut owner, &mut holder], |[it, _]| {
            !it.seen.returned.is_empty()
        });

        let (token, succeeded, lent) = owner.seen.returned.remove(0);
        assert_eq!((token, succeeded), (1, true));
        assert!(lent.as_slice().unwrap() == pattern(3, len));
        for (expected, seed) in [(2, 1), (3, 3)] {
            let (token, outcome, local) = holder.seen.transferred.remove(0);
            assert_eq!((token, outcome), (expected, Outcome::Done));
            assert!(local.as_slice().unwrap() == pattern(seed, len));
            assert_eq!(local.into_owner::<Vec<u8>>().is_ok(), adopted);
        }
        assert_eq!(lent.into_owner::<Vec<u8>>().is_ok(), adopted);
    }
}

fn a_refused_call_gives_its_buffer_back(way: Way) {
    let [mut owner, mut holder] = pair(way);
    let pool = Pool::new();
    let buffer = || pooled(&pool, b"some bytes");
    let frozen = || buffer().into_read_only();
    let lease = lend(&mut owner, &mut holder, frozen(), Rights::Read);
    let (all, long) = (whole(&lease), vec![0; owner.message_limit()]);
    let mut refusals = vec![
        holder.read_into(0, &lease, frozen(), &all),
        holder.write_from(0, &lease, buffer(), &all),
        holder.read_into(0, &lease, buffer(), &[Piece::new(0, 1, 10)]),
        owner.read_into(0, &lease, buffer(), &all),
        (owner.lend_buffer(0, frozen(), Rights::ReadWrite, b"")).map(drop),
        (owner.lend_buffer(0, buffer(), Rights::Read, &long)).map(drop),
    ];
    holder.release(&lease, true);
    refusals.push(holder.read_into(0, &lease, buffer(), &all));
    let errors = Vec::from_iter(refusals.into_iter().map(|result| {
        let refused = result.unwrap_err();
        assert_eq!(refused.buffer.as_slice().unwrap(), b"some bytes");
        refused.error
    }));
    assert!(
        matches!(
            errors[..],
            [
                Error::ReadOnlyBuffer,
                Error::ReadOnly,
                Error::OutOfRange { .. },
                Error::NotLent,
                Error::ReadOnlyBuffer,
                Error::MessageTooLong { .. },
                Error::NotLent,
            ]
        ),
        "{errors:?}"
    );
}

fn a_cancelled_or_revoked_read_gives_its_buffer_back(way: Way) {
    let [mut owner, mut holder] = pair(way);
    let pool = Pool::new();
    let buffer = || pooled(&pool, &pattern(1, 5000));
    let lease = lend(&mut owner, &mut holder, buffer(), Rights::Read);
    owner.revoke(&lease);
    for token in [2, 3] {
        let all = whole(&lease);
        holder.read_into(token, &lease, buffer(), &all).unwrap();
    }
    holder.cancel(2);
    holder.release(&lease, false);
    until([&mut owner, &mut holder], |[it, _]| {
        !it.seen.returned.is_empty()
    });
    holder.seen.transferred.sort_by_key(|it| it.0);
    let ended = holder.seen.transferred.iter().map(|it| (it.0, it.1));
    let expected = [(2, Outcome::Cancelled), (3, Outcome::Revoked)];
    assert_eq!(Vec::from_iter(ended), expected);
    assert!(matches!(owner.seen.returned[..], [(1, false, _)]));
}

fn buffers_are_reclaimed_from_a_dead_connection(way: Way) {
    let [mut a, mut b] = pair(way);
    let pool = Pool::new();
    let buffer = || pooled(&pool, &pattern(1, 8 << 20));
    lend(&mut a, &mut b, buffer(), Rights::ReadWrite);
    let lease = lend(&mut b, &mut a, buffer(), Rights::Read);
    assert!(a.reclaim().is_empty());
    drop(b);
    a.read_into(2, &lease, buffer(), &whole(&lease)).unwrap();
    until([&mut a], |[it]| it.error.is_some());
    let mut tokens = Vec::from_iter(a.reclaim().iter().map(|it| it.0));
    tokens.extend(a.seen.transferred.iter().map(|it| it.0));
    tokens.sort_unstable();
    assert_eq!(tokens, [1, 2]);
}

#[test]
fn a_buffer_that_a_peer_may_still_write_is_not_reused() {
    let [mut owner, mut holder] = pair(Way::Shm);
    let pool = Pool::new();
    let lease = lend(
        &mut owner,
        &mut holder,
        pooled(&pool, b"x"),
        Rights::ReadWrite,
    );
    // As good as a peer that is frozen in the middle of a copy.
    let mapping = holder.map(&lease).unwrap();
    drop(holder);
    until([&mut owner], |[it]| it.error.is_some());
    assert!(owner.reclaim().is_empty());
    drop(owner);
    assert_eq!(pool.stats().buffers, 1);

    drop(mapping);
    // Any new connection frees it, and another test's may be half-way through that.
    assert!((0..100).any(|_| {
        drop(pair(Way::Shm));
        pool.stats().buffers == 0
    }));
}

struct PanicsWhenDropped([u8; 1]);

impl AsRef<[u8]> for PanicsWhenDropped {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl Drop for PanicsWhenDropped {
    fn drop(&mut self) {
        panic!("on purpose");
    }
}

#[test]
fn a_destructor_that_panics_frees_nothing_that_a_peer_may_write() {
    let [mut owner, mut holder] = pair(Way::Shm);
    let pool = Pool::new();
    let adopted = pool.registry().adopt_read_only(PanicsWhenDropped([0]));
    lend(&mut owner, &mut holder, adopted, Rights::Read);
    let written = pooled(&pool, b"x");
    let lease = lend(&mut owner, &mut holder, written, Rights::ReadWrite);
    let _mid_copy = holder.map(&lease).unwrap();
    assert!(catch_unwind(AssertUnwindSafe(|| drop(owner))).is_err());
    assert_eq!(pool.stats().buffers, 1);
}

#[test]
fn a_release_that_overtakes_its_lease_frees_nothing() {
    let [mut owner, mut holder] = pair(Way::Shm);
    let buffer = pooled(&Pool::new(), b"x");
    let lease = owner.lend_buffer(0, buffer, Rights::ReadWrite, b"");
    holder.release(&lease.unwrap(), true);
    until([&mut owner], |[it]| it.error.is_some());
    assert!(matches!(owner.error, Some(Error::Protocol(_))));
    assert!(owner.seen.returned.is_empty() && owner.reclaim().is_empty());
}
