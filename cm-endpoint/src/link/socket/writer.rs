//! The frames that go out.

use std::io::IoSlice;
use std::os::fd::OwnedFd;
use std::slice;
use std::sync::Arc;

use rustix::io::Errno;
use rustix::net::{SendAncillaryBuffer, SendFlags};
use zerocopy::IntoBytes;

use super::PADDING;
use super::pages::Pipe;
use crate::frame::{Body, Header, Kind};

#[derive(Default)]
pub(crate) struct Writer {
    socket: Option<Arc<OwnedFd>>,
    /// What the socket has yet to take of the last frame: the pipe's pages, `unsent[sent..]`, and
    /// then `tail`.
    pipe: Option<Pipe>,
    unsent: Vec<u8>,
    sent: usize,
    /// The address and length of bulk bytes that are still in their owner's buffer.
    tail: (usize, usize),
    /// Whether the last frame was the connection's own, and not bulk bytes or a heartbeat.
    is_control: bool,
    /// Whether the tail may go through the pipe.
    is_by_pages: bool,
    /// Whether the system has refused to send pages.
    only_copies: bool,
}

impl Writer {
    pub(super) fn new(socket: Arc<OwnedFd>) -> Self {
        Self {
            socket: Some(socket),
            ..Self::default()
        }
    }

    pub fn is_blocked(&self) -> bool {
        !self.unsent.is_empty() || self.has_tail() || self.holds_pages()
    }

    pub fn holds_control_frame(&self) -> bool {
        self.is_control && self.is_blocked()
    }

    fn holds_pages(&self) -> bool {
        self.pipe.as_ref().is_some_and(|pipe| !pipe.is_empty())
    }

    /// Prepares to send a [`Kind::ReadPages`] with no copy, and says whether it can.
    pub fn can_send_pages(&mut self) -> bool {
        if self.pipe.is_none() && !self.only_copies {
            match Pipe::new() {
                Ok(pipe) => self.pipe = pipe,
                Err(errno) => self.give_up_pages(errno),
            }
        }
        self.pipe.is_some()
    }

    /// Leaves the pipe to another connection, unless it is in use.
    pub fn rest(&mut self) {
        if !self.is_blocked() {
            self.pipe = None;
        }
    }

    /// The pipe is only ever filled while nothing is unsent, so its pages go first.
    fn give_up_pages(&mut self, errno: Errno) {
        tracing::debug!(%errno, "cannot give a socket pages; copying from now on");
        let mut held = Vec::new();
        if let Some(Err(errno)) = self.pipe.take().map(|pipe| pipe.empty_into(&mut held)) {
            tracing::warn!(%errno, "part of a frame is lost, which ends the connection");
            if let Some(socket) = self.socket.take() {
                let _ = rustix::net::shutdown(&socket, rustix::net::Shutdown::Both);
            }
        }
        self.unsent.splice(self.sent..self.sent, held);
        self.only_copies = true;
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
        let is_bulk_inside = || Header::split(body[0]).is_ok_and(|(it, _)| it.carries_bulk());
        self.is_control = match header.kind() {
            Ok(Kind::Heartbeat) => false,
            Ok(Kind::Tunnel) => !is_bulk_inside(),
            _ => true,
        };
        let mut skip = self.write(parts, SendFlags::empty());
        for part in parts {
            self.unsent.extend_from_slice(&part[skip.min(part.len())..]);
            skip = skip.saturating_sub(part.len());
        }
        true
    }

    /// Like `try_send`, but what the socket does not take stays where it is.
    ///
    /// # Safety
    /// `body` stays valid and unchanged until `has_tail` is false. Of a [`Kind::ReadPages`], the peer
    /// may get later changes too.
    pub unsafe fn try_send_bulk(&mut self, header: &Header, body: &[u8]) -> bool {
        if self.is_blocked() {
            return false;
        }
        self.is_control = false;
        let mut head = [0; Header::LEN + PADDING.len()];
        head[..Header::LEN].copy_from_slice(header.as_bytes());
        self.is_by_pages = header.kind().is_ok_and(|kind| kind == Kind::ReadPages);
        let count = match self.is_by_pages {
            true => self.write([&head, &[], &[]], SendFlags::MORE),
            false => self.write([&head, body, &[]], SendFlags::empty()),
        };
        self.unsent
            .extend_from_slice(&head[count.min(head.len())..]);
        self.set_tail(&body[count.saturating_sub(head.len())..]);
        self.send_pages();
        true
    }

    /// Moves pages until the socket is full, and says whether any moved.
    fn send_pages(&mut self) -> bool {
        let mut has_moved = false;
        loop {
            let (tail, is_next) = (self.tail(), self.is_by_pages && self.unsent.is_empty());
            let (Some(pipe), Some(socket)) = (&mut self.pipe, &self.socket) else {
                return has_moved;
            };
            let moved = match pipe.is_empty() {
                false => pipe.drain_into(socket),
                true if tail.is_empty() || !is_next => return has_moved,
                true => pipe.fill(tail).map(|count| self.set_tail(&tail[count..])),
            };
            match moved {
                Ok(()) => has_moved = true,
                Err(Errno::AGAIN | Errno::INTR) if self.holds_pages() => return has_moved,
                Err(errno) => self.give_up_pages(errno),
            }
        }
    }

    /// Offers the rest of the last frame again, and says whether any was taken.
    pub fn flush(&mut self) -> bool {
        if !self.is_blocked() {
            return false;
        }
        let has_moved = self.send_pages();
        if self.holds_pages() || !self.is_blocked() {
            return has_moved;
        }
        let (own, tail) = (&self.unsent[self.sent..], self.tail());
        let count = self.write([own, tail, &[]], SendFlags::empty());
        let from_own = count.min(own.len());
        self.sent += from_own;
        self.set_tail(&tail[count - from_own..]);
        if self.sent == self.unsent.len() {
            self.unsent.clear();
            self.sent = 0;
        }
        has_moved || count > 0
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
    fn write(&self, parts: [&[u8]; 3], flags: SendFlags) -> usize {
        let all = parts.iter().map(|part| part.len()).sum();
        let Some(socket) = &self.socket else {
            return all;
        };
        let mut no_control = SendAncillaryBuffer::default();
        match rustix::net::sendmsg(
            socket,
            &parts.map(IoSlice::new),
            &mut no_control,
            flags | SendFlags::NOSIGNAL,
        ) {
            Ok(count) => count,
            Err(Errno::AGAIN | Errno::INTR | Errno::NOBUFS | Errno::NOMEM) => 0,
            Err(_) => all,
        }
    }
}
