//! Cut paths, flapping ports, dead devices and failing calls.

use std::os::fd::AsFd;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec};
use verbs_core::CompletionStatus::{Flushed, ReceiverNotReady, RetriesExceeded};
use verbs_core::simulated::*;
use verbs_core::*;

use crate::support::*;

/// The first try and six more, with the default parameters.
const ALL_TRIES: Duration = Duration::from_nanos(7 * (4096 << 14));
const TICK: Duration = Duration::from_nanos(1);

fn is_readable(fd: impl AsFd) -> bool {
    let mut fds = [PollFd::new(&fd, PollFlags::IN)];
    rustix::event::poll(&mut fds, Some(&Timespec::default())) == Ok(1)
}

#[test]
fn work_survives_a_cut_that_is_shorter_than_its_retries() {
    let rig = Rig::new(0);
    let set_reachable = |is| (rig.fabric).set_reachable(&rig.b.device, &rig.a.device, is);
    for _ in 0..2 {
        set_reachable(false);
        rig.write(1);
        rig.settle();
        assert_eq!(rig.fabric.next_timer(), Some(ALL_TRIES / 7));
        rig.fabric.advance(ALL_TRIES / 7 * 6 - TICK);
        set_reachable(true);
        rig.exhaust();
        assert_eq!(rig.a.poll(), [(1, None)]);
    }

    set_reachable(false);
    rig.write(2);
    rig.write(3);
    rig.settle();
    rig.fabric.advance(ALL_TRIES - TICK);
    rig.settle();
    assert_eq!(rig.a.poll(), []);
    rig.fabric.advance(TICK);
    rig.settle();
    let ends = [(2, Some(RetriesExceeded)), (3, Some(Flushed))];
    assert_eq!(rig.a.poll(), ends);
    assert_eq!(rig.b.pair.state().unwrap(), QueuePairState::ReadyToSend);
}

#[test]
fn with_no_timeout_a_lost_request_waits_for_ever() {
    let rig = Rig::unconnected(0, DeviceOptions::default(), AccessFlags::empty());
    connect([&rig.a, &rig.b], |_, params| params.ack_timeout = 0);
    rig.b.device.set_port_up(false);
    rig.write(1);
    rig.exhaust();
    assert_eq!(rig.a.poll(), []);
}

#[test]
fn a_send_waits_for_a_receive_as_often_as_it_was_told() {
    for (retries, outcome) in [(6, Some(ReceiverNotReady)), (7, None)] {
        let rig = Rig::unconnected(0, DeviceOptions::default(), AccessFlags::empty());
        connect([&rig.a, &rig.b], |_, it| it.rnr_retry_count = retries);
        rig.a.post(SendRequest::send(1, Segment::EMPTY));
        for _ in 0..20 {
            rig.settle();
            rig.fabric.advance(Duration::from_micros(640));
        }
        rig.b.receive(0, 0..1);
        rig.settle();
        assert_eq!(rig.a.poll(), [(1, outcome)]);
        let tries = if outcome.is_some() { 7 } else { 20 };
        assert_eq!(rig.a.device.counts().not_ready, tries);
    }
}

#[test]
fn a_port_that_comes_back_with_its_gid_moved_carries_only_new_connections() {
    let rig = Rig::new(0);
    let (context, old_slot) = (rig.a.domain.context(), rig.a.gid_index());
    assert!(!is_readable(context.async_events()));
    rig.a.device.set_port_up(false);
    assert_eq!(context.port(1).unwrap().state, PortState::Down);
    rig.a.device.move_gids();
    rig.a.device.set_port_up(true);
    assert!(is_readable(context.async_events()));
    let events = [
        AsyncEvent::PortDown(1),
        AsyncEvent::GidTableChanged(1),
        AsyncEvent::PortActive(1),
    ];
    assert_eq!((rig.a.events(), rig.b.events()), (events.into(), vec![]));
    assert!(!is_readable(context.async_events()));
    assert_eq!(context.gid(1, old_slot.into()).unwrap(), None);
    rig.write(1);
    rig.exhaust();
    assert_eq!(rig.a.poll(), [(1, Some(RetriesExceeded))]);

    let [a, b] = [&rig.a, &rig.b].map(|it| End::new(it.device.clone(), 0, AccessFlags::empty()));
    connect([&a, &b], |_, _| {});
    a.post(SendRequest::read(2, a.segment(0..LEN), b.remote()));
    rig.settle();
    assert_eq!(a.poll(), [(2, None)]);
}

#[test]
fn only_the_right_address_on_the_same_network_answers() {
    type Mistake = fn(&mut ConnectParams);
    let roce = DeviceOptions::default();
    let infiniband = roce.clone().link_layer(LinkLayer::InfiniBand);
    let cases: [(_, _, Mistake, _); 8] = [
        (&roce, 0, |_| {}, true),
        (&roce, 1, |_| {}, false),
        (&roce, 0, |it| it.remote.psn ^= 1, false),
        (&roce, 0, |it| it.remote.qp_number += 9, false),
        (&roce, 0, |it| it.remote.gid = it.local.gid, false),
        // The same address, but RoCE v1.
        (&roce, 0, |it| it.gid_index = Some(2), false),
        (&infiniband, 0, |it| it.gid_index = None, true),
        (&infiniband, 0, |it| it.remote.lid += 9, false),
    ];
    for (case, (options, network, mistake, answers)) in cases.into_iter().enumerate() {
        let mut rig = Rig::unconnected(0, options.clone(), AccessFlags::empty());
        let far = add_device(&rig.fabric, options.clone().network(network));
        rig.b = End::new(far, 2, AccessFlags::empty());
        connect([&rig.a, &rig.b], |side, params| {
            if side == 1 {
                mistake(params);
            }
        });
        rig.write(1);
        rig.exhaust();
        let failure = (!answers).then_some(RetriesExceeded);
        assert_eq!(rig.a.poll(), [(1, failure)], "case {case}");
    }
}

#[test]
fn a_device_that_is_powered_off_goes_silently_and_frees_its_name() {
    let rig = Rig::new(0);
    (rig.b).post(SendRequest::read(1, rig.b.segment(0..LEN), rig.a.remote()));
    rig.write(2);
    rig.b.device.power_off();
    rig.b.post(SendRequest::send(3, Segment::EMPTY));
    rig.exhaust();
    assert_eq!((rig.b.bytes(), rig.b.poll()), (vec![2; 4096], vec![]));
    assert_eq!(rig.a.poll(), [(2, Some(RetriesExceeded))]);
    assert_eq!(rig.b.device.live(), Live::default());
    assert!(Context::open(rig.b.device.name()).is_err());

    let add = |name| rig.fabric.add_device(name, DeviceOptions::default());
    add(rig.b.device.name()).unwrap();
    for name in [rig.a.device.name(), "", "a:1", &"x".repeat(64)] {
        assert!(matches!(add(name), Err(Error::InvalidArgument(_))));
    }
}

#[test]
fn failed_queue_pairs_flush_their_work_and_wake_a_sleeper() {
    let rig = Rig::new(0);
    let channel = rig.a.completions.channel().unwrap();
    rig.a.receive(1, 0..1);
    rig.a.completions.arm().unwrap();
    rig.a.device.fail_queue_pairs();
    assert!(!is_readable(channel));
    rig.settle();
    assert!(is_readable(channel));
    assert!(channel.try_next_event().unwrap().is_some());
    assert!(!is_readable(channel));
    assert_eq!(rig.a.poll(), [(1, Some(Flushed))]);
    let failed = AsyncEvent::QueuePairFailed(rig.a.pair.number());
    assert_eq!(rig.a.events(), [failed]);
}

#[test]
fn an_instant_fabric_heeds_each_fault_after_requests_that_worked() {
    let faults: [fn(End) -> Option<End>; 5] = [
        |_| None,
        |peer| peer.pair.move_to_error().ok().map(|()| peer),
        |peer| Some(peer).inspect(|it| it.device.fail_queue_pairs()),
        |peer| Some(peer).inspect(|it| it.device.set_port_up(false)),
        |peer| Some(peer).inspect(|it| it.device.power_off()),
    ];
    for fault in faults {
        let fabric = Fabric::install(Pace::Instant, 0).unwrap();
        let end = |fill| {
            End::new(
                add_device(&fabric, Default::default()),
                fill,
                AccessFlags::empty(),
            )
        };
        let (a, b) = (end(1), end(2));
        connect([&a, &b], |_, _| {});
        let write = SendRequest::write(1, Segment::EMPTY, b.remote());
        a.post(write);
        assert_eq!(a.poll(), [(1, None)]);
        let _b = fault(b);
        a.post(write);
        fabric.advance(ALL_TRIES);
        assert_eq!(a.poll(), [(1, Some(RetriesExceeded))]);
    }
}

#[test]
fn a_doomed_call_fails_once() {
    let rig = Rig::unconnected(0, DeviceOptions::default(), AccessFlags::empty());
    let (End { domain, pair, .. }, queue) = (&rig.a, &rig.a.completions);
    let address = pair.new_address(1, 0).unwrap();
    let params = ConnectParams::new(1, Some(0), address, address);
    let works = |call| match call {
        Call::Register => domain.register(vec![0]).is_ok(),
        Call::CreateChannel => domain.context().create_completion_channel().is_ok(),
        Call::CreateCompletionQueue => domain.context().create_completion_queue(1, None).is_ok(),
        Call::CreateQueuePair => (domain.create_queue_pair(queue, queue, pair.capacity())).is_ok(),
        _ => pair.connect(&params).is_ok(),
    };
    let calls = [
        Call::Register,
        Call::CreateChannel,
        Call::CreateCompletionQueue,
        Call::CreateQueuePair,
        Call::Connect,
    ];
    calls.iter().for_each(|&it| rig.a.device.fail_next(it));
    for call in calls {
        assert_eq!([works(call), works(call)], [false, true], "{call:?}");
    }
}

#[test]
fn a_queue_pair_that_cannot_be_destroyed_touches_no_memory_after_its_drop() {
    let Rig { fabric, mut a, b } = Rig::new(0);
    a.post(SendRequest::read(1, a.segment(0..LEN / 2), b.remote()));
    let mut upper_half = a.remote();
    upper_half.address += u64::from(LEN / 2);
    b.post(SendRequest::write(2, b.segment(0..LEN / 2), upper_half));
    a.device.fail_next(Call::DestroyQueuePair);
    let (queue, capacity) = (&a.completions, a.pair.capacity());
    a.pair = a.domain.create_queue_pair(queue, queue, capacity).unwrap();
    while fabric.step() {}
    assert_eq!(a.device.live().queue_pairs, 2);
    assert_eq!(a.bytes(), [1; LEN as usize]);
    drop((a, b));
    assert_eq!(fabric.violations(), []);
}

#[test]
fn an_instant_read_survives_memory_that_its_owner_has_unmapped() {
    let fabric = Fabric::install(Pace::Instant, 0).unwrap();
    let device = || add_device(&fabric, Default::default());
    let [a, b] = [1, 2].map(|fill| End::new(device(), fill, AccessFlags::empty()));
    connect([&a, &b], |_, _| {});
    let (len, flags) = (LEN as usize, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
    // SAFETY: the page is new, and only the device reads it. Unlike unmapping, taking its rights
    // away cannot let another test have the address.
    let gone = unsafe {
        let page = libc::mmap(std::ptr::null_mut(), len, libc::PROT_READ, flags, -1, 0);
        let region = b
            .domain
            .register_raw(page.cast(), len, AccessFlags::REMOTE_READ);
        assert_eq!(libc::mprotect(page, len, libc::PROT_NONE), 0);
        region.unwrap()
    };
    a.post(SendRequest::read(
        1,
        a.segment(0..LEN),
        gone.remote_address(),
    ));
    assert_eq!(a.poll(), [(1, None)]);
    assert_eq!(a.bytes(), [1; LEN as usize]);
}

#[test]
fn rdma_cm_is_unavailable_and_a_dropped_fabric_is_not_listed() {
    let name = Rig::new(0).a.device.name().to_owned();
    assert!(Context::open(&name).is_err());
    assert_eq!(raw::cm().err(), Some(Unavailable::NoConnectionManager));
}
