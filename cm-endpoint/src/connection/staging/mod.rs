//! Transfers to or from device memory that the link cannot carry out by itself.
//!
//! Such a transfer goes chunk by chunk, so that the device's copies and the link's overlap. It
//! takes one of three methods:
//!
//! - If this end's device can address the peer's memory, it copies directly.
//! - If the link can reach the peer's memory, each chunk bounces through pinned memory here.
//! - Otherwise the owner does its part. For a read, it copies the chunk to pinned memory and lends
//!   that, or to its device's pool if only this memory is out of the holder's reach. For a write,
//!   it is lent the chunk, and pulls it in.
//!
//! Whatever a chunk moves over the link is a transfer again, and may be staged as one chunk.

mod chunk_server;
mod copies;
mod transfers;

pub(super) use self::chunk_server::ChunkServer;
pub(super) use self::transfers::{StagedTransfers, StagingCx, StagingEvent};
use crate::{Error, Result, Span};

/// The first chunk of a transfer overlaps with nothing, so chunks are short beside a large tensor.
/// They are long beside the few microseconds that starting a copy takes.
const CHUNK: usize = 1 << 20;
/// The same between two devices, whose copies are many times faster.
const DEVICE_CHUNK: usize = 4 * CHUNK;

/// The part of a lease's memory that the peer has named.
fn chunk_of(lent: &Span, offset: u64, len: u64, limit: usize) -> Result<Span> {
    (lent.part(offset as usize, len as usize))
        .filter(|chunk| chunk.device().is_some() && chunk.len() <= limit)
        .ok_or(Error::Protocol("it named no chunk of a lease on a device"))
}
