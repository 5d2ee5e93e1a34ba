//! The memory that two processes share for one connection: a ring and a generation table for each.

use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};
use std::{io, slice};

use memmap2::{MmapOptions, MmapRaw};
use rustix::fs::SealFlags;

use super::rings::{RingMemory, Side};
use crate::frame::Header;
use crate::lease::GenerationTable;
use crate::peer::Role;
use crate::span::SharedAddress;

/// Small enough to stay in the second-level cache, and large enough to keep two cores copying.
const RING: usize = 256 * 1024;
/// 16 KiB and what is said about it. Above that, a lease costs less than a copy through the ring.
pub(super) const MAX_BODY: usize = 17 * 1024;
/// A frame that starts near the ring's end runs on past it rather than wrap.
const OVERHANG: usize = (Header::LEN + MAX_BODY).next_multiple_of(4096);
const CONTROL: usize = 4096;
const HALF: usize = CONTROL + RING + OVERHANG + GenerationTable::BYTES;
pub(super) const BYTES: usize = 2 * HALF;

/// Two cache lines, because the hardware fetches them in pairs.
#[repr(align(128))]
struct Padded<T>(T);

/// What one end tells the other.
#[repr(C)]
struct ControlWords {
    read: Padded<AtomicU64>,
    asleep: Padded<AtomicU32>,
    beats: Padded<AtomicU64>,
}

/// The seals of a peer's memfd, which must not be able to shrink under a mapping of `len` bytes.
pub(super) fn seals(file: BorrowedFd<'_>, len: usize) -> io::Result<SealFlags> {
    let seals = rustix::fs::fcntl_get_seals(file)?;
    if !seals.contains(SealFlags::SHRINK) || (rustix::fs::fstat(file)?.st_size as u64) < len as u64
    {
        return Err(io::Error::other(
            "the peer's memory is not sealed at its stated size",
        ));
    }
    Ok(seals)
}

fn map(file: BorrowedFd<'_>, len: usize) -> io::Result<MmapRaw> {
    seals(file, len)?;
    // Any connection that is used goes round its rings, so no message need pay for a page fault.
    MmapOptions::new()
        .len(len)
        .populate()
        .map_raw(file.as_raw_fd())
}

/// One end's view of the segment.
pub(super) struct SharedSegment {
    memory: Arc<MmapRaw>,
    /// Where each side's half starts.
    halves: [usize; 2],
}

impl SharedSegment {
    pub fn open(file: BorrowedFd<'_>, role: Role) -> io::Result<Self> {
        Ok(Self {
            memory: Arc::new(map(file, BYTES)?),
            halves: match role {
                Role::Dialer => [0, HALF],
                Role::Acceptor => [HALF, 0],
            },
        })
    }

    #[inline]
    fn at(&self, side: Side, offset: usize) -> *mut u8 {
        (self.memory.as_mut_ptr()).wrapping_add(self.halves[side as usize] + offset)
    }

    #[inline]
    fn control(&self, side: Side) -> &ControlWords {
        // SAFETY: each half starts with a page for this struct, all of whose fields are atomics.
        unsafe { &*self.at(side, 0).cast() }
    }

    /// A side's generation table, which also keeps `guard` for as long as it has clones.
    pub fn generations(&self, side: Side, guard: impl Send + Sync + 'static) -> GenerationTable {
        let start = self.at(side, HALF - GenerationTable::BYTES);
        let owner = Arc::new((self.memory.clone(), guard));
        // SAFETY: each half ends with these page-aligned bytes, and the table shares the mapping.
        unsafe { GenerationTable::new(SharedAddress::new(start, owner)) }
    }

    pub fn beat(&self) {
        let beats = &self.control(Side::Own).beats.0;
        beats.fetch_add(1, Ordering::Relaxed);
    }

    pub fn peers_beats(&self) -> u64 {
        self.control(Side::Peer).beats.0.load(Ordering::Relaxed)
    }
}

impl RingMemory for SharedSegment {
    type Word = AtomicU32;
    type Position = AtomicU64;

    const RING: usize = RING;
    const MAX_BODY: usize = MAX_BODY;
    const MAX_BULK: usize = RING / 4;

    #[inline]
    fn read_position(&self, side: Side) -> &AtomicU64 {
        &self.control(side).read.0
    }

    #[inline]
    fn asleep(&self, side: Side) -> &AtomicU32 {
        &self.control(side).asleep.0
    }

    #[inline]
    unsafe fn mark(&self, side: Side, offset: usize) -> &AtomicU32 {
        // SAFETY: a line of the ring is mapped and aligned. The caller vouches for the other uses.
        unsafe { AtomicU32::from_ptr(self.at(side, CONTROL + offset).cast()) }
    }

    #[inline]
    unsafe fn write(&self, offset: usize, len: usize, fill: impl FnOnce(&mut [u8])) {
        // SAFETY: a frame ends within the overhang, and the caller has these bytes to itself.
        fill(unsafe { slice::from_raw_parts_mut(self.at(Side::Own, CONTROL + offset), len) });
    }

    #[inline]
    unsafe fn read<T>(&self, offset: usize, len: usize, look: impl FnOnce(&[u8]) -> T) -> T {
        // SAFETY: a frame ends within the overhang, and the caller knows that it stands still.
        look(unsafe { slice::from_raw_parts(self.at(Side::Peer, CONTROL + offset), len) })
    }
}
