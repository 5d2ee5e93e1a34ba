//! How an endpoint is found on its own host: by an abstract Unix socket, which leaves no file behind.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::{fs, io};

use rustix::net::{AddressFamily, SocketAddrUnix, SocketType};

use crate::fork::CloseOnFork;
use crate::link::SOCKET_FLAGS;
use crate::{Endpoint, Error, Incarnation, Result, Setup};

const PREFIX: &str = "tensorverbs-endpoint-";
const SOCKETS: &str = "/proc/net/unix";

/// A caller names the incarnation in its proof, so whoever binds another name cannot pass that on.
pub(super) fn address_of(incarnation: Incarnation) -> rustix::io::Result<SocketAddrUnix> {
    SocketAddrUnix::new_abstract_name(format!("{PREFIX}{incarnation}").as_bytes())
}

pub(super) fn socket() -> rustix::io::Result<OwnedFd> {
    rustix::net::socket_with(AddressFamily::UNIX, SocketType::STREAM, SOCKET_FLAGS, None)
}

/// rustix's own call takes the id for nonzero, which it is not from another namespace.
pub(super) fn process_behind(socket: BorrowedFd<'_>) -> Option<u32> {
    let mut peer = libc::ucred {
        pid: 0,
        uid: 0,
        gid: 0,
    };
    let (fd, mut len) = (socket.as_raw_fd(), size_of_val(&peer) as libc::socklen_t);
    let room = (&raw mut peer).cast();
    // SAFETY: the room has this length. A failure leaves it as it is.
    unsafe { libc::getsockopt(fd, libc::SOL_SOCKET, libc::SO_PEERCRED, room, &mut len) };
    u32::try_from(peer.pid).ok().filter(|&id| id != 0)
}

/// Those in this network namespace that have a [`LocalListener`], whatever their keys.
///
/// # Errors
/// If `/proc` is not there.
pub fn endpoints_on_this_host() -> Result<Vec<Incarnation>> {
    let sockets = fs::read(SOCKETS).map_err(Error::system("read /proc/net/unix"))?;
    Ok(endpoints_in(&String::from_utf8_lossy(&sockets)))
}

fn endpoints_in(sockets: &str) -> Vec<Incarnation> {
    let endpoint = |line: &str| {
        let digits = line.rsplit_once(" @")?.1.strip_prefix(PREFIX)?;
        u64::from_str_radix(digits, 16).ok().map(Incarnation)
    };
    let mut found = Vec::from_iter(sockets.lines().filter_map(endpoint));
    // Accepted sockets show their listener's name.
    found.sort();
    found.dedup();
    found
}

/// Takes the inquiries of this host's processes. Its descriptor is readable when one has called.
#[derive(Debug)]
pub struct LocalListener {
    endpoint: Endpoint,
    _close_on_fork: CloseOnFork,
    socket: OwnedFd,
}

impl Endpoint {
    /// Puts this endpoint among the [`endpoints_on_this_host`], until the listener is dropped.
    ///
    /// # Errors
    /// If it is there already, or no Unix socket can be had.
    pub fn listen_locally(&self) -> Result<LocalListener> {
        let bind = || -> io::Result<_> {
            let socket = socket()?;
            rustix::net::bind(&socket, &address_of(self.incarnation())?)?;
            rustix::net::listen(&socket, i32::MAX)?;
            Ok(socket)
        };
        let socket = bind().map_err(Error::system("listen on a Unix socket"))?;
        Ok(LocalListener {
            endpoint: self.clone(),
            // SAFETY: the field is dropped before the socket's.
            _close_on_fork: unsafe { CloseOnFork::new(socket.as_fd()) },
            socket,
        })
    }
}

impl LocalListener {
    /// As [`Listener::try_accept`](crate::Listener::try_accept).
    ///
    /// # Errors
    /// If the process is out of descriptors.
    pub fn try_accept(&self) -> Result<Option<Setup>> {
        self.endpoint.try_accept(self.socket.as_fd())
    }

    /// Refuses callers from now on, even while another thread is polling.
    pub fn close(&self) {
        // It fails only if the listener is closed already.
        let _ = rustix::net::shutdown(&self.socket, rustix::net::Shutdown::Both);
    }
}

impl AsFd for LocalListener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_endpoint_is_found_once_among_other_sockets() {
        let sockets = "\
            Num       RefCount Protocol Flags    Type St Inode Path\n\
            0: 00000002 00000000 00010000 0001 01 11 @tensorverbs-endpoint-00000000000000ff\n\
            0: 00000002 00000000 00010000 0005 01 12 @tensorverbs-0123456789abcdef\n\
            0: 00000002 00000000 00010000 0001 01 13 @tensorverbs-endpoint-none\n\
            0: 00000003 00000000 00000000 0001 03 14\n\
            0: 00000003 00000000 00000000 0001 03 15 @tensorverbs-endpoint-00000000000000ff\n";
        assert_eq!(endpoints_in(sockets), [Incarnation(255)]);
    }
}
