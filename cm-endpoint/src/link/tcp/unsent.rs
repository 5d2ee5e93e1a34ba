//! What the stream has yet to take of the last frame.

use std::{ptr, slice};

/// Bytes of its own, and then a tail of bulk bytes that are still in their owner's buffer.
#[derive(Default)]
pub(super) struct Unsent {
    pub own: Vec<u8>,
    /// How many of its own have been sent.
    pub sent: usize,
    /// An address and a length.
    tail: (usize, usize),
}

impl Unsent {
    pub fn has_tail(&self) -> bool {
        self.tail.1 > 0
    }

    /// Copies the tail, so that its owner can have the buffer back.
    pub fn detach(&mut self) {
        self.own.extend_from_slice(self.tail());
        self.tail = (0, 0);
    }

    pub fn tail<'a>(&self) -> &'a [u8] {
        match self.tail {
            (_, 0) => &[],
            // SAFETY: promised by the caller of `try_send_bulk`, where every tail comes from.
            (address, len) => unsafe {
                slice::from_raw_parts(ptr::with_exposed_provenance(address), len)
            },
        }
    }

    pub fn set_tail(&mut self, tail: &[u8]) {
        self.tail = (tail.as_ptr().expose_provenance(), tail.len());
    }
}
