//! Lending, reading and writing with no `unsafe`: the connection owns each buffer meanwhile.

use std::io;

use mr_registry::Buffer;

use super::Connection;
use crate::frame::Kind;
use crate::transfer::Direction;
use crate::{Error, Lease, Piece, Result, Rights, Span, Transfer};

/// A call that did nothing, with the buffer that it was given.
#[derive(Debug, thiserror::Error)]
#[error("{error}")]
#[non_exhaustive]
pub struct Refused {
    /// Why.
    pub error: Error,
    /// The buffer, untouched.
    pub buffer: Buffer,
}

impl From<Refused> for Error {
    fn from(refused: Refused) -> Self {
        refused.error
    }
}

impl Connection {
    /// Lends `buffer` to the peer, which gets the lease and `message` in
    /// [`Event::Lent`](crate::Event::Lent). The buffer comes back in
    /// [`Event::Returned`](crate::Event::Returned) once the peer has released it. The result is
    /// only for [`revoke`](Self::revoke).
    ///
    /// ```compile_fail,E0382
    /// # use cm_endpoint::*;
    /// fn race(connection: &mut Connection, mut buffer: mr_registry::Buffer) {
    ///     let _ = connection.lend_buffer(0, buffer, Rights::Read, b"");
    ///     buffer.as_mut_slice().unwrap()[0] = 1;
    /// }
    /// ```
    ///
    /// # Errors
    /// If the connection has ended, if `rights` allow writing to a read-only buffer, or if
    /// `message` comes within 128 bytes of [`message_limit`](Self::message_limit).
    pub fn lend_buffer(
        &mut self,
        token: u64,
        buffer: Buffer,
        rights: Rights,
        message: &[u8],
    ) -> Result<Lease, Refused> {
        let checked = self
            .check_message(message.len(), self.message_limit() - Lease::ENCODED_LIMIT)
            .and_then(|()| check_buffer(&buffer, rights != Rights::Read));
        if let Err(error) = checked {
            return Err(Refused { error, buffer });
        }
        // SAFETY: the connection keeps the buffer until the peer has released the lease or has left.
        let lease = unsafe { self.lend(token, Span::of(&buffer), rights) };
        let (state, link) = (&mut self.protocol.state, &mut *self.link);
        state.buffers.lend(token, buffer, &lease);
        state.stats.count_message(message.len());
        (state.backlog).send_lease(link, (Kind::Lent, 0, 0), &lease, message);
        Ok(lease)
    }

    /// Reads `pieces` of a lease from [`Event::Lent`](crate::Event::Lent) into `buffer`, which
    /// comes back in [`Event::Transferred`](crate::Event::Transferred).
    ///
    /// # Errors
    /// If the connection has ended, the lease is not held, a piece is out of range, or the buffer
    /// is read-only.
    pub fn read_into(
        &mut self,
        token: u64,
        lease: &Lease,
        buffer: Buffer,
        pieces: &[Piece],
    ) -> Result<(), Refused> {
        let transfer = Transfer::read(token, lease, Span::of(&buffer), pieces);
        self.start_with(transfer, buffer)
    }

    /// Writes `pieces` of `buffer` into a lease from [`Event::Lent`](crate::Event::Lent). The
    /// buffer comes back in [`Event::Transferred`](crate::Event::Transferred).
    ///
    /// # Errors
    /// If the connection has ended, the lease is not held or is read-only, or a piece is out of
    /// range.
    pub fn write_from(
        &mut self,
        token: u64,
        lease: &Lease,
        buffer: Buffer,
        pieces: &[Piece],
    ) -> Result<(), Refused> {
        let transfer = Transfer::write(token, lease, Span::of(&buffer), pieces);
        self.start_with(transfer, buffer)
    }

    /// Once the connection has ended, gives back the buffers that it still owns, with their tokens.
    ///
    /// A buffer that a peer on this host may be writing stays until that peer has exited or has
    /// ended its side, so a later call can return more.
    pub fn reclaim(&mut self) -> Vec<(u64, Buffer)> {
        match self.failure {
            Some(_) => self.protocol.state.buffers.reclaim(),
            None => Vec::new(),
        }
    }

    fn start_with(&mut self, mut transfer: Transfer, buffer: Buffer) -> Result<(), Refused> {
        if let Err(error) = self.admit(&transfer, &buffer) {
            return Err(Refused { error, buffer });
        }
        let buffers = &mut self.protocol.state.buffers;
        transfer.held = Some(buffers.start(transfer.token, buffer, &transfer.lease));
        // As `start` requires, the connection keeps the buffer, and holds back the release, until
        // the transfer or the link has ended.
        self.protocol.start(&mut *self.link, transfer);
        Ok(())
    }

    fn admit(&self, transfer: &Transfer, buffer: &Buffer) -> Result<()> {
        self.check_open()?;
        if !self.protocol.state.buffers.is_borrowed(&transfer.lease) {
            return Err(Error::NotLent);
        }
        check_buffer(buffer, transfer.direction == Direction::Read)?;
        transfer.check()
    }
}

fn check_buffer(buffer: &Buffer, is_written: bool) -> Result<()> {
    if is_written && !buffer.is_writable() {
        return Err(Error::ReadOnlyBuffer);
    }
    // A forked child does not own what is in its parent's pool.
    match buffer.region().check_host_access() {
        Err(error @ mr_registry::Error::Forked) => {
            Err(Error::system("use a buffer")(io::Error::other(error)))
        }
        _ => Ok(()),
    }
}
