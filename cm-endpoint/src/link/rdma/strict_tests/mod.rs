//! The link on a device with tight limits, which Soft-RoCE does not enforce by itself.

mod device;

use mr_registry::Pool;

use self::device::Strict;
use crate::support::{End, connect, until};
use crate::{Error, Piece, Rights};

#[test]
#[ignore = "needs an RDMA device"]
fn eight_send_slots_carry_100_000_messages_each_way() {
    let devices = [(); 2].map(|()| Strict::new(8, 1024));
    let [mut a, mut b] = connect(&devices[0].endpoint, &devices[1].endpoint);
    let sent = Vec::from_iter((0..100_000_u32).map(u32::to_le_bytes));
    for message in &sent {
        a.send(message, &[]).unwrap();
        b.send(message, &[]).unwrap();
    }
    // Arming costs system calls, which an emulated host would feel here.
    let spin =
        |End {
             connection, seen, ..
         }: &mut End| { connection.progress(|event| seen.record(event)).unwrap() };
    while spin(&mut a) | spin(&mut b) {}
    until([&mut a, &mut b], |ends| {
        ends.iter().all(|end| end.seen.messages.len() >= sent.len())
    });
    assert!(a.seen.messages == sent && b.seen.messages == sent);
    for device in devices {
        assert!(matches!(device.most_sends()[..], [4..=8]));
    }
}

#[test]
#[ignore = "needs an RDMA device"]
fn sixteen_full_queues_in_error_end_each_operation_once() {
    const READS: u64 = 40;
    let (hub, others) = (Strict::new(1024, 64), Strict::new(1024, 64));
    let pool = Pool::new();
    let buffer = || pool.alloc(4096).unwrap();
    let mut pairs = [(); 16].map(|()| connect(&hub.endpoint, &others.endpoint));
    for [end, peer] in &mut pairs {
        peer.lend_buffer(0, buffer(), Rights::Read, b"").unwrap();
        until([end, peer], |[it, _]| !it.seen.lent.is_empty());
        let (lease, all) = (end.seen.lent[0].0, [Piece::new(0, 0, 4096)]);
        for token in 0..READS {
            end.read_into(token, &lease, buffer(), &all).unwrap();
        }
        (0..100).for_each(|_| end.send(b"filler", &[]).unwrap());
    }
    assert_eq!(hub.most_sends(), [32; 16]);

    // SAFETY: every connection is open, and has made one queue pair.
    unsafe { hub.break_every_queue_pair() };
    for [end, _] in &mut pairs {
        until([end], |[it]| it.error.is_some());
        assert!(matches!(end.error, Some(Error::Lost(_))), "{:?}", end.error);
        let mut tokens = Vec::from_iter(end.reclaim().iter().map(|it| it.0));
        tokens.extend(end.seen.transferred.iter().map(|it| it.0));
        tokens.sort_unstable();
        assert_eq!(tokens, Vec::from_iter(0..READS));
    }
}
