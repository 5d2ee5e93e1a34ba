//! The memory that two processes share for one connection: a ring and a board for each.

use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering, fence};
use std::{io, slice};

use memmap2::{MmapOptions, MmapRaw};
use rustix::fs::SealFlags;

use crate::frame::{self, Body, Header};
use crate::lease::Board;
use crate::setup::Role;
use crate::{Error, Result};

/// Small enough to stay in the second-level cache, and large enough to keep two cores copying.
const RING: usize = 256 * 1024;
pub(super) const MAX_BODY: usize = 32 * 1024;
/// Frames start on cache lines, so the two ends never work on the same line.
const ALIGN: usize = 64;
/// A frame that starts near the ring's end runs on past it rather than wrap.
const OVERHANG: usize = MAX_BODY + 4096;
const CONTROL: usize = 4096;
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
    written: Padded<AtomicU64>,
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
    MmapOptions::new().len(len).map_raw(file.as_raw_fd())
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

    /// Writes a frame if there is room.
    pub fn push(&mut self, header: &Header, body: Body<'_>) -> bool {
        assert!(
            header.body_len() <= MAX_BODY,
            "the connection checks lengths"
        );
        let len = footprint(header);
        let fits = |read: u64| (self.written + len as u64).wrapping_sub(read) <= RING as u64;
        if !fits(self.peer_read) {
            self.peer_read = self.control(self.peers).read.0.load(Ordering::Acquire);
            if !fits(self.peer_read) {
                return false;
            }
        }
        // SAFETY: the frame ends within the overhang. The peer has finished with these bytes, and
        // does not look at them again until `written` passes them.
        let room = unsafe { slice::from_raw_parts_mut(self.ring(self.own, self.written), len) };
        frame::write(room, header, body);
        self.written += len as u64;
        self.control(self.own)
            .written
            .0
            .store(self.written, Ordering::Release);
        true
    }

    /// Hands over the frames that were there at the call, and says whether there were any.
    pub fn drain(&mut self, mut take: impl FnMut(&Header, &[u8]) -> Result<()>) -> Result<bool> {
        let end = self.control(self.peers).written.0.load(Ordering::Acquire);
        let any = end != self.read;
        while self.read != end {
            let available = end.wrapping_sub(self.read);
            if available > RING as u64 {
                return Err(Error::Protocol("its ring position is impossible"));
            }
            let len = (available as usize).min(Header::LEN + MAX_BODY);
            // SAFETY: these bytes end within the overhang. The peer wrote those that it uses
            // before it moved `written`, and leaves them alone until `read` passes them.
            let bytes = unsafe { slice::from_raw_parts(self.ring(self.peers, self.read), len) };
            let (header, body) = Header::split(bytes)?;
            self.read += footprint(&header) as u64;
            take(&header, body)?;
            self.control(self.own)
                .read
                .0
                .store(self.read, Ordering::Release);
        }
        Ok(any)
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

fn footprint(header: &Header) -> usize {
    (Header::LEN + header.body_len()).next_multiple_of(ALIGN)
}
