//! Hard limits, and the record of misuse.

use std::ptr;

use verbs_core::CompletionStatus::{LocalLength, LocalProtection, RemoteInvalidRequest};
use verbs_core::simulated::*;
use verbs_core::*;

use crate::support::*;

#[test]
fn a_send_slot_is_freed_only_by_polling() {
    let rig = Rig::new(0);
    let write = SendRequest::write(0, Segment::EMPTY, rig.b.remote());
    let fill = || (0..).take_while(|_| rig.a.try_post(write).is_ok()).count();
    rig.a.try_post(write).unwrap();
    rig.write(1);
    rig.settle();
    assert_eq!(fill(), DEPTH as usize - 2);
    rig.settle();
    assert_eq!(rig.a.device.live().send_slots, DEPTH as usize);
    assert_eq!(rig.misuses(), [Misuse::QueueOverflow]);

    assert_eq!(rig.a.poll(), [(1, None)]);
    assert_eq!(fill(), 2);
    assert_eq!(rig.misuses()[1..], [Misuse::NothingSignalled]);
}

#[test]
fn a_receive_slot_is_freed_only_by_polling() {
    let rig = Rig::new(0);
    // SAFETY: the request has no memory.
    let post =
        || unsafe { (rig.b.pair).post_receive(&mut [ReceiveRequest::new(0, Segment::EMPTY)]) };
    let fill = || (0..).take_while(|_| post().is_ok()).count();
    assert_eq!(fill(), DEPTH as usize);
    rig.a.post(SendRequest::send(1, Segment::EMPTY));
    rig.settle();
    assert_eq!([fill(), rig.b.poll().len(), fill()], [0, 1, 1]);
    assert_eq!(rig.misuses(), [Misuse::QueueOverflow]);
}

#[test]
fn a_message_over_the_ports_limit_fails() {
    let options = DeviceOptions::default().max_message_size(LEN - 1);
    let rig = Rig::with(0, options, AccessFlags::empty());
    (rig.a).post(SendRequest::write(1, rig.a.segment(1..LEN), rig.b.remote()));
    rig.write(2);
    rig.settle();
    assert_eq!(rig.a.poll(), [(1, None), (2, Some(LocalLength))]);
    assert_eq!(rig.misuses(), [Misuse::MessageTooLong]);
}

#[test]
fn reads_wait_for_their_own_depth_and_fail_beyond_the_peers() {
    let failures = |seed, outgoing, incoming| {
        let rig = Rig::unconnected(seed, DeviceOptions::default(), AccessFlags::empty());
        connect([&rig.a, &rig.b], |_, params| {
            (params.outgoing_reads, params.incoming_reads) = (outgoing, incoming);
        });
        let read = SendRequest::read(0, rig.a.segment(0..LEN), rig.b.remote());
        (0..DEPTH).for_each(|_| rig.a.post(read));
        rig.exhaust();
        let ends = rig.a.poll();
        (ends.len(), ends.iter().find_map(|it| it.1), rig.misuses())
    };
    assert!((0..50).all(|seed| failures(seed, 2, 2) == (8, None, vec![])));
    assert!((0..50).any(|seed| failures(seed, 3, 2) == (8, Some(RemoteInvalidRequest), vec![])));
    assert_eq!(failures(0, 0, 2), (0, None, vec![Misuse::NoReadDepth]));
}

#[test]
fn what_is_made_stays_within_the_limits_and_is_counted_until_it_is_dropped() {
    let options = DeviceOptions::default()
        .max_queue_pairs(2)
        .max_inline_bytes(32)
        .max_registered_bytes(u64::from(LEN) + 10);
    let Rig { a, .. } = Rig::with(0, options, AccessFlags::empty());
    let create = |inline_bytes| {
        let capacity = Capacity::new(1, 1).with_inline_bytes(inline_bytes);
        (a.domain).create_queue_pair(&a.completions, &a.completions, capacity)
    };
    let pairs = [create(33), create(32), create(0)];
    assert!(matches!(pairs, [Err(_), Ok(_), Err(_)]));
    let buffers = [11, 10, 1].map(|len| a.domain.register(vec![0; len]));
    assert!(matches!(buffers, [Err(_), Ok(_), Err(_)]));

    let (device, live) = (a.device.clone(), a.device.live());
    assert_eq!((live.contexts, live.domains, live.channels), (1, 1, 1));
    assert_eq!((live.completion_queues, live.queue_pairs), (1, 2));
    assert_eq!((live.registrations, live.registered_bytes), (2, 4106));
    drop((pairs, buffers, a));
    assert_eq!(device.live(), Live::default());
}

#[test]
fn deregistering_what_posted_work_uses_is_recorded() {
    let mut rig = Rig::new(0);
    rig.b.receive(0, 0..1);
    rig.write(1);
    (rig.a.region, rig.b.region) = (None, None);
    rig.settle();
    assert_eq!(rig.a.poll(), [(1, Some(LocalProtection))]);
    let in_use = Misuse::DeregisteredInUse;
    assert_eq!(rig.misuses(), [in_use, in_use, Misuse::BadSegment]);
    assert_eq!(rig.fabric.violations()[1].device, rig.b.device.name());
}

#[test]
fn memory_that_went_away_while_registered_crashes_nothing() {
    let rig = Rig::new(0);
    let (len, access) = (
        LEN as usize,
        AccessFlags::REMOTE_READ | AccessFlags::REMOTE_WRITE,
    );
    let (rights, flags) = (libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
    // SAFETY: only the device uses the page. It is shut off but stays mapped, so that no other
    // test is given its address.
    let region = unsafe {
        let page = libc::mmap(ptr::null_mut(), len, rights, flags, -1, 0);
        let region = rig.b.domain.register_raw(page.cast(), len, access);
        assert_eq!(libc::mprotect(page, len, libc::PROT_NONE), 0);
        region.unwrap()
    };
    let (local, remote) = (rig.a.segment(0..LEN), region.remote_address());
    rig.a.post(SendRequest::read(1, local, remote));
    rig.settle();
    assert_eq!(rig.misuses(), []);
    rig.a.post(SendRequest::write(2, local, remote));
    rig.settle();
    assert_eq!(rig.misuses(), [Misuse::UnmappedInUse]);
}

#[test]
fn an_empty_segment_an_overrun_and_a_wrong_order_of_destruction_are_recorded() {
    let rig = Rig::new(0);
    let empty = [rig.a.segment(0..0)];
    (rig.a).post(SendRequest::write(0, Segment::EMPTY, rig.b.remote()).with_segments(&empty));

    let (context, capacity) = (rig.a.domain.context(), Capacity::new(1, 2));
    let small = context.create_completion_queue(1, None).unwrap();
    let pair = rig.a.domain.create_queue_pair(&small, &small, capacity);
    let pair = pair.unwrap();
    pair.move_to_error().unwrap();
    // SAFETY: the requests have no memory.
    unsafe { pair.post_receive(&mut [ReceiveRequest::new(0, Segment::EMPTY); 2]) }.unwrap();
    rig.settle();

    // SAFETY: the call is refused, as the context has children.
    let code = unsafe { (raw::verbs().unwrap().ibv_close_device)(context.as_raw()) };
    assert_eq!(code, -1);
    let all = [
        Misuse::EmptySegment,
        Misuse::Overrun,
        Misuse::DestroyedInUse,
    ];
    assert_eq!(rig.misuses(), all);
}
