//! Frames over a stream socket. Bulk bytes go straight between the socket and their buffer.

mod pages;
mod reader;
mod writer;

use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::Arc;

pub(crate) use self::reader::{Reader, Receiver};
pub(crate) use self::writer::Writer;
use crate::copy::CACHE_LINE;
use crate::frame::Header;

/// The longest body that is not bulk. Below it, a copy costs less than a round trip.
pub(crate) const MAX_BODY: usize = 66 * 1024;
/// The longest bulk body. It bounds what a cancellation must copy to keep the stream whole.
pub(crate) const MAX_BULK: usize = 1 << 20;
/// Follows a bulk frame's header. The kernel often starts a frame on a new page, and without this
/// its body would be 8 bytes ahead of `malloc`'s memory, which is [slow to copy](crate::copy).
const PADDING: [u8; CACHE_LINE - Header::LEN] = [0; _];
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
    (Reader::new(socket.clone()), Writer::new(socket))
}
