//! Frames over a stream socket. Bulk bytes go straight between the socket and their buffer.

use std::io::{IoSlice, IoSliceMut};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::slice;
use std::sync::Arc;

use rustix::io::Errno;
use rustix::net::{SendAncillaryBuffer, SendFlags};
use zerocopy::{FromBytes, IntoBytes};

use crate::copy::CACHE_LINE;
use crate::frame::{Body, Header, Kind};
use crate::{Error, Result};

/// The longest body that is not bulk. Below it, a copy costs less than a round trip.
pub(crate) const MAX_BODY: usize = 66 * 1024;
/// The longest bulk body. It bounds what a cancellation must copy to keep the stream whole.
pub(crate) const MAX_BULK: usize = 1 << 20;
/// Follows a bulk frame's header. The kernel often starts a frame on a new page, and without this
/// its body would be 8 bytes ahead of `malloc`'s memory, which is [slow to copy](crate::copy).
const PADDING: [u8; CACHE_LINE - Header::LEN] = [0; _];
/// How far to read past the frame in hand. Bulk bytes caught by this are copied twice.
const READ_AHEAD: usize = 8 * 1024;
/// Reads in one `poll`, so that one peer cannot hold up the others.
const READS_PER_POLL: usize = 4;

/// What the kernel may hold beyond the bytes on the wire. More would only grow cold in its buffers,
/// and keep short frames waiting.
const UNSENT_BYTES: libc::c_int = 128 * 1024;

/// Prepares a TCP socket.
pub(crate) fn tune(socket: &OwnedFd) -> rustix::io::Result<()> {
    let (value, len) = (UNSENT_BYTES, size_of::<libc::c_int>() as libc::socklen_t);
    let (fd, name) = (socket.as_raw_fd(), libc::TCP_NOTSENT_LOWAT);
    // SAFETY: the value has this length. Sandboxes that lack the option only lose a little speed.
    unsafe { libc::setsockopt(fd, libc::IPPROTO_TCP, name, (&raw const value).cast(), len) };
    rustix::net::sockopt::set_tcp_nodelay(socket, true)
}

pub(crate) fn split(socket: OwnedFd) -> (Reader, Writer) {
    let socket = Arc::new(socket);
    let reader = Reader {
        socket: Some(socket.clone()),
        buffer: Vec::new(),
        filled: 0,
        bulk: None,
    };
    (
        reader,
        Writer {
            socket: Some(socket),
            unsent: Vec::new(),
            sent: 0,
            tail: (0, 0),
        },
    )
}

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
            if header.kind()?.is_bulk() {
                let Some(after) = after.get(PADDING.len()..) else {
                    break;
                };
                self.bulk = Some((header, 0));
                rest = after;
            } else if header.body_len() > MAX_BODY {
                return Err(Error::Protocol("a frame is over the size limit"));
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

#[derive(Default)]
pub(crate) struct Writer {
    socket: Option<Arc<OwnedFd>>,
    /// What the socket has yet to take of the last frame: `unsent[sent..]`, and then `tail`.
    unsent: Vec<u8>,
    sent: usize,
    /// The address and length of bulk bytes that are still in their owner's buffer.
    tail: (usize, usize),
}

impl Writer {
    pub fn is_blocked(&self) -> bool {
        !self.unsent.is_empty() || self.has_tail()
    }

    pub fn has_tail(&self) -> bool {
        self.tail.1 > 0
    }

    /// Sends a frame, unless an earlier one is still waiting for room.
    pub fn try_send(&mut self, header: &Header, body: Body<'_>) -> bool {
        if self.is_blocked() {
            return false;
        }
        let parts = match header.kind().is_ok_and(Kind::is_bulk) {
            // Only the empty answer to an empty read comes this way.
            true => [header.as_bytes(), &PADDING, body[0]],
            false => [header.as_bytes(), body[0], body[1]],
        };
        let mut skip = self.write(parts);
        for part in parts {
            self.unsent.extend_from_slice(&part[skip.min(part.len())..]);
            skip = skip.saturating_sub(part.len());
        }
        true
    }

    /// Like `try_send`, but what the socket does not take stays where it is.
    ///
    /// # Safety
    /// `body` stays valid and unchanged until `has_tail` is false.
    pub unsafe fn try_send_bulk(&mut self, header: &Header, body: &[u8]) -> bool {
        if self.is_blocked() {
            return false;
        }
        let mut head = [0; Header::LEN + PADDING.len()];
        head[..Header::LEN].copy_from_slice(header.as_bytes());
        let count = self.write([&head, body, &[]]);
        self.unsent
            .extend_from_slice(&head[count.min(head.len())..]);
        self.set_tail(&body[count.saturating_sub(head.len())..]);
        true
    }

    /// Offers the rest of the last frame again, and says whether any was taken.
    pub fn flush(&mut self) -> bool {
        if !self.is_blocked() {
            return false;
        }
        let (own, tail) = (&self.unsent[self.sent..], self.tail());
        let count = self.write([own, tail, &[]]);
        let from_own = count.min(own.len());
        self.sent += from_own;
        self.set_tail(&tail[count - from_own..]);
        if self.sent == self.unsent.len() {
            self.unsent.clear();
            self.sent = 0;
        }
        count > 0
    }

    /// Copies the tail, so that its owner can have the buffer back.
    pub fn detach(&mut self) {
        self.unsent.extend_from_slice(self.tail());
        self.tail = (0, 0);
    }

    fn tail<'a>(&self) -> &'a [u8] {
        match self.tail {
            (_, 0) => &[],
            // SAFETY: promised by the caller of `try_send_bulk`.
            (address, len) => unsafe {
                slice::from_raw_parts(std::ptr::with_exposed_provenance(address), len)
            },
        }
    }

    fn set_tail(&mut self, tail: &[u8]) {
        self.tail = (tail.as_ptr().expose_provenance(), tail.len());
    }

    /// Returns how many bytes are done with. A broken socket swallows them: the reader reports
    /// it, after the frames that the peer sent first.
    fn write(&self, parts: [&[u8]; 3]) -> usize {
        let all = parts.iter().map(|part| part.len()).sum();
        let Some(socket) = &self.socket else {
            return all;
        };
        let mut no_control = SendAncillaryBuffer::default();
        match rustix::net::sendmsg(
            socket,
            &parts.map(IoSlice::new),
            &mut no_control,
            SendFlags::NOSIGNAL,
        ) {
            Ok(count) => count,
            Err(Errno::AGAIN | Errno::INTR | Errno::NOBUFS | Errno::NOMEM) => 0,
            Err(_) => all,
        }
    }
}
