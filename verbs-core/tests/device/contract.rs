//! Rules of verbs that the layers above rely on.

use std::time::{Duration, Instant};

use verbs_core::*;

use crate::support::*;

on_both_devices!(
    remote_memory_is_reached_only_within_its_range_and_domain,
    remote_access_must_be_allowed_on_the_queue_pair_too,
    a_message_longer_than_its_receive_fails_both_ends,
    unequal_mtus_show_only_in_a_message_of_several_packets,
    a_send_that_may_retry_for_ever_waits_for_a_late_receive,
    a_read_at_depth_zero_waits_until_it_is_flushed,
    closing_one_end_tells_the_other_nothing,
    a_state_change_needs_exactly_its_attributes,
);

/// Ample for what would otherwise happen in a few milliseconds.
fn stays_pending(queue_pair: &mut BufferedQueuePair) -> bool {
    let soon = Instant::now() + Duration::from_millis(100);
    queue_pair.wait(soon).unwrap().is_none()
}

fn remote_memory_is_reached_only_within_its_range_and_domain() {
    let nic = Nic::open();
    let other_domain = nic.context.create_protection_domain().unwrap();
    for (domain, offset) in [(&nic.domain, 1), (&nic.domain, -1), (&other_domain, 0)] {
        let (mut left, right) = nic.buffered_pair();
        let source = domain
            .expose(pattern(64), AccessFlags::REMOTE_READ)
            .unwrap();
        let mut remote = source.remote_address();
        remote.address = remote.address.wrapping_add_signed(offset);
        left.read(nic.zeros(64), 0..64, remote).unwrap();
        let read = finish(&mut left);
        let status = read.result.unwrap_err().status();
        assert_eq!(status, CompletionStatus::RemoteAccess);
        assert_eq!(*read.buffer, [0; 64]);
        // The end that refused fails too.
        let deadline = deadline();
        while right.queue_pair().state().unwrap() != QueuePairState::Error {
            assert!(Instant::now() < deadline);
        }
    }
}

fn remote_access_must_be_allowed_on_the_queue_pair_too() {
    let nic = Nic::open();
    let (mut left, _right) = nic.buffered_pair_with(AccessFlags::REMOTE_READ, |_| {});
    let target = nic
        .domain
        .expose(vec![0; 8], AccessFlags::REMOTE_WRITE)
        .unwrap();
    (left.write(nic.patterned(8), 0..8, target.remote_address(), None)).unwrap();
    assert!(matches!(
        failure(&mut left),
        CompletionStatus::RemoteInvalidRequest | CompletionStatus::RemoteAccess
    ));
    assert_eq!(target.revoke().unwrap(), [0; 8]);
}

fn a_message_longer_than_its_receive_fails_both_ends() {
    let nic = Nic::open();
    let (mut left, mut right) = nic.buffered_pair();
    right.receive(nic.zeros(9), 0..8).unwrap();
    left.send(nic.patterned(9), 0..9, None).unwrap();
    let received = finish(&mut right);
    assert_eq!(received.buffer[8], 0);
    use CompletionStatus::*;
    let statuses = (failure(&mut left), received.result.unwrap_err().status());
    // The second is Soft-RoCE's way to say it.
    assert!(
        matches!(
            statuses,
            (RemoteInvalidRequest, LocalLength) | (RemoteOperation, Other)
        ),
        "{statuses:?}"
    );
}

fn unequal_mtus_show_only_in_a_message_of_several_packets() {
    let nic = Nic::open();
    let (mut left, _right) = nic.buffered_pair_with(AccessFlags::REMOTE_WRITE, |[left, right]| {
        left.local.mtu = Mtu::from_bytes(256).unwrap();
        right.local.mtu = Mtu::from_bytes(512).unwrap();
    });
    let target = nic.domain.expose(vec![0; 2000], AccessFlags::REMOTE_WRITE);
    let target = target.unwrap();
    let mut write = |len| {
        (left.write(nic.patterned(len), 0..len, target.remote_address(), None)).unwrap();
        finish(&mut left).result.err().map(|error| error.status())
    };
    assert_eq!(write(256), None);
    assert_eq!(write(2000), Some(CompletionStatus::RemoteInvalidRequest));
}

fn a_send_that_may_retry_for_ever_waits_for_a_late_receive() {
    let nic = Nic::open();
    let (mut left, mut right) =
        nic.buffered_pair_with(AccessFlags::empty(), |[left, _]| left.rnr_retry_count = 7);
    left.send(nic.patterned(8), 0..8, None).unwrap();
    assert!(stays_pending(&mut left));
    right.receive(nic.zeros(8), 0..8).unwrap();
    finish(&mut left).result.unwrap();
    assert_eq!(*finish(&mut right).buffer, pattern(8));
}

fn a_read_at_depth_zero_waits_until_it_is_flushed() {
    let nic = Nic::open();
    let (mut left, _right) = nic.buffered_pair_with(AccessFlags::REMOTE_READ, |[left, _]| {
        left.outgoing_reads = 0
    });
    let source = nic
        .domain
        .expose(pattern(8), AccessFlags::REMOTE_READ)
        .unwrap();
    (left.read(nic.zeros(8), 0..8, source.remote_address())).unwrap();
    assert!(stays_pending(&mut left));
    left.queue_pair().move_to_error().unwrap();
    assert_eq!(failure(&mut left), CompletionStatus::Flushed);
}

fn closing_one_end_tells_the_other_nothing() {
    let nic = Nic::open();
    let (mut left, right) = nic.buffered_pair();
    left.receive(nic.zeros(8), 0..8).unwrap();
    right.queue_pair().move_to_error().unwrap();
    assert!(stays_pending(&mut left));
    let state = left.queue_pair().state().unwrap();
    assert_eq!(state, QueuePairState::ReadyToSend);
}

fn a_state_change_needs_exactly_its_attributes() {
    let nic = Nic::open();
    let mut queue = BufferedQueuePair::new(&nic.domain, Capacity::new(1, 1)).unwrap();
    assert!(queue.receive(nic.zeros(8), 0..8).is_err());

    let queue: BufferedQueuePair =
        BufferedQueuePair::new(&nic.domain, Capacity::new(1, 1)).unwrap();
    let attr = raw::ibv_qp_attr {
        qp_state: raw::IBV_QPS_INIT,
        port_num: nic.port,
        ..Default::default()
    };
    let most = raw::IBV_QP_STATE | raw::IBV_QP_PORT | raw::IBV_QP_PKEY_INDEX;
    let all = most | raw::IBV_QP_ACCESS_FLAGS;
    let works = |mask| queue.queue_pair().modify(attr, mask).is_ok();
    let masks = [most, all | raw::IBV_QP_TIMEOUT, all];
    assert_eq!(masks.map(works), [false, false, true]);
}
