//! Every interleaving of two ends of rings that are four lines long.
//!
//! Loom fails a model if an end touches bytes that the other has not handed over, or if both sleep.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::atomic::Ordering::Relaxed;

use loom::cell::UnsafeCell;
use loom::thread::{self, Thread};

use super::{MARK, RingMemory, Rings, Side};
use crate::atomic::Atomic;
use crate::atomic::model::{Modelled, hold_and_need_every_ordering};
use crate::copy::CACHE_LINE;
use crate::frame::{Header, Kind};

const LINES: usize = 4;
/// One more takes the end of a frame that starts on the last.
const ALL_LINES: usize = LINES + 1;

#[derive(Default)]
struct Half {
    read_position: Modelled,
    asleep: Modelled,
    marks: [Modelled; ALL_LINES],
    /// Tells loom of each access to a line's bytes.
    lines: [UnsafeCell<()>; ALL_LINES],
    bytes: RefCell<Vec<u8>>,
}

struct Small([Rc<Half>; 2]);

fn lines_of(offset: usize, len: usize) -> std::ops::Range<usize> {
    offset / CACHE_LINE..(offset + len).div_ceil(CACHE_LINE)
}

impl RingMemory for Small {
    type Word = Modelled;
    type Position = Modelled;

    const RING: usize = LINES * CACHE_LINE;
    const MAX_BODY: usize = 2 * CACHE_LINE - Header::LEN;
    const MAX_BULK: usize = Self::MAX_BODY;

    fn read_position(&self, side: Side) -> &Modelled {
        &self.0[side as usize].read_position
    }

    fn asleep(&self, side: Side) -> &Modelled {
        &self.0[side as usize].asleep
    }

    unsafe fn mark(&self, side: Side, offset: usize) -> &Modelled {
        assert!(offset.is_multiple_of(CACHE_LINE) && offset < Self::RING);
        let (half, line) = (&self.0[side as usize], offset / CACHE_LINE);
        if let Side::Own = side {
            // An end only stores to its own marks, which were plain bytes to the last reader.
            half.lines[line].with_mut(|_| ());
        }
        &half.marks[line]
    }

    unsafe fn write(&self, offset: usize, len: usize, fill: impl FnOnce(&mut [u8])) {
        let half = &self.0[Side::Own as usize];
        let mut bytes = half.bytes.take();
        bytes.resize(ALL_LINES * CACHE_LINE, 0);
        fill(&mut bytes[offset..][..len]);
        half.bytes.replace(bytes);
        for line in lines_of(offset, len) {
            half.lines[line].with_mut(|_| ());
            // A body leaves what looks like a mark on each line that it runs into.
            if line * CACHE_LINE >= offset {
                half.marks[line].store(u32::MAX, Relaxed);
            }
        }
    }

    unsafe fn read<T>(&self, offset: usize, len: usize, look: impl FnOnce(&[u8]) -> T) -> T {
        let half = &self.0[Side::Peer as usize];
        lines_of(offset, len).for_each(|line| half.lines[line].with(|_| ()));
        let mut bytes = half.bytes.borrow()[offset..][..len].to_vec();
        if offset.is_multiple_of(CACHE_LINE) {
            let mark: u32 = half.marks[offset / CACHE_LINE].load(Relaxed);
            bytes[..MARK].copy_from_slice(&mark.to_ne_bytes());
        }
        look(&bytes)
    }
}

/// Sends frames that take so many lines each, and expects such frames from its peer.
struct End {
    rings: Rings<Small>,
    outgoing: &'static [usize],
    incoming: &'static [usize],
    sent: usize,
    received: usize,
}

fn frame(number: usize, lines: usize) -> (Header, Vec<u8>) {
    let body = vec![number as u8 + 1; lines * CACHE_LINE - Header::LEN];
    let header = Header::new(Kind::Message, number as u64, 0, body.len());
    (header, body)
}

impl End {
    fn pair(lines: [&'static [usize]; 2]) -> [Self; 2] {
        let halves = [Rc::<Half>::default(), Rc::default()];
        [(0, 1), (1, 0)].map(|(own, peer)| Self {
            rings: Rings::new(Small([halves[own].clone(), halves[peer].clone()])),
            outgoing: lines[own],
            incoming: lines[peer],
            sent: 0,
            received: 0,
        })
    }

    fn has_output(&self) -> bool {
        self.sent < self.outgoing.len()
    }

    fn has_input(&self) -> bool {
        self.received < self.incoming.len()
    }

    /// Says whether any frame came or went.
    fn progress(&mut self, wake: impl Fn()) -> bool {
        let (before, has_input) = ((self.sent, self.received), self.has_input());
        let check = |header: &Header, body: &[u8]| {
            let (expected, bytes) = frame(self.received, self.incoming[self.received]);
            assert_eq!(
                (header.kind()?, header.id()),
                (Kind::Message, expected.id())
            );
            assert_eq!(body, bytes);
            self.received += 1;
            Ok(())
        };
        if has_input {
            self.rings.receive(check, &wake).unwrap();
        }
        while let Some(&lines) = self.outgoing.get(self.sent)
            && let (header, body) = frame(self.sent, lines)
            && self.rings.send(&header, [&body, &[]], &wake)
        {
            self.sent += 1;
        }
        (self.sent, self.received) != before
    }

    /// As a connection is driven: progress, arm, progress once more, and only then sleep.
    fn finish(&mut self, peer: &Thread) {
        while self.has_output() || self.has_input() {
            if !self.progress(|| peer.unpark()) {
                self.rings.fall_asleep(self.has_output());
                if !self.progress(|| peer.unpark()) {
                    thread::park();
                }
            }
        }
    }
}

/// A wake-up orders memory by itself, so these ends never sleep. Each looks a few times.
fn spinning(lines: &'static [usize]) {
    let [mut writer, mut reader] = End::pair([lines, &[]]);
    let spin = |end: &mut End| (0..2).for_each(|_| _ = end.progress(|| unreachable!()));
    let reading = thread::spawn(move || {
        spin(&mut reader);
        reader
    });
    spin(&mut writer);
    let mut reader = reading.join().unwrap();
    while reader.progress(|| ()) | writer.progress(|| ()) {}
    assert_eq!(reader.received, lines.len());
}

fn sleeping(lines: [&'static [usize]; 2]) {
    let ([mut one, mut other], main) = (End::pair(lines), thread::current());
    let spawned = thread::spawn(move || other.finish(&main));
    one.finish(spawned.thread());
}

#[test]
fn frames_arrive_whole_and_in_order_and_no_wake_up_is_lost() {
    let models: [fn(); _] = [
        || sleeping([&[1], &[1]]),
        // The second ends with the ring, and the third is written over the first.
        || spinning(&[2, 2, 2]),
        // The third runs past the ring's end, and the fourth starts where the first had its body.
        || spinning(&[2, 1, 2, 1]),
        || sleeping([&[1, 1], &[]]),
        // The writer runs out of room.
        || sleeping([&[2, 2], &[]]),
    ];
    hold_and_need_every_ordering(&models, 6);
}
