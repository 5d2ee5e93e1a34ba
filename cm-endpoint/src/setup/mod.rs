//! Connections in the making.

mod channel;
mod handshake;
mod negotiate;
mod offer;
mod proof;
mod reactor;
mod session;
mod stream;

use std::fmt;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll, Waker};

use rustix::event::epoll::EventFlags;
use rustix::io::Errno;
use rustix::net::sockopt;

pub use self::channel::Channel;
pub(crate) use self::negotiate::Wish;
pub use self::offer::Offer;
pub(crate) use self::proof::prove;
pub(crate) use self::reactor::{Reactor, sleep_until_readable};
pub(crate) use self::session::{Attempt, Introduction, Role, Session, Setback};
pub(crate) use self::stream::{Stream, Wire};
use crate::endpoint::{SOCKET_FLAGS, tcp_socket};
use crate::{Connection, Endpoint, Error, Result};

type Steps = Pin<Box<dyn Future<Output = Result<Connection>> + Send>>;

/// A connection that is being made. Each stage must end within the peer timeout.
///
/// Either [`wait`](Self::wait), or call [`progress`](Self::progress) once and then whenever the
/// descriptor is readable. Dropping it hangs up.
pub struct Setup {
    steps: Option<Steps>,
    reactor: Arc<Reactor>,
    authenticated: Arc<AtomicBool>,
    remote: Option<SocketAddr>,
}

impl Setup {
    /// Takes the steps that need no waiting.
    ///
    /// # Errors
    /// Why no connection was made. After it has returned `Ready` once, [`Error::Closed`].
    pub fn progress(&mut self) -> Poll<Result<Connection>> {
        let Some(steps) = &mut self.steps else {
            return Poll::Ready(Err(Error::Closed));
        };
        let result = steps.as_mut().poll(&mut Context::from_waker(Waker::noop()));
        if result.is_ready() {
            self.steps = None;
        }
        result
    }

    /// Blocks until the connection is made.
    ///
    /// # Errors
    /// Why it was not.
    pub fn wait(mut self) -> Result<Connection> {
        loop {
            match self.progress() {
                Poll::Ready(result) => return result,
                Poll::Pending => sleep_until_readable(self.as_fd(), None),
            }
        }
    }

    /// Whether the peer has proved that it holds the key.
    pub fn is_authenticated(&self) -> bool {
        self.authenticated.load(Ordering::Relaxed)
    }

    /// The other end of the TCP socket.
    pub fn peer_address(&self) -> Option<SocketAddr> {
        self.remote
    }

    /// With a `target`, the wire is a socket that has yet to be connected to it.
    fn start(
        endpoint: Endpoint,
        reactor: Arc<Reactor>,
        wire: Wire,
        role: Role,
        target: Option<SocketAddr>,
        wish: Wish,
    ) -> Result<Self> {
        let authenticated = Arc::new(AtomicBool::new(false));
        let stream = Stream::new(wire, reactor.clone(), endpoint.config().peer_timeout);
        let remote = target.or_else(|| peer_address(stream.fd()));
        if let (Wire::Socket(socket), Some(_)) = (&stream.wire, remote) {
            crate::link::socket::tune(socket).map_err(Error::system("set up a socket"))?;
        }
        let flag = authenticated.clone();
        let steps = Box::pin(async move {
            if let Some(address) = target {
                connect(&stream, address).await?;
            }
            negotiate::negotiate(endpoint, stream, role, target, wish, flag).await
        });
        Ok(Self {
            steps: Some(steps),
            reactor,
            authenticated,
            remote,
        })
    }
}

impl AsFd for Setup {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.reactor.as_fd()
    }
}

impl fmt::Debug for Setup {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Setup")
            .field("remote", &self.remote)
            .finish_non_exhaustive()
    }
}

pub(crate) fn dial(endpoint: Endpoint, address: SocketAddr, wish: Wish) -> Result<Setup> {
    let socket = tcp_socket(address).map_err(Error::system("make a socket"))?;
    // Lets a listener bind the port that this socket happens to get, once it has closed.
    sockopt::set_socket_reuseaddr(&socket, true).map_err(Error::system("make a socket"))?;
    Setup::start(
        endpoint,
        new_reactor()?,
        Wire::Socket(socket),
        Role::Dialer,
        Some(address),
        wish,
    )
}

/// Starts a set-up over a wire that leads to the peer already.
pub(crate) fn over(endpoint: Endpoint, wire: Wire, role: Role) -> Result<Setup> {
    Setup::start(
        endpoint,
        new_reactor()?,
        wire,
        role,
        None,
        Wish::AnyConnection,
    )
}

/// Takes the next caller last, so that it goes on waiting if descriptors are short.
pub(crate) fn accept(endpoint: &Endpoint, listener: &OwnedFd) -> Result<Option<Setup>> {
    let reactor = new_reactor()?;
    let wire = match rustix::net::accept_with(listener, SOCKET_FLAGS) {
        Ok(socket) => Wire::Socket(socket),
        Err(Errno::AGAIN | Errno::INTR | Errno::CONNABORTED) => return Ok(None),
        Err(errno) => return Err(Error::system("accept a connection")(errno)),
    };
    let (role, wish) = (Role::Acceptor, Wish::AnyConnection);
    Setup::start(endpoint.clone(), reactor, wire, role, None, wish).map(Some)
}

fn new_reactor() -> Result<Arc<Reactor>> {
    let reactor = Reactor::new().map_err(Error::system("start a connection"))?;
    Ok(Arc::new(reactor))
}

/// `None` unless `fd` is a connected IP socket.
fn peer_address(fd: BorrowedFd<'_>) -> Option<SocketAddr> {
    rustix::net::getpeername(fd).ok()??.try_into().ok()
}

async fn connect(stream: &Stream, address: SocketAddr) -> Result<()> {
    let unreachable = |errno: Errno| Error::Unreachable {
        address,
        cause: Arc::new(errno.into()),
    };
    loop {
        match rustix::net::connect(stream.fd(), &address) {
            Ok(()) | Err(Errno::ISCONN) => break,
            Err(Errno::INPROGRESS | Errno::ALREADY | Errno::INTR) => {
                stream
                    .wait(EventFlags::OUT)
                    .await
                    .map_err(|_| unreachable(Errno::TIMEDOUT))?;
            }
            Err(errno) => return Err(unreachable(errno)),
        }
    }
    // Dialling a local port on which nobody listens yet can connect the socket to itself.
    let own = rustix::net::getsockname(stream.fd()).map_err(unreachable)?;
    if SocketAddr::try_from(own) == Ok(address) {
        Err(unreachable(Errno::CONNREFUSED))
    } else {
        Ok(())
    }
}
