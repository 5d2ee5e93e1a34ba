//! Work requests, built on the stack in the form that the device's driver reads.

use std::ffi::c_int;
use std::fmt;

use crate::{RemoteAddress, raw};

/// A run of local registered memory: a scatter/gather element.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Segment(raw::ibv_sge);

impl Segment {
    /// No bytes. A request made with it has no segments at all.
    pub const EMPTY: Self = Self::new(0, 0, 0);

    /// `len` bytes at `address`, in the region with this local key. Inline requests ignore the key.
    #[inline]
    pub const fn new(address: u64, len: u32, lkey: u32) -> Self {
        Self(raw::ibv_sge {
            addr: address,
            length: len,
            lkey,
        })
    }
}

impl fmt::Debug for Segment {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Segment({} bytes at {:#x})", self.0.length, self.0.addr)
    }
}

/// Holding a lone segment by value spares a chain of requests a second array.
#[derive(Clone, Copy, Debug)]
enum Segments<'a> {
    One(Segment),
    Many(&'a [Segment]),
}

impl Segments<'_> {
    #[inline]
    fn as_raw(&self) -> (*mut raw::ibv_sge, c_int) {
        let list = match self {
            // Some hardware takes a length of zero as 2 GiB.
            Self::One(segment) if segment.0.length == 0 => &[],
            Self::One(segment) => std::slice::from_ref(segment),
            Self::Many(list) => *list,
        };
        let count = c_int::try_from(list.len()).unwrap_or(c_int::MAX);
        (list.as_ptr().cast_mut().cast(), count)
    }
}

/// A request that can be posted as part of a linked list.
///
/// # Safety
/// The type is `repr(C)` and starts with its `Raw`.
pub(super) unsafe trait Chainable {
    type Raw;

    /// Points the C request at its segments, where they are now, and at its successor.
    ///
    /// # Safety
    /// `this` is valid for reads and writes.
    unsafe fn link(this: *mut Self, next: *mut Self::Raw);
}

/// A send, READ or WRITE. It is unsignalled until [`signalled`](Self::signalled) says otherwise.
///
/// It cannot outlive a list of segments that it borrows:
///
/// ```compile_fail,E0515
/// # use verbs_core::*;
/// fn dangle(header: Segment, body: Segment) -> SendRequest<'static> {
///     SendRequest::send(1, Segment::EMPTY).with_segments(&[header, body])
/// }
/// ```
#[derive(Clone, Copy)]
#[repr(C)]
#[must_use]
pub struct SendRequest<'a> {
    raw: raw::ibv_send_wr,
    segments: Segments<'a>,
}

// SAFETY: the pointers in the C request are set by each post and followed only during it.
unsafe impl Send for SendRequest<'_> {}
// SAFETY: as above.
unsafe impl Sync for SendRequest<'_> {}

impl<'a> SendRequest<'a> {
    /// Sends `source` into the peer's next receive.
    #[inline]
    pub fn send(id: u64, source: Segment) -> Self {
        Self::new(id, raw::IBV_WR_SEND, source)
    }

    /// A send that also puts `immediate` in the peer's completion.
    #[inline]
    pub fn send_with_immediate(id: u64, source: Segment, immediate: u32) -> Self {
        Self::new(id, raw::IBV_WR_SEND_WITH_IMM, source).carrying(immediate)
    }

    /// Copies from the peer's memory into `destination`. Later requests can overtake it.
    #[inline]
    pub fn read(id: u64, destination: Segment, source: RemoteAddress) -> Self {
        Self::new(id, raw::IBV_WR_RDMA_READ, destination).at(source)
    }

    /// Copies `source` into the peer's memory, without telling the peer.
    #[inline]
    pub fn write(id: u64, source: Segment, destination: RemoteAddress) -> Self {
        Self::new(id, raw::IBV_WR_RDMA_WRITE, source).at(destination)
    }

    /// A WRITE that also uses up one of the peer's receives, to give it `immediate`.
    #[inline]
    pub fn write_with_immediate(
        id: u64,
        source: Segment,
        destination: RemoteAddress,
        immediate: u32,
    ) -> Self {
        Self::new(id, raw::IBV_WR_RDMA_WRITE_WITH_IMM, source)
            .at(destination)
            .carrying(immediate)
    }

    /// Replaces the local segment with several, none of them empty.
    #[inline]
    pub fn with_segments(mut self, segments: &'a [Segment]) -> Self {
        self.segments = Segments::Many(segments);
        self
    }

    /// Sets whether success gives a completion. Unsignalled requests hold their slots until a later
    /// one's completion is polled, so signal at least every half queue.
    #[inline]
    pub fn signalled(self, on: bool) -> Self {
        self.flag(raw::IBV_SEND_SIGNALED, on)
    }

    /// Sets whether the bytes of a send or WRITE are copied during the post, so that they need no
    /// registration. They must fit in [`Capacity::inline_bytes`](crate::Capacity::inline_bytes).
    #[inline]
    pub fn inline(self, on: bool) -> Self {
        self.flag(raw::IBV_SEND_INLINE, on)
    }

    /// Sets whether the request waits for earlier READs to finish.
    #[inline]
    pub fn fenced(self, on: bool) -> Self {
        self.flag(raw::IBV_SEND_FENCE, on)
    }

    #[inline]
    fn new(id: u64, opcode: raw::ibv_wr_opcode, local: Segment) -> Self {
        Self {
            raw: raw::ibv_send_wr {
                wr_id: id,
                opcode,
                ..Default::default()
            },
            segments: Segments::One(local),
        }
    }

    #[inline]
    fn at(mut self, remote: RemoteAddress) -> Self {
        self.raw.wr.rdma.remote_addr = remote.address;
        self.raw.wr.rdma.rkey = remote.rkey;
        self
    }

    #[inline]
    fn carrying(mut self, immediate: u32) -> Self {
        self.raw.__bindgen_anon_1.imm_data = immediate.to_be();
        self
    }

    #[inline]
    fn flag(mut self, flag: raw::ibv_send_flags, on: bool) -> Self {
        self.raw.send_flags = (self.raw.send_flags & !flag) | if on { flag } else { 0 };
        self
    }
}

// SAFETY: the struct is `repr(C)` and starts with `raw`.
unsafe impl Chainable for SendRequest<'_> {
    type Raw = raw::ibv_send_wr;

    #[inline]
    unsafe fn link(this: *mut Self, next: *mut Self::Raw) {
        // SAFETY: the caller's promise.
        unsafe {
            ((*this).raw.sg_list, (*this).raw.num_sge) = (*this).segments.as_raw();
            (*this).raw.next = next;
        }
    }
}

impl fmt::Debug for SendRequest<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SendRequest")
            .field("id", &self.raw.wr_id)
            .field("opcode", &self.raw.opcode)
            .field("segments", &self.segments)
            .finish_non_exhaustive()
    }
}

/// A receive, which always gives a completion.
#[derive(Clone, Copy)]
#[repr(C)]
#[must_use]
pub struct ReceiveRequest<'a> {
    raw: raw::ibv_recv_wr,
    segments: Segments<'a>,
}

// SAFETY: the pointers in the C request are set by each post and followed only during it.
unsafe impl Send for ReceiveRequest<'_> {}
// SAFETY: as above.
unsafe impl Sync for ReceiveRequest<'_> {}

impl<'a> ReceiveRequest<'a> {
    /// Takes the peer's next message into `destination`.
    #[inline]
    pub fn new(id: u64, destination: Segment) -> Self {
        Self {
            raw: raw::ibv_recv_wr {
                wr_id: id,
                ..Default::default()
            },
            segments: Segments::One(destination),
        }
    }

    /// Replaces the segment with several, none of them empty.
    #[inline]
    pub fn with_segments(mut self, segments: &'a [Segment]) -> Self {
        self.segments = Segments::Many(segments);
        self
    }
}

// SAFETY: the struct is `repr(C)` and starts with `raw`.
unsafe impl Chainable for ReceiveRequest<'_> {
    type Raw = raw::ibv_recv_wr;

    #[inline]
    unsafe fn link(this: *mut Self, next: *mut Self::Raw) {
        // SAFETY: the caller's promise.
        unsafe {
            ((*this).raw.sg_list, (*this).raw.num_sge) = (*this).segments.as_raw();
            (*this).raw.next = next;
        }
    }
}

impl fmt::Debug for ReceiveRequest<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ReceiveRequest")
            .field("id", &self.raw.wr_id)
            .field("segments", &self.segments)
            .finish()
    }
}
