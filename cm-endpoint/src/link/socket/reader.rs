//! The frames that come in.

use std::io::IoSliceMut;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::slice;
use std::sync::Arc;

use rustix::io::Errno;
use zerocopy::FromBytes;

use super::{MAX_BODY, MAX_BULK, PADDING};
use crate::frame::Header;
use crate::{Error, Result};

/// How far to read past the frame in hand. Bulk bytes caught by this are copied twice.
const READ_AHEAD: usize = 8 * 1024;
/// Reads in one `poll`, so that one peer cannot hold up the others.
const READS_PER_POLL: usize = 4;

/// Takes what a [`Reader`] produces.
pub(crate) trait Receiver {
    fn frame(&mut self, header: &Header, body: &[u8]) -> Result<()>;

    /// Where a bulk frame's body belongs, or `None` if it is no longer wanted. It is asked again
    /// for each part, since the answer can change between polls.
    fn destination(&mut self, header: &Header) -> Result<Option<*mut u8>>;

    /// The whole body of a bulk frame has been placed or discarded.
    fn placed(&mut self, header: &Header) -> Result<()>;
}

#[derive(Default)]
pub(crate) struct Reader {
    socket: Option<Arc<OwnedFd>>,
    buffer: Vec<u8>,
    filled: usize,
    /// The bulk frame being received, and how much of its body has come.
    bulk: Option<(Header, usize)>,
}

impl Reader {
    pub(super) fn new(socket: Arc<OwnedFd>) -> Self {
        Self {
            socket: Some(socket),
            ..Self::default()
        }
    }

    pub fn fd(&self) -> Option<BorrowedFd<'_>> {
        self.socket.as_deref().map(AsFd::as_fd)
    }

    /// Reads what has arrived, and says whether there was anything.
    pub fn poll(&mut self, receiver: &mut dyn Receiver) -> Result<bool> {
        for round in 0..READS_PER_POLL {
            let Some(filled_up) = self.read(receiver)? else {
                return Ok(round > 0);
            };
            self.parse(receiver)?;
            if !filled_up {
                break;
            }
        }
        Ok(true)
    }

    /// Reads once. Returns whether all the room was used, or `None` if nothing came.
    fn read(&mut self, receiver: &mut dyn Receiver) -> Result<Option<bool>> {
        let Some(socket) = &self.socket else {
            return Ok(None);
        };
        let mut direct: &mut [u8] = &mut [];
        let mut wanted = self.filled + READ_AHEAD;
        if let Some((header, got)) = self.bulk {
            if let Some(start) = receiver.destination(&header)? {
                // SAFETY: the receiver vouches for the body's length at `start`, which only this
                // connection writes until its transfer or lease ends.
                direct =
                    unsafe { slice::from_raw_parts_mut(start.add(got), header.body_len() - got) };
                wanted = 16 * Header::LEN;
            }
        } else if let Ok((header, _)) = Header::read_from_prefix(&self.buffer[..self.filled]) {
            wanted = Header::LEN + header.body_len().min(MAX_BODY) + READ_AHEAD;
        }
        if self.buffer.len() < wanted {
            self.buffer.resize(wanted, 0);
        }
        let (direct_len, room) = (direct.len(), &mut self.buffer[self.filled..wanted]);
        let capacity = direct_len + room.len();
        let count = match rustix::io::readv(
            socket,
            &mut [IoSliceMut::new(direct), IoSliceMut::new(room)],
        ) {
            Ok(0) => return Err(Error::lost("its socket closed")),
            Ok(count) => count,
            Err(Errno::AGAIN | Errno::INTR) => return Ok(None),
            Err(errno) => return Err(Error::lost(errno)),
        };
        if let Some((_, got)) = &mut self.bulk {
            *got += count.min(direct_len);
        }
        self.filled += count.saturating_sub(direct_len);
        Ok(Some(count == capacity))
    }

    fn parse(&mut self, receiver: &mut dyn Receiver) -> Result<()> {
        let mut rest = &self.buffer[..self.filled];
        loop {
            if let Some((header, got)) = &mut self.bulk {
                let (part, after) = rest.split_at(rest.len().min(header.body_len() - *got));
                if let Some(start) = receiver.destination(header)? {
                    // SAFETY: as in `read`; `part` ends within the body.
                    unsafe {
                        start
                            .add(*got)
                            .copy_from_nonoverlapping(part.as_ptr(), part.len())
                    };
                }
                *got += part.len();
                rest = after;
                if *got < header.body_len() {
                    break;
                }
                receiver.placed(header)?;
                self.bulk = None;
            }
            let Ok((header, after)) = Header::read_from_prefix(rest) else {
                break;
            };
            let is_bulk = header.kind()?.is_bulk();
            if header.body_len() > if is_bulk { MAX_BULK } else { MAX_BODY } {
                return Err(Error::Protocol("a frame is over the size limit"));
            } else if is_bulk {
                let Some(after) = after.get(PADDING.len()..) else {
                    break;
                };
                self.bulk = Some((header, 0));
                rest = after;
            } else if let Some((body, after)) = after.split_at_checked(header.body_len()) {
                receiver.frame(&header, body)?;
                rest = after;
            } else {
                break;
            }
        }
        let unparsed = self.filled - rest.len()..self.filled;
        self.filled = unparsed.len();
        self.buffer.copy_within(unparsed, 0);
        Ok(())
    }
}
