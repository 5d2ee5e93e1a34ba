use std::time::{Duration, Instant};

use verbs_core::*;

use crate::support::*;

on_both_devices!(
    a_send_arrives_with_its_length_and_immediate,
    a_read_pulls_exposed_memory,
    only_a_write_with_immediate_uses_a_receive,
    a_write_to_read_only_memory_fails_and_changes_nothing,
    revoked_memory_cannot_be_read,
    a_send_ends_when_the_peer_is_gone_or_not_receiving,
    a_timeout_keeps_buffers_and_closing_returns_them,
    a_bad_request_gives_its_buffer_back,
);

/// Several packets at any MTU.
const LEN: usize = 50_000;

fn a_send_arrives_with_its_length_and_immediate() {
    let nic = Nic::open();
    let (mut left, mut right) = nic.buffered_pair();
    for (range, immediate) in [(7..LEN, None), (0..3, Some(0x0102_0304)), (0..0, Some(9))] {
        let receive = right.receive(nic.zeros(LEN + 1), 1..LEN + 1).unwrap();
        let send = left
            .send(nic.patterned(LEN), range.clone(), immediate)
            .unwrap();
        let (sent, received) = (finish(&mut left), finish(&mut right));
        assert_eq!((sent.id, received.id), (send, receive));
        assert_eq!(sent.result.unwrap().opcode, Opcode::Send);
        let arrival = received.result.unwrap();
        assert_eq!(
            (arrival.opcode, arrival.immediate),
            (Opcode::Receive, immediate)
        );
        assert_eq!(
            received.buffer[1..][..arrival.byte_len as usize],
            pattern(LEN)[range]
        );
    }
}

fn a_read_pulls_exposed_memory() {
    let nic = Nic::open();
    let (mut left, _right) = nic.buffered_pair();
    let access = AccessFlags::REMOTE_READ | AccessFlags::RELAXED_ORDERING;
    let source = nic.domain.expose(pattern(LEN), access).unwrap();
    left.read(nic.zeros(LEN), 0..LEN, source.remote_address())
        .unwrap();
    let read = finish(&mut left);
    assert_eq!(read.result.unwrap().opcode, Opcode::Read);
    assert_eq!(read.buffer.into_inner().unwrap(), pattern(LEN));
}

fn only_a_write_with_immediate_uses_a_receive() {
    let nic = Nic::open();
    let (mut left, mut right) = nic.buffered_pair();
    right.receive(nic.zeros(1), 0..0).unwrap();
    for immediate in [None, Some(0xa1b2_c3d4)] {
        let target = nic
            .domain
            .expose(vec![0; LEN], AccessFlags::REMOTE_WRITE)
            .unwrap();
        left.write(
            nic.patterned(LEN),
            0..LEN,
            target.remote_address(),
            immediate,
        )
        .unwrap();
        assert_eq!(finish(&mut left).result.unwrap().opcode, Opcode::Write);
        assert_eq!(target.revoke().unwrap(), pattern(LEN));
    }
    let arrival = finish(&mut right).result.unwrap();
    assert_eq!(arrival.opcode, Opcode::WriteArrived);
    assert_eq!(
        (arrival.immediate, arrival.byte_len),
        (Some(0xa1b2_c3d4), LEN as u32)
    );
}

fn a_write_to_read_only_memory_fails_and_changes_nothing() {
    let nic = Nic::open();
    let (mut left, _right) = nic.buffered_pair();
    let target = nic
        .domain
        .expose(vec![0; 64], AccessFlags::REMOTE_READ)
        .unwrap();
    left.write(nic.patterned(64), 0..64, target.remote_address(), None)
        .unwrap();
    assert_eq!(failure(&mut left), CompletionStatus::RemoteAccess);
    assert_eq!(target.revoke().unwrap(), [0; 64]);
}

fn revoked_memory_cannot_be_read() {
    let nic = Nic::open();
    let (mut left, _right) = nic.buffered_pair();
    let (buffer, source) = (
        nic.zeros(64),
        nic.domain
            .expose(pattern(64), AccessFlags::REMOTE_READ)
            .unwrap(),
    );
    let stale = source.remote_address();
    let _kept = source.revoke().unwrap();
    left.read(buffer, 0..64, stale).unwrap();
    assert_eq!(failure(&mut left), CompletionStatus::RemoteAccess);
}

fn a_send_ends_when_the_peer_is_gone_or_not_receiving() {
    let nic = Nic::open();
    let (mut left, _right) = nic.buffered_pair();
    left.send(nic.zeros(8), 0..8, None).unwrap();
    assert_eq!(failure(&mut left), CompletionStatus::ReceiverNotReady);

    let (mut left, right) = nic.buffered_pair();
    drop(right);
    left.send(nic.zeros(8), 0..8, None).unwrap();
    assert_eq!(failure(&mut left), CompletionStatus::RetriesExceeded);
}

fn a_timeout_keeps_buffers_and_closing_returns_them() {
    let nic = Nic::open();
    let (mut left, _right) = nic.buffered_pair();
    let ids = [1, 2, 3, 4].map(|len| left.receive(nic.zeros(len), 0..len).unwrap());
    let refused = left.receive(nic.zeros(5), 0..5).unwrap_err();
    assert!(matches!(refused.error, Error::QueueFull));
    assert!(
        left.wait(Instant::now() + Duration::from_millis(50))
            .unwrap()
            .is_none()
    );
    assert_eq!(left.in_flight(), 4);

    left.queue_pair().move_to_error().unwrap();
    for (id, len) in ids.into_iter().zip(1..) {
        let flushed = finish(&mut left);
        assert!(flushed.result.unwrap_err().is_flush());
        assert_eq!((flushed.id, flushed.buffer.len()), (id, len));
    }
}

fn a_bad_request_gives_its_buffer_back() {
    let (nic, other) = (Nic::open(), Nic::open());
    let (mut left, _right) = nic.buffered_pair();
    for (buffer, range) in [(nic.patterned(8), 4..9), (other.patterned(8), 0..8)] {
        let refused = left.send(buffer, range, None).unwrap_err();
        assert!(matches!(refused.error, Error::InvalidArgument(_)));
        assert_eq!(**refused.buffer.unwrap(), pattern(8));
    }
    assert_eq!(left.in_flight(), 0);
    assert!(matches!(
        nic.domain.register(Vec::new()),
        Err(Error::InvalidArgument(_))
    ));
}
