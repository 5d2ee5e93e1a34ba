use std::ops::Range;
use std::time::Instant;

use verbs_core::*;

use crate::support::*;

on_both_devices!(
    a_chain_runs_in_order_and_only_signalled_requests_complete,
    inline_bytes_need_no_registration_and_are_free_at_once,
    a_fenced_send_carries_what_the_read_before_it_fetched,
    a_receive_scatters_and_an_armed_queue_wakes_its_channel_once,
    a_chain_that_fails_midway_says_how_much_is_live,
    an_overrun_is_an_async_event,
    arming_ignores_entries_that_are_already_there,
    a_bad_segment_fails_and_flushes_even_unsignalled_requests,
    an_empty_write_does_not_check_its_key,
    too_many_inline_bytes_are_refused,
);

/// A raw queue pair, connected to a buffered one.
struct Rig {
    queue_pair: QueuePair,
    completions: CompletionQueue,
    peer: BufferedQueuePair,
    nic: Nic,
}

impl Rig {
    fn new(completion_capacity: u32) -> Self {
        let nic = Nic::open();
        let channel = nic.context.create_completion_channel().unwrap();
        let completions = nic
            .context
            .create_completion_queue(completion_capacity, Some(&channel))
            .unwrap();
        let capacity = Capacity::new(32, 32)
            .with_segments(2, 2)
            .with_inline_bytes(64);
        let queue_pair = nic
            .domain
            .create_queue_pair(&completions, &completions, capacity)
            .unwrap();
        let peer = BufferedQueuePair::new(&nic.domain, Capacity::new(4, 4)).unwrap();
        nic.connect(&queue_pair, peer.queue_pair());
        Self {
            queue_pair,
            completions,
            peer,
            nic,
        }
    }

    fn next_completion(&self) -> WorkCompletion {
        let (deadline, mut entries) = (deadline(), [WorkCompletion::default()]);
        while self.completions.poll(&mut entries).unwrap().is_empty() {
            assert!(Instant::now() < deadline, "no completion in time");
            std::thread::yield_now();
        }
        entries[0]
    }

    fn expect_messages(&mut self, count: usize) {
        for _ in 0..count {
            self.peer.receive(self.nic.zeros(64), 0..64).unwrap();
        }
    }

    fn message(&mut self) -> Vec<u8> {
        let received = finish(&mut self.peer);
        received.buffer[..received.result.unwrap().byte_len as usize].to_vec()
    }
}

fn segment(buffer: &RegisteredBuffer, range: Range<u32>) -> Segment {
    let region = buffer.region();
    Segment::new(
        region.address() + u64::from(range.start),
        range.end - range.start,
        region.lkey(),
    )
}

fn a_chain_runs_in_order_and_only_signalled_requests_complete() {
    let mut rig = Rig::new(64);
    rig.expect_messages(3);
    let source = rig.nic.patterned(64);
    let halves = [segment(&source, 10..12), segment(&source, 0..2)];
    let mut chain = [
        SendRequest::send(1, segment(&source, 0..4)),
        SendRequest::send(2, Segment::EMPTY).with_segments(&halves),
        SendRequest::send(3, Segment::EMPTY).signalled(true),
    ];
    // SAFETY: `source` is untouched until the last request completes.
    unsafe { rig.queue_pair.post_send(&mut chain) }.unwrap();
    let completion = rig.next_completion();
    assert_eq!(
        (completion.id(), completion.qp_number()),
        (3, rig.queue_pair.number())
    );
    assert_eq!(rig.message(), [0, 1, 2, 3]);
    assert_eq!(rig.message(), [10, 11, 0, 1]);
    assert_eq!(rig.message(), []);
}

fn inline_bytes_need_no_registration_and_are_free_at_once() {
    let mut rig = Rig::new(64);
    assert!(rig.queue_pair.capacity().inline_bytes >= 64);
    rig.expect_messages(1);
    let mut bytes = pattern(64);
    let source = Segment::new(bytes.as_ptr() as u64, 64, 0);
    // SAFETY: the bytes are readable during the call.
    unsafe {
        rig.queue_pair
            .post_send(&mut [SendRequest::send(1, source).inline(true)])
    }
    .unwrap();
    bytes.fill(0);
    assert_eq!(rig.message(), pattern(64));
}

fn a_fenced_send_carries_what_the_read_before_it_fetched() {
    let mut rig = Rig::new(64);
    rig.expect_messages(1);
    let source = rig
        .nic
        .domain
        .expose(pattern(64), AccessFlags::REMOTE_READ)
        .unwrap();
    let relay = rig.nic.zeros(64);
    let mut chain = [
        SendRequest::read(1, segment(&relay, 0..64), source.remote_address()),
        SendRequest::send(2, segment(&relay, 0..64))
            .fenced(true)
            .signalled(true),
    ];
    // SAFETY: only the device touches `relay` until the last request completes.
    unsafe { rig.queue_pair.post_send(&mut chain) }.unwrap();
    rig.next_completion().result().unwrap();
    assert_eq!(rig.message(), pattern(64));
}

fn a_receive_scatters_and_an_armed_queue_wakes_its_channel_once() {
    let mut rig = Rig::new(64);
    let channel = rig.completions.channel().unwrap().clone();
    let target = rig.nic.zeros(8);
    let halves = [segment(&target, 6..8), segment(&target, 0..2)];
    let mut chain = [
        ReceiveRequest::new(1, Segment::EMPTY).with_segments(&halves),
        ReceiveRequest::new(2, segment(&target, 2..6)),
    ];
    // SAFETY: `target` is untouched until both requests complete.
    unsafe { rig.queue_pair.post_receive(&mut chain) }.unwrap();
    rig.completions.arm().unwrap();
    assert_eq!(channel.try_next_event().unwrap(), None);
    rig.peer.send(rig.nic.patterned(9), 1..5, None).unwrap();
    rig.peer.send(rig.nic.patterned(9), 5..9, None).unwrap();
    assert_eq!(
        channel.next_event(deadline()).unwrap(),
        Some(rig.completions.id())
    );
    assert_eq!(
        [rig.next_completion().id(), rig.next_completion().id()],
        [1, 2]
    );
    assert_eq!(channel.try_next_event().unwrap(), None);
    assert_eq!(*target, [3, 4, 5, 6, 7, 8, 1, 2]);
}

fn a_chain_that_fails_midway_says_how_much_is_live() {
    let mut rig = Rig::new(64);
    rig.expect_messages(1);
    let source = rig.nic.patterned(8);
    let too_many =
        vec![segment(&source, 0..1); rig.queue_pair.capacity().send_segments as usize + 1];
    let mut chain = [
        SendRequest::send(1, segment(&source, 0..2)).signalled(true),
        SendRequest::send(2, Segment::EMPTY).with_segments(&too_many),
        SendRequest::send(3, Segment::EMPTY),
    ];
    // SAFETY: `source` is untouched until the one live request completes.
    let error = unsafe { rig.queue_pair.post_send(&mut chain) }.unwrap_err();
    assert_eq!(error.posted(), 1);
    assert_eq!(rig.next_completion().id(), 1);
    assert_eq!(rig.message(), [0, 1]);
}

fn an_overrun_is_an_async_event() {
    let rig = Rig::new(1);
    let events = rig.nic.context.async_events();
    assert_eq!(events.try_next_event().unwrap(), None);
    let target = rig
        .nic
        .domain
        .expose(vec![0], AccessFlags::REMOTE_WRITE)
        .unwrap();
    let write = SendRequest::write(0, Segment::EMPTY, target.remote_address()).signalled(true);
    let mut chain = vec![write; rig.completions.capacity() as usize + 2];
    // SAFETY: the requests have no local memory.
    unsafe { rig.queue_pair.post_send(&mut chain) }.unwrap();
    let (deadline, overrun) = (
        deadline(),
        AsyncEvent::CompletionQueueFailed(rig.completions.id()),
    );
    while events.try_next_event().unwrap() != Some(overrun) {
        assert!(Instant::now() < deadline, "no event in time");
        std::thread::yield_now();
    }
}

fn arming_ignores_entries_that_are_already_there() {
    let mut rig = Rig::new(64);
    let target = rig.nic.zeros(8);
    let receive = ReceiveRequest::new(1, segment(&target, 0..8));
    // SAFETY: `target` is untouched until the request completes.
    unsafe { rig.queue_pair.post_receive(&mut [receive]) }.unwrap();
    rig.peer.send(rig.nic.patterned(8), 0..8, None).unwrap();
    finish(&mut rig.peer).result.unwrap();
    rig.completions.arm().unwrap();
    assert_eq!(rig.next_completion().id(), 1);
    let channel = rig.completions.channel().unwrap();
    assert_eq!(channel.try_next_event().unwrap(), None);
}

fn a_bad_segment_fails_and_flushes_even_unsignalled_requests() {
    for case in ["key", "domain", "range"] {
        let mut rig = Rig::new(64);
        rig.expect_messages(1);
        let other_domain = rig.nic.context.create_protection_domain().unwrap();
        let (own, foreign) = (rig.nic.zeros(8), other_domain.register(vec![0; 8]).unwrap());
        let bad = match case {
            "key" => Segment::new(own.region().address(), 8, own.region().lkey() ^ 1),
            "domain" => segment(&foreign, 0..8),
            _ => segment(&own, 1..9),
        };
        let mut chain = [
            SendRequest::send(1, bad),
            SendRequest::send(2, Segment::EMPTY),
        ];
        // SAFETY: the buffers are untouched until both requests complete.
        unsafe { rig.queue_pair.post_send(&mut chain) }.unwrap();
        let ends = [(); 2].map(|()| rig.next_completion());
        let ends = ends.map(|it| (it.id(), it.result().unwrap_err().status()));
        use CompletionStatus::*;
        // Soft-RoCE has a status of its own for this.
        assert!(
            matches!(ends, [(1, LocalProtection | Other), (2, Flushed)]),
            "{case}: {ends:?}"
        );
        assert_eq!(rig.queue_pair.state().unwrap(), QueuePairState::Error);
    }
}

fn an_empty_write_does_not_check_its_key() {
    let rig = Rig::new(64);
    let nowhere = RemoteAddress {
        address: 8,
        rkey: 8,
    };
    let write = SendRequest::write(1, Segment::EMPTY, nowhere).signalled(true);
    // SAFETY: the request has no local memory.
    unsafe { rig.queue_pair.post_send(&mut [write]) }.unwrap();
    rig.next_completion().result().unwrap();
}

fn too_many_inline_bytes_are_refused() {
    let rig = Rig::new(64);
    let capacity = rig.queue_pair.capacity();
    let bytes = pattern(capacity.inline_bytes as usize + 1);
    let source = Segment::new(bytes.as_ptr() as u64, bytes.len() as u32, 0);
    let send = SendRequest::send(1, source).inline(true);
    // SAFETY: the bytes are readable during the call.
    let error = unsafe { rig.queue_pair.post_send(&mut [send]) }.unwrap_err();
    assert_eq!(error.posted(), 0);
}
