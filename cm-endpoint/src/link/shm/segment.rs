//! The memory that two processes share for one connection: a ring and a board for each.
//!
//! A frame's first word is written last, and is zero until then. The reader so watches the line that
//! the frame comes in, where a counter beside the ring would cost it a second cache miss.

use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering, fence};
use std::{io, slice};

use memmap2::{MmapOptions, MmapRaw};
use rustix::fs::SealFlags;
use zerocopy::IntoBytes;

use super::bulk::BulkWriter;
use crate::copy::CACHE_LINE;
use crate::frame::{self, Body, Header, Kind};
use crate::lease::Board;
use crate::setup::Role;
use crate::{Error, Result};

/// Small enough to stay in the second-level cache, and large enough to keep two cores copying.
const RING: usize = 256 * 1024;
/// 16 KiB and what is said about it. Above that, a lease costs less than a copy through the ring.
pub(super) const MAX_BODY: usize = 17 * 1024;
/// A frame that starts near the ring's end runs on past it rather than wrap.
const OVERHANG: usize = (Header::LEN + MAX_BODY).next_multiple_of(4096);
const CONTROL: usize = 4096;
/// The length of a header's first field, its kind, which is never zero.
const MARK: usize = size_of::<AtomicU32>();
const HALF: usize = CONTROL + RING + OVERHANG + Board::BYTES;
pub(super) const BYTES: usize = 2 * HALF;

const WAKE_ON_FRAME: u32 = 1;
const WAKE_ON_ROOM: u32 = 2;

/// Two cache lines, because the hardware fetches them in pairs.
#[repr(align(128))]
struct Padded<T>(T);

/// What one end tells the other.
#[repr(C)]
struct Control {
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
pub(super) struct Segment {
    memory: Arc<MmapRaw>,
    own: usize,
    peers: usize,
    written: u64,
    read: u64,
    /// How far the peer had read when last seen. Looking costs a cache miss.
    peer_read: u64,
    bulk: BulkWriter,
}

impl Segment {
    pub fn open(file: BorrowedFd<'_>, role: Role) -> io::Result<Self> {
        let (own, peers) = if role == Role::Dialer {
            (0, HALF)
        } else {
            (HALF, 0)
        };
        let memory = Arc::new(map(file, BYTES)?);
        Ok(Self {
            memory,
            own,
            peers,
            written: 0,
            read: 0,
            peer_read: 0,
            bulk: BulkWriter::default(),
        })
    }

    fn control(&self, half: usize) -> &Control {
        // SAFETY: each half starts with a page for this struct, all of whose fields are atomics.
        unsafe { &*self.memory.as_ptr().add(half).cast() }
    }

    fn ring(&self, half: usize, position: u64) -> *mut u8 {
        self.memory
            .as_mut_ptr()
            .wrapping_add(half + CONTROL + position as usize % RING)
    }

    fn board(&self, half: usize) -> Board {
        let start = self
            .memory
            .as_mut_ptr()
            .wrapping_add(half + HALF - Board::BYTES);
        // SAFETY: each half ends with these page-aligned bytes, and the board shares the mapping.
        unsafe { Board::new(start, self.memory.clone()) }
    }

    pub fn own_board(&self) -> Board {
        self.board(self.own)
    }

    pub fn peers_board(&self) -> Board {
        self.board(self.peers)
    }

    pub fn beat(&self) {
        self.control(self.own)
            .beats
            .0
            .fetch_add(1, Ordering::Relaxed);
    }

    pub fn peers_beats(&self) -> u64 {
        self.control(self.peers).beats.0.load(Ordering::Relaxed)
    }

    /// The word that says whether a frame starts at `position`.
    fn mark(&self, half: usize, position: u64) -> &AtomicU32 {
        // SAFETY: frames start on lines of the ring, and both ends reach this word as an atomic
        // until it has passed the frame over.
        unsafe { AtomicU32::from_ptr(self.ring(half, position).cast()) }
    }

    /// Whether the peer has finished with the ring up to `end`, and with the line there.
    fn is_free_through(&mut self, end: u64) -> bool {
        let fits = |read: u64| end.wrapping_sub(read) < RING as u64;
        fits(self.peer_read) || {
            self.peer_read = self.control(self.peers).read.0.load(Ordering::Acquire);
            fits(self.peer_read)
        }
    }

    /// Writes a frame if there is room.
    pub fn push(&mut self, header: &Header, body: Body<'_>) -> bool {
        assert!(
            header.body_len() <= MAX_BODY,
            "the connection checks lengths"
        );
        let (start, len) = (self.written, footprint(header));
        let end = start + len as u64;
        if !self.is_free_through(end) {
            return false;
        }
        let (mark, head) = (header.as_bytes().split_first_chunk::<MARK>()).expect("it is longer");
        self.mark(self.own, end).store(0, Ordering::Relaxed);
        // SAFETY: the frame ends within the overhang. The peer has finished with these bytes, and
        // does not look at them again until it sees the mark.
        let room =
            unsafe { slice::from_raw_parts_mut(self.ring(self.own, start).add(MARK), len - MARK) };
        let (for_head, for_body) = room.split_at_mut(head.len());
        match body {
            [bytes, []] if header.kind().is_ok_and(Kind::is_bulk) => {
                self.bulk.write(bytes, for_body)
            }
            _ => frame::write_body(for_body, body),
        }
        for_head.copy_from_slice(head);
        self.mark(self.own, start)
            .store(u32::from_ne_bytes(*mark), Ordering::Release);
        self.written = end;
        true
    }

    /// Hands over up to a ring's worth of frames, and says whether there were any.
    pub fn drain(&mut self, mut take: impl FnMut(&Header, &[u8]) -> Result<()>) -> Result<bool> {
        let start = self.read;
        while self.read - start < RING as u64
            && self.mark(self.peers, self.read).load(Ordering::Acquire) != 0
        {
            let frame = self.ring(self.peers, self.read);
            // SAFETY: the header lies in the ring. The peer wrote it before the mark, and leaves it
            // alone until `read` passes it.
            let header = unsafe { frame.cast::<Header>().read() };
            if header.body_len() > MAX_BODY {
                return Err(Error::Protocol("a frame is over the size limit"));
            }
            self.read += footprint(&header) as u64;
            // SAFETY: the same holds for the body, which ends within the overhang.
            let body = unsafe { slice::from_raw_parts(frame.add(Header::LEN), header.body_len()) };
            take(&header, body)?;
            self.control(self.own)
                .read
                .0
                .store(self.read, Ordering::Release);
        }
        Ok(self.read != start)
    }

    /// Asks the peer for a wake-up. The caller must then look at the rings once more.
    pub fn fall_asleep(&self, wants_room: bool) {
        let reasons = WAKE_ON_FRAME | if wants_room { WAKE_ON_ROOM } else { 0 };
        self.control(self.own)
            .asleep
            .0
            .store(reasons, Ordering::Relaxed);
        fence(Ordering::SeqCst);
    }

    /// Whether the peer must be woken after a `push`. True once for each time it fell asleep.
    pub fn peer_awaits_frame(&self) -> bool {
        self.take_sleeper(WAKE_ON_FRAME)
    }

    /// Whether the peer must be woken after a `drain`.
    pub fn peer_awaits_room(&self) -> bool {
        self.take_sleeper(WAKE_ON_ROOM)
    }

    fn take_sleeper(&self, reason: u32) -> bool {
        // Pairs with the fence in `fall_asleep`: one of the two ends sees the other's store.
        fence(Ordering::SeqCst);
        let asleep = &self.control(self.peers).asleep.0;
        asleep.load(Ordering::Relaxed) & reason != 0 && asleep.swap(0, Ordering::Relaxed) != 0
    }
}

/// Frames start on cache lines, so the two ends never work on the same line.
fn footprint(header: &Header) -> usize {
    (Header::LEN + header.body_len()).next_multiple_of(CACHE_LINE)
}
