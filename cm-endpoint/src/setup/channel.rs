//! A user's own socket, as the way to a peer.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::net::{SocketType, sockopt};

use crate::handshake::OutOfBand;
use crate::{Error, Result};

/// A bootstrap, or out-of-band, socket: a connected stream socket that carries the handshake, in
/// place of a listener and a dial.
///
/// For a channel that is not a socket, such as calls of an RPC framework, pass one end of a
/// [`UnixStream::pair`](std::os::unix::net::UnixStream::pair) and relay the bytes of the other.
#[doc(alias("bootstrap socket", "out-of-band socket"))]
#[derive(Debug)]
pub struct Channel {
    socket: OwnedFd,
    is_given: bool,
}

impl Channel {
    /// The connection keeps the socket, so every link is possible, TCP included.
    ///
    /// # Errors
    /// If it is not a stream socket.
    pub fn given(socket: impl Into<OwnedFd>) -> Result<Self> {
        let socket = socket.into();
        check(socket.as_fd())?;
        rustix::io::ioctl_fionbio(&socket, true).map_err(Error::system("set up a socket"))?;
        Ok(Self {
            socket,
            is_given: true,
        })
    }

    /// Only the set-up uses the socket, and nothing else may meanwhile. Once it has succeeded, the
    /// socket is as it was, with no byte left over. The link is shared memory or RDMA.
    ///
    /// # Errors
    /// If it is not a stream socket, or the process is out of descriptors.
    pub fn borrowed(socket: &impl AsFd) -> Result<Self> {
        check(socket.as_fd())?;
        let socket = socket.as_fd().try_clone_to_owned();
        Ok(Self {
            socket: socket.map_err(Error::system("borrow a socket"))?,
            is_given: false,
        })
    }

    pub(crate) fn into_oob(self) -> OutOfBand {
        match self.is_given {
            true => OutOfBand::Socket(self.socket),
            false => OutOfBand::Borrowed(self.socket),
        }
    }
}

fn check(socket: BorrowedFd<'_>) -> Result<()> {
    if sockopt::socket_type(socket) == Ok(SocketType::STREAM) {
        return Ok(());
    }
    let cause = io::Error::new(io::ErrorKind::InvalidInput, "it is not a stream socket");
    Err(Error::system("use the channel")(cause))
}
