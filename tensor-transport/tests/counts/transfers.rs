//! The cost of READs and WRITEs of pool memory.

use crate::support::{Holder, connections, gathered, instant_nic, scattered};

/// What 400 Gb/s carries in 10 µs.
const BYTES_TO_FILL_THE_LINK: u64 = 500_000;
/// The word that shows, after a read, that the lease still stood.
const GENERATION_BYTES: u64 = 4;

#[test]
fn a_batch_is_one_doorbell_with_one_completion_for_32_pieces() {
    const PIECES: usize = 256;
    let nic = instant_nic();
    let (mut holder, buffer) = Holder::new(&nic, PIECES * 4096);
    let pieces = scattered(PIECES, 4096);

    let before = nic.counts();
    holder.start_read(buffer, &pieces);
    let buffer = holder.finish();
    let read = nic.counts() - before;
    assert!(buffer.as_slice().unwrap() == gathered(PIECES, 4096));
    // The generation is read last, by itself.
    assert_eq!(
        (read.doorbells, read.requests, read.signalled),
        (1 + 1, 256 + 1, 8 + 1)
    );

    let before = nic.counts();
    holder.start_write(buffer, &pieces);
    holder.finish();
    let write = nic.counts() - before;
    assert_eq!(
        (write.doorbells, write.requests, write.signalled),
        (1, 256, 8)
    );
}

#[test]
fn enough_reads_are_posted_to_fill_400_gigabits_at_10_microseconds() {
    const LEN: usize = 8 << 20;
    let nic = instant_nic();
    let (mut holder, mut buffer) = Holder::new(&nic, LEN);
    for len in [2 << 10, 4 << 10, 64 << 10, LEN] {
        let mut before = nic.counts();
        holder.start_read(buffer, &scattered(LEN / len, len));
        // Each step finds all that was posted complete, so what it posts is all that is in flight.
        let mut left = LEN as u64;
        while left > 0 {
            let in_flight = (nic.counts() - before).read_bytes;
            assert!(
                in_flight >= BYTES_TO_FILL_THE_LINK.min(left),
                "{in_flight} bytes in pieces of {len}"
            );
            (left, before) = (left - in_flight, nic.counts());
            assert!(holder.step().is_none());
        }
        buffer = holder.finish();
        assert!(buffer.as_slice().unwrap() == gathered(LEN / len, len));
    }
}

#[test]
fn a_queue_pair_takes_the_whole_read_depth_of_its_device() {
    let nic = instant_nic();
    let device = verbs_core::Context::open(nic.name()).unwrap();
    let limit = u64::from(device.attributes().unwrap().max_outgoing_reads);
    let before = nic.counts();
    let _ends = connections(&nic);
    let made = nic.counts() - before;
    assert_eq!((made.connections, made.read_depths), (2, 2 * limit));
}

#[test]
fn pool_memory_is_registered_once_with_relaxed_ordering_and_never_sent_in_frames() {
    const LEN: usize = 3 << 20;
    let nic = instant_nic();
    let at_start = nic.counts();
    let (mut holder, mut buffer) = Holder::new(&nic, LEN);
    let whole = scattered(1, LEN);
    for registrations in [1, 0, 0] {
        let before = nic.counts();
        holder.start_read(buffer, &whole);
        buffer = holder.finish();
        holder.start_write(buffer, &whole);
        buffer = holder.finish();
        let cost = nic.counts() - before;
        assert_eq!((cost.registrations, cost.sent_bytes), (registrations, 0));
        assert_eq!(cost.read_bytes, LEN as u64 + GENERATION_BYTES);
        assert_eq!(cost.written_bytes, LEN as u64);
    }
    let all = nic.counts() - at_start;
    assert_eq!(all.relaxed_registrations, all.registrations);
}
