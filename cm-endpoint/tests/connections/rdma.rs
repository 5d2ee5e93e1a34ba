//! What only the RDMA link has: ways to connect, rails, and the limits of a device.

use std::path::PathBuf;
use std::time::Duration;

use cm_endpoint::{Outcome, Piece, Rights, Transfer};

use crate::support::{End, Kind, Memory, Way, connect, endpoint, pair, pattern, until};
use crate::{messages, transfers};

#[test]
#[ignore = "needs an RDMA device"]
fn a_link_connected_by_hand_carries_messages_and_transfers() {
    messages::every_size_arrives_whole(Way::ByHand);
    transfers::every_kind_of_memory_is_read_and_written(Way::ByHand);
}

/// Receiver-not-ready events on every port, by the counters of Soft-RoCE and of mlx5.
fn not_ready_events() -> u64 {
    // The kernel serves the counters from a cache.
    std::thread::sleep(Duration::from_millis(30));
    let entries = |folder: PathBuf| folder.read_dir().unwrap().map(|it| it.unwrap().path());
    let ports = entries("/sys/class/infiniband".into()).flat_map(|it| entries(it.join("ports")));
    let names = ["rcvd_rnr_err", "send_rnr_err", "out_of_buffer"];
    let files = ports.flat_map(|port| names.map(|name| port.join("hw_counters").join(name)));
    let counts = files.filter_map(|file| std::fs::read_to_string(file).ok()?.trim().parse().ok());
    counts.reduce(|a: u64, b| a + b).expect("no such counter")
}

#[test]
#[ignore = "needs an RDMA device"]
fn a_sleeping_receiver_is_never_sent_more_than_it_has_room_for() {
    let before = not_ready_events();
    messages::ten_windows_wait_for_a_sleeping_receiver(Way::ByHand);
    assert_eq!(not_ready_events(), before);
}

/// Soft-RoCE on Linux 6.1 has a `max_msg_sz` of 8 MiB.
#[test]
#[ignore = "needs an RDMA device"]
fn thirty_mebibytes_are_split_to_fit_the_port() {
    const LEN: usize = 30 << 20;
    let [mut owner, mut holder] = pair(Way::RdmaCm);
    let lent = Memory::blank(Kind::Pool, LEN);
    let local = Memory::holding(Kind::Pool, &pattern(1, LEN));
    let lease = owner.lend(0, &lent, Rights::ReadWrite);
    // One piece with a notice would be one request, if it fitted.
    let write = Transfer::write(0, &lease, local.span(), &[Piece::new(0, 0, LEN)]);
    holder.start(write.notice(5)).unwrap();
    until([&mut owner, &mut holder], |[owner, holder]| {
        !owner.seen.notices.is_empty() && !holder.seen.finished.is_empty()
    });
    assert!(lent.bytes() == local.bytes());
    assert_eq!(holder.seen.finished, [(0, Outcome::Done)]);
    assert_eq!(owner.seen.notices, [5]);
    let counters = holder.stats();
    assert_eq!((counters.direct_bytes, counters.retries), (LEN as u64, 0));
}

#[test]
#[ignore = "needs an RDMA device"]
fn connections_between_the_same_endpoints_keep_apart() {
    let [a, b] = [(); 2].map(|()| endpoint(Way::RdmaCm.config()));
    let mut pairs = [connect(&a, &b), connect(&b, &a), connect(&a, &a)];
    let memory = [0, 1, 2].map(|seed| {
        let lent = Memory::holding(Kind::Pool, &pattern(seed, 50_000));
        (lent, Memory::blank(Kind::Pool, 50_000))
    });
    for (number, ([owner, holder], (lent, local))) in pairs.iter_mut().zip(&memory).enumerate() {
        holder.read_all(0, &owner.lend(0, lent, Rights::Read), local);
        owner.send(&[number as u8], &[]).unwrap();
    }
    for (number, ([mut owner, mut holder], (lent, local))) in
        (0..).zip(pairs.into_iter().zip(&memory))
    {
        until([&mut owner, &mut holder], |[_, it]: [&End; 2]| {
            !it.seen.finished.is_empty() && !it.seen.messages.is_empty()
        });
        assert_eq!(holder.seen.messages, [[number]]);
        assert!(local.bytes() == lent.bytes());
    }
}
