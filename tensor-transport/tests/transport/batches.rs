//! Scattered pieces, and notices.

use tensor_transport::{Batch, ConnectionError, ErrorKind, ExportOptions, Link, Piece, limits};

use crate::support::*;

on_every_link!(
    simulated too:
    thousands_of_pages_move_in_one_call,
    a_bad_batch_moves_nothing,
    a_write_that_races_a_withdrawal_is_whole_or_an_error,
    notices_from_all_peers_share_one_queue
);

const PAGE: usize = 256;
const PAGES: usize = 3000;

/// Page `i` here is page `7i mod PAGES` there, and the last ten stay where they are.
fn shuffle() -> impl Iterator<Item = (usize, usize)> {
    (0..PAGES - 10).map(|page| (page * PAGE, page * 7 % PAGES * PAGE))
}

fn batch() -> Batch {
    Batch::new(shuffle().map(|(local, remote)| Piece::new(local, remote, PAGE)))
}

fn thousands_of_pages_move_in_one_call(link: Link) {
    let (decode, prefill) = pair(link);
    let len = PAGES * PAGE;
    let cache = decode
        .export_with(
            patterned(&decode, len, 0),
            ExportOptions::new().writable().shared(),
        )
        .unwrap();
    let remote = prefill.open(&cache.descriptor()).wait().unwrap();
    assert_eq!(
        (remote.layout().shape(), remote.is_writable()),
        (&[len][..], true)
    );

    let (mut expected, mut seen) = (pattern(len, 0), vec![0; len]);
    for (seed, from_pool) in [(1, true), (2, false)] {
        let (source, batch) = (pattern(len, seed), batch().notify(&[seed as u8]));
        match from_pool {
            true => drop(
                remote
                    .write(batch, patterned(&prefill, len, seed))
                    .wait()
                    .unwrap(),
            ),
            false => remote.write_from(batch, &source).unwrap(),
        }
        shuffle().for_each(|(local, remote)| {
            expected[remote..][..PAGE].copy_from_slice(&source[local..][..PAGE])
        });
        let notice = decode.next_notice().wait().unwrap();
        assert_eq!(
            (notice.peer(), notice.bytes()),
            (prefill.peer(), &[seed as u8][..])
        );
        cache.read_bytes(0, &mut seen).unwrap();
        assert!(seen == expected);
    }

    cache.write_bytes(7 * PAGE, &pattern(PAGE, 9)).unwrap();
    let mut unshuffled = pattern(len - 10 * PAGE, 2);
    fill(&mut unshuffled[PAGE..2 * PAGE], 9);
    unshuffled.resize(len, 0);
    let read = remote
        .read(batch().notify(b"read"), prefill.zeros::<u8>([len]).unwrap())
        .wait()
        .unwrap();
    assert!(read.as_bytes().unwrap() == unshuffled);
    assert_eq!(decode.next_notice().wait().unwrap().bytes(), b"read");
    seen.fill(0);
    remote.read_slice(batch(), &mut seen).unwrap();
    assert!(seen == unshuffled);
}

fn a_bad_batch_moves_nothing(link: Link) {
    let (owner, holder) = pair(link);
    let export = owner
        .export_with(patterned(&owner, 1000, 0), ExportOptions::new().writable())
        .unwrap();
    let remote = holder.open(&export.descriptor()).wait().unwrap();
    for bad in [
        Piece::new(0, 999, 2),
        Piece::new(999, 0, 2),
        Piece::new(0, usize::MAX, 2),
    ] {
        let batch = Batch::new([Piece::new(0, 0, 10), bad]).notify(b"never");
        let failure = assert_fails!(
            remote.write(batch, patterned(&holder, 1000, 1)).wait(),
            ErrorKind::Connection(ConnectionError::OutOfRange { .. })
        );
        assert!(failure.into_tensor().is_some());
    }
    assert_fails!(
        export.read_bytes(999, &mut [0; 2]),
        ErrorKind::Connection(ConnectionError::OutOfRange { .. })
    );
    remote
        .write_from(Batch::default().notify(b"empty"), &[0u8; 0])
        .unwrap();
    assert_eq!(owner.next_notice().wait().unwrap().bytes(), b"empty");
    drop(remote);
    let spoilt = assert_fails!(export.released().wait(), ErrorKind::LeaseEnded);
    assert_pattern(&spoilt.into_tensor().unwrap(), 1000, 0);

    let export = owner.export(patterned(&owner, 1000, 0)).unwrap();
    let remote = holder.open(&export.descriptor()).wait().unwrap();
    assert_fails!(
        remote.write_from(Batch::new([Piece::new(0, 0, 1)]), &[9u8]),
        ErrorKind::Connection(ConnectionError::ReadOnly)
    );
}

fn a_write_that_races_a_withdrawal_is_whole_or_an_error(link: Link) {
    let (owner, holder) = pair(link);
    for round in 0..if link == Link::Rdma { 6 } else { 60 } {
        let options = ExportOptions::new().writable().shared();
        let export = owner
            .export_with(owner.zeros::<u8>([LARGE]).unwrap(), options)
            .unwrap();
        let remote = holder.open(&export.descriptor()).wait().unwrap();
        let batch = Batch::new([Piece::new(0, 0, LARGE)]);
        let batch = if round % 2 == 0 {
            batch.notify(b"in place")
        } else {
            batch
        };
        let writing = remote.write(batch, patterned(&holder, LARGE, round));
        let (tensor, wrote) = match round % 3 {
            0 => (export.withdraw().wait(), writing.wait()),
            _ => {
                let wrote = writing.wait();
                assert!(wrote.is_ok());
                (export.withdraw().wait(), wrote)
            }
        };
        sync(&holder, &owner);
        let noticed = owner.next_notice().cancel().is_ok();
        if noticed || wrote.is_ok() {
            assert_pattern(&tensor.unwrap(), LARGE, round);
        }
    }
}

fn notices_from_all_peers_share_one_queue(link: Link) {
    let (hub, others) = (node(link), [node(link), node(link)]);
    let sent = (0..50u8).flat_map(|n| {
        others
            .each_ref()
            .map(|other| other.notify(hub.peer(), &[n]))
    });
    Vec::from_iter(sent)
        .into_iter()
        .for_each(|notice| notice.wait().unwrap());
    // Handles that are dropped give back what they had taken.
    drop(hub.next_notice());
    let taken = Vec::from_iter((0..100).map(|_| hub.next_notice().wait().unwrap()));
    for other in &others {
        let its = taken.iter().filter(|notice| notice.peer() == other.peer());
        assert_eq!(
            Vec::from_iter(its.map(|notice| notice.bytes()[0])),
            Vec::from_iter(0..50)
        );
    }
    assert_fails!(
        hub.next_notice().timeout(BRIEF).wait(),
        ErrorKind::Timeout(_)
    );
}

#[test]
fn a_full_queue_refuses_further_notices() {
    let (a, b) = pair(Link::Shm);
    let sent = Vec::from_iter((0..limits::QUEUED_NOTICES).map(|_| a.notify(b.peer(), &[])));
    sent.into_iter().for_each(|notice| notice.wait().unwrap());
    assert!(
        a.notify(b.peer(), &[])
            .wait()
            .unwrap_err()
            .to_string()
            .contains("not yet taken")
    );
    b.next_notice().wait().unwrap();
    a.notify(b.peer(), &[]).wait().unwrap();
}
