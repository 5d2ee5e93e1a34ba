//! Posted work, and the ways in which it can fail.

use std::ops::Deref;

use super::remote_key;
use crate::raw::*;

pub const MAX_SEGMENTS: usize = 30;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Send,
    Write,
    Read,
}

/// A request on a send queue, without its local segments.
#[derive(Clone, Copy)]
pub struct Request {
    pub id: u64,
    pub kind: Kind,
    pub flags: ibv_send_flags,
    pub len: u32,
    /// In network byte order.
    pub immediate: Option<u32>,
    pub remote_address: u64,
    pub rkey: u32,
}

impl Request {
    #[inline]
    pub fn has(&self, flag: ibv_send_flags) -> bool {
        self.flags & flag != 0
    }

    #[inline]
    pub fn uses_a_receive(&self) -> bool {
        self.kind == Kind::Send || self.immediate.is_some()
    }

    #[inline]
    pub fn local_right(&self) -> u32 {
        match self.kind {
            Kind::Read => IBV_ACCESS_LOCAL_WRITE,
            Kind::Send | Kind::Write => 0,
        }
    }

    #[inline]
    pub fn remote_right(&self) -> u32 {
        match self.kind {
            Kind::Send => 0,
            Kind::Write => IBV_ACCESS_REMOTE_WRITE,
            Kind::Read => IBV_ACCESS_REMOTE_READ,
        }
    }

    /// The far end of a READ or WRITE, as the peer's own requests would name it.
    #[inline]
    pub fn remote(&self) -> ibv_sge {
        ibv_sge {
            addr: self.remote_address,
            length: self.len,
            lkey: remote_key(self.rkey),
        }
    }
}

#[derive(Clone)]
pub enum Segments {
    One(ibv_sge),
    Other(Box<[ibv_sge]>),
}

impl Segments {
    #[inline(always)]
    pub fn new(given: &[ibv_sge]) -> Self {
        match *given {
            [only] => Self::One(only),
            _ => Self::Other(given.into()),
        }
    }
}

impl Deref for Segments {
    type Target = [ibv_sge];

    #[inline(always)]
    fn deref(&self) -> &[ibv_sge] {
        match self {
            Self::One(only) => std::slice::from_ref(only),
            Self::Other(list) => list,
        }
    }
}

#[inline]
pub fn total_len(list: &[ibv_sge]) -> u64 {
    list.iter().map(|segment| u64::from(segment.length)).sum()
}

pub struct Receive {
    pub id: u64,
    pub room: Segments,
}

pub struct Posted {
    pub request: Request,
    pub local: Segments,
    /// The copy that an inline request's one segment points to.
    pub _inline: Vec<u8>,
    pub phase: Phase,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Phase {
    Queued,
    /// The peer has taken it on. Each bit of `left` stands for a part that has yet to be placed.
    Moving {
        part_len: u32,
        left: u8,
    },
    /// Only the acknowledgement is missing.
    Done,
    /// It is reported once all before it have completed. Nothing after it moves.
    Failed(Fault),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Fault {
    TooLong,
    BadSegment,
    NoAnswer,
    NoReceive,
    InvalidRequest,
    BadRemoteRange,
    ShortReceive,
    BadReceive,
}

impl Fault {
    pub fn status(self) -> ibv_wc_status {
        match self {
            Self::TooLong => IBV_WC_LOC_LEN_ERR,
            Self::BadSegment => IBV_WC_LOC_PROT_ERR,
            Self::NoAnswer => IBV_WC_RETRY_EXC_ERR,
            Self::NoReceive => IBV_WC_RNR_RETRY_EXC_ERR,
            Self::InvalidRequest | Self::ShortReceive => IBV_WC_REM_INV_REQ_ERR,
            Self::BadRemoteRange => IBV_WC_REM_ACCESS_ERR,
            Self::BadReceive => IBV_WC_REM_OP_ERR,
        }
    }

    /// Whether the sender knows of it without a word from the peer.
    pub fn is_local(self) -> bool {
        matches!(
            self,
            Self::TooLong | Self::BadSegment | Self::NoAnswer | Self::NoReceive
        )
    }
}
