//! Frames each way through two rings, and the wake-ups of an end that sleeps.
//!
//! A frame's first word is written last, and is zero until then. The reader so watches the line that
//! the frame comes in, where a counter beside the ring would cost it a second cache miss.

#[cfg(test)]
mod models;

use std::sync::atomic::Ordering;

use zerocopy::{FromBytes, IntoBytes};

use crate::atomic::Atomic;
use crate::bulk::frame_len;
use crate::copy::CACHE_LINE;
use crate::frame::{self, Body, Header, Kind};
use crate::{BulkWriter, Error, Result};

/// The length of a header's first field, its kind, which is never zero.
const MARK: usize = size_of::<u32>();

const WAKE_ON_FRAME: u32 = 1;
const WAKE_ON_ROOM: u32 = 2;

/// Whose ring and words. Each end writes frames in its own ring.
#[derive(Clone, Copy)]
pub(super) enum Side {
    Own,
    Peer,
}

/// What the two ends share. It starts as zeros, and offsets count from the start of a ring.
pub(super) trait RingMemory {
    type Word: Atomic<u32>;
    type Position: Atomic<u64>;

    /// A whole number of lines. A frame that starts near the end runs on past it.
    const RING: usize;
    /// The longest body of a frame that starts on the last line, and of one that starts anywhere.
    const MAX_BODY: usize;
    const MAX_BULK: usize;

    /// How far this side has read in the other's ring.
    fn read_position(&self, side: Side) -> &Self::Position;

    /// What this side wants to be woken for.
    fn asleep(&self, side: Side) -> &Self::Word;

    /// The word that says whether a frame starts at `offset`.
    ///
    /// # Safety
    /// A line of the ring starts there, and no frame's bytes are being written over it.
    unsafe fn mark(&self, side: Side, offset: usize) -> &Self::Word;

    /// Lets `fill` at a part of this end's ring.
    ///
    /// # Safety
    /// It lies within one frame, and the peer does not touch it meanwhile.
    unsafe fn write(&self, offset: usize, len: usize, fill: impl FnOnce(&mut [u8]));

    /// Shows `look` a part of the peer's ring.
    ///
    /// # Safety
    /// It lies within one frame, and the peer does not write it meanwhile.
    unsafe fn read<T>(&self, offset: usize, len: usize, look: impl FnOnce(&[u8]) -> T) -> T;
}

/// One end of the two rings.
pub(super) struct Rings<M> {
    memory: M,
    written: u64,
    read: u64,
    /// How far the peer had read when last seen. Looking costs a cache miss.
    peer_read: u64,
    bulk: BulkWriter,
}

impl<M: RingMemory> Rings<M> {
    pub fn new(memory: M) -> Self {
        Self {
            memory,
            written: 0,
            read: 0,
            peer_read: 0,
            bulk: BulkWriter::default(),
        }
    }

    pub fn memory(&self) -> &M {
        &self.memory
    }

    /// The longest body that a frame can have at this position.
    fn longest_body(position: u64) -> usize {
        let later_lines = M::RING - CACHE_LINE - position as usize % M::RING;
        M::MAX_BULK.min(M::MAX_BODY + later_lines)
    }

    /// The longest body for the next bulk frame of a piece that has so many bytes left.
    pub fn max_bulk(&self, left: usize) -> usize {
        frame_len(left).min(Self::longest_body(self.written))
    }

    /// Writes a frame if there is room, and calls `wake` if the peer sleeps.
    pub fn send(&mut self, header: &Header, body: Body<'_>, wake: impl FnOnce()) -> bool {
        let sent = self.push(header, body);
        if sent && self.take_sleeper(WAKE_ON_FRAME) {
            wake();
        }
        sent
    }

    /// Hands over up to a ring's worth of frames, and says whether there were any. It calls `wake`
    /// if the peer sleeps for want of room.
    pub fn receive(
        &mut self,
        take: impl FnMut(&Header, &[u8]) -> Result<()>,
        wake: impl FnOnce(),
    ) -> Result<bool> {
        let received = self.drain(take)?;
        if received && self.take_sleeper(WAKE_ON_ROOM) {
            wake();
        }
        Ok(received)
    }

    /// Asks the peer for a wake-up. The caller must then look at the rings once more.
    pub fn fall_asleep(&self, wants_room: bool) {
        let reasons = WAKE_ON_FRAME | if wants_room { WAKE_ON_ROOM } else { 0 };
        (self.memory.asleep(Side::Own)).store(reasons, Ordering::Relaxed);
        M::Word::fence(Ordering::SeqCst);
    }

    /// True once for each time that the peer fell asleep.
    fn take_sleeper(&self, reason: u32) -> bool {
        // Pairs with the fence in `fall_asleep`: one of the two ends sees the other's store.
        M::Word::fence(Ordering::SeqCst);
        let asleep = self.memory.asleep(Side::Peer);
        asleep.load(Ordering::Relaxed) & reason != 0 && asleep.swap(0, Ordering::Relaxed) != 0
    }

    /// Whether the peer has finished with the ring up to `end`, and with the line there.
    fn is_free_through(&mut self, end: u64) -> bool {
        let fits = |read: u64| end.wrapping_sub(read) < M::RING as u64;
        fits(self.peer_read) || {
            self.peer_read = (self.memory.read_position(Side::Peer)).load(Ordering::Acquire);
            fits(self.peer_read)
        }
    }

    fn push(&mut self, header: &Header, body: Body<'_>) -> bool {
        assert!(
            header.body_len() <= Self::longest_body(self.written),
            "the connection checks lengths"
        );
        let len = footprint(header);
        let end = self.written + len as u64;
        if !self.is_free_through(end) {
            return false;
        }
        let (start, next) = (self.written as usize % M::RING, end as usize % M::RING);
        let (mark, head) = (header.as_bytes().split_first_chunk::<MARK>()).expect("it is longer");
        let fill = |room: &mut [u8]| {
            let (for_head, for_body) = room.split_at_mut(head.len());
            match body {
                [bytes, []] if header.kind().is_ok_and(Kind::is_bulk) => {
                    self.bulk.write(bytes, for_body)
                }
                _ => frame::write_body(for_body, body),
            }
            for_head.copy_from_slice(head);
        };
        // SAFETY: frames start on lines. The peer has finished with these bytes and with the next
        // line, and looks at nothing but the first mark until that is set.
        unsafe {
            (self.memory.mark(Side::Own, next)).store(0, Ordering::Relaxed);
            self.memory.write(start + MARK, len - MARK, fill);
            let first = self.memory.mark(Side::Own, start);
            first.store(u32::from_ne_bytes(*mark), Ordering::Release);
        }
        self.written = end;
        true
    }

    fn drain(&mut self, mut take: impl FnMut(&Header, &[u8]) -> Result<()>) -> Result<bool> {
        let (memory, first) = (&self.memory, self.read);
        while self.read - first < M::RING as u64 {
            let start = self.read as usize % M::RING;
            // SAFETY: frames start on lines, and the peer keeps this word for the next one's mark.
            if unsafe { memory.mark(Side::Peer, start) }.load(Ordering::Acquire) == 0 {
                break;
            }
            let decode = |bytes: &[u8]| Header::read_from_bytes(bytes).expect("it is that long");
            // SAFETY: the peer wrote the frame before its mark, and leaves it alone until the read
            // position passes it.
            let header = unsafe { memory.read(start, Header::LEN, decode) };
            if header.body_len() > Self::longest_body(self.read) {
                return Err(Error::Protocol("a frame is over the size limit"));
            }
            self.read += footprint(&header) as u64;
            let deliver = |body: &[u8]| take(&header, body);
            // SAFETY: the same holds for the body, whose length has been checked.
            unsafe { memory.read(start + Header::LEN, header.body_len(), deliver) }?;
            (memory.read_position(Side::Own)).store(self.read, Ordering::Release);
        }
        Ok(self.read != first)
    }
}

/// Frames start on cache lines, so the two ends never work on the same line.
fn footprint(header: &Header) -> usize {
    (Header::LEN + header.body_len()).next_multiple_of(CACHE_LINE)
}
