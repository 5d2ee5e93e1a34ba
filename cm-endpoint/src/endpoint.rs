//! This process as its peers know it: where connections are dialled and accepted.

use std::fmt;
use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use parking_lot::Mutex;
use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketFlags, SocketType, sockopt};
use serde::{Deserialize, Serialize};

use crate::fork::Withheld;
use crate::link::rdma::Nics;
use crate::setup::{self, Attempt, Role, Setback, Wish};
use crate::standing::Standings;
use crate::{Channel, Config, Connection, Error, Link, LinkChoice, Offer, Result, Setup};

pub(crate) const SOCKET_FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

/// A random number that tells one life of an endpoint from the next at the same address.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Incarnation(u64);

impl fmt::Display for Incarnation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}", self.0)
    }
}

/// The other end of a connection.
#[derive(Clone, Debug)]
pub struct PeerInfo {
    pub(crate) incarnation: Incarnation,
    pub(crate) address: Option<SocketAddr>,
    pub(crate) route: Option<SocketAddr>,
    pub(crate) same_host: bool,
}

impl PeerInfo {
    /// Which life of the peer this is.
    pub fn incarnation(&self) -> Incarnation {
        self.incarnation
    }

    /// Where the peer accepts connections, if it does.
    pub fn address(&self) -> Option<SocketAddr> {
        self.address
    }

    /// This end of the socket to the peer: an address at which the peer can reach this host.
    pub fn local_address(&self) -> Option<SocketAddr> {
        self.route
    }

    /// Whether the peer runs under the same kernel, and so competes for the same cores.
    pub fn is_on_this_host(&self) -> bool {
        self.same_host
    }
}

struct Shared {
    config: Config,
    incarnation: Incarnation,
    host: [u8; 32],
    address: Mutex<Option<SocketAddr>>,
    nics: OnceLock<Arc<Nics>>,
    standings: Standings,
}

/// Makes connections. Clones share one identity, and one protection domain for each NIC.
#[derive(Clone)]
pub struct Endpoint(Arc<Shared>);

impl Endpoint {
    /// Makes an endpoint with a new incarnation. NICs are opened when first needed.
    ///
    /// # Errors
    /// If a setting is out of range, or the system gives no random numbers.
    pub fn new(config: Config) -> Result<Self> {
        config.rdma.check()?;
        let random = crate::secret::random().map_err(Error::system("get random bytes"))?;
        let incarnation = Incarnation(u64::from_le_bytes(random));
        // Where the boot id is hidden every host looks alike, and trying shared memory settles it.
        let boot = std::fs::read("/proc/sys/kernel/random/boot_id").unwrap_or_default();
        Ok(Self(Arc::new(Shared {
            config,
            incarnation,
            host: blake3::hash(&boot).into(),
            address: Mutex::new(None),
            nics: OnceLock::new(),
            standings: Standings::new(incarnation),
        })))
    }

    /// This endpoint's incarnation.
    pub fn incarnation(&self) -> Incarnation {
        self.0.incarnation
    }

    /// The NUMA node of the first NIC that this endpoint may use, where pool memory is best kept.
    /// `None` if there is no such NIC, or if the system names no node for it.
    pub fn numa_node(&self) -> Option<u32> {
        match self.config().link {
            LinkChoice::Auto | LinkChoice::Only(Link::Rdma) => self.nics().ok()?.numa_node(),
            LinkChoice::Only(_) => None,
        }
    }

    /// The index of the GID that this endpoint would use on a port, or why it cannot use the
    /// port. `None` if it leaves the port out.
    pub fn gid_index_on(&self, device: &str, port: u8) -> Option<Result<u8, String>> {
        self.nics().ok()?.gid_index_on(device, port)
    }

    /// For `tensorverbs doctor`: has every peer take this new endpoint for one on another host.
    #[doc(hidden)]
    #[must_use]
    pub fn on_a_host_of_its_own(mut self) -> Self {
        let shared = Arc::get_mut(&mut self.0).expect("the endpoint is new");
        shared.host = blake3::hash(&shared.incarnation.0.to_le_bytes()).into();
        self
    }

    /// Listens on `address`, and tells later peers so. Port 0 picks a free port.
    ///
    /// # Errors
    /// [`Error::Listen`] if the address is taken or is not this host's.
    pub fn listen(&self, address: SocketAddr) -> Result<Listener> {
        let bind = || -> io::Result<_> {
            let socket = tcp_socket(address)?;
            sockopt::set_socket_reuseaddr(&socket, true)?;
            rustix::net::bind(&socket, &address)?;
            rustix::net::listen(&socket, i32::MAX)?;
            Ok((
                SocketAddr::try_from(rustix::net::getsockname(&socket)?)?,
                socket,
            ))
        };
        let (address, socket) = bind().map_err(|cause| Error::Listen {
            address,
            cause: cause.into(),
        })?;
        self.advertise(address);
        Ok(Listener {
            endpoint: self.clone(),
            // SAFETY: the field is dropped before the socket's.
            _withheld: unsafe { Withheld::new(socket.as_fd()) },
            socket,
            address,
        })
    }

    /// Tells later peers to reach this endpoint at `address`. If its IP address is unspecified,
    /// each uses the one that it sees the connection come from.
    pub fn advertise(&self, address: SocketAddr) {
        *self.0.address.lock() = Some(address);
    }

    /// Starts to connect to whoever listens at `address`.
    ///
    /// # Errors
    /// If the process is out of descriptors.
    pub fn dial(&self, address: SocketAddr) -> Result<Setup> {
        setup::dial(self.clone(), address, Wish::AnyConnection)
    }

    /// Like [`dial`](Self::dial), for callers that keep one connection for each peer.
    ///
    /// The set-up fails with [`Error::Duplicate`] if there is a connection already, or if the peer
    /// wins a race to make one: expect that one from the listener. It fails with
    /// [`Error::Restarted`] if someone other than the `expected` incarnation answers.
    ///
    /// # Errors
    /// If the process is out of descriptors.
    pub fn dial_once(&self, address: SocketAddr, expected: Option<Incarnation>) -> Result<Setup> {
        setup::dial(self.clone(), address, Wish::OnlyConnection(expected))
    }

    /// Starts to connect over a channel of the caller's, whose other end goes to
    /// [`accept_over`](Self::accept_over).
    ///
    /// # Errors
    /// If the process is out of descriptors.
    pub fn dial_over(&self, channel: Channel) -> Result<Setup> {
        setup::over(self.clone(), channel.into_wire(), Role::Dialer)
    }

    /// The other side of [`dial_over`](Self::dial_over).
    ///
    /// # Errors
    /// If the process is out of descriptors.
    pub fn accept_over(&self, channel: Channel) -> Result<Setup> {
        setup::over(self.clone(), channel.into_wire(), Role::Acceptor)
    }

    /// Opens a queue pair on the first active port, to connect with no socket and no rdma_cm.
    ///
    /// # Errors
    /// [`Error::NoLink`] if no port can be used.
    pub fn offer(&self) -> Result<Offer> {
        Offer::new(self.clone())
    }

    pub(crate) fn config(&self) -> &Config {
        &self.0.config
    }

    pub(crate) fn host(&self) -> [u8; 32] {
        self.0.host
    }

    pub(crate) fn address(&self) -> Option<SocketAddr> {
        *self.0.address.lock()
    }

    /// A failure is not remembered, since it may come of a passing shortage.
    pub(crate) fn nics(&self) -> Attempt<Arc<Nics>> {
        if let Some(nics) = self.0.nics.get() {
            return Ok(nics.clone());
        }
        check_spare_descriptors()?;
        let nics = Nics::open(&self.0.config.rdma)?.first_of(&self.0.config.nic_ranking);
        Ok(self.0.nics.get_or_init(|| Arc::new(nics)).clone())
    }

    pub(crate) fn standings(&self) -> &Standings {
        &self.0.standings
    }
}

impl fmt::Debug for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Endpoint")
            .field("incarnation", &self.0.incarnation)
            .finish_non_exhaustive()
    }
}

/// A process remembers a failure to load libibverbs or its providers, so a shortage must not cause one.
fn check_spare_descriptors() -> Attempt<()> {
    const NEEDED: usize = 8;
    let open = |_| rustix::event::eventfd(0, rustix::event::EventfdFlags::CLOEXEC);
    match (0..NEEDED).map(open).collect::<Result<Vec<_>, _>>() {
        Err(errno @ Errno::MFILE) => Err(Setback::Unusable(errno.to_string())),
        _ => Ok(()),
    }
}

pub(crate) fn tcp_socket(address: SocketAddr) -> io::Result<OwnedFd> {
    let family = if address.is_ipv4() {
        AddressFamily::INET
    } else {
        AddressFamily::INET6
    };
    Ok(rustix::net::socket_with(
        family,
        SocketType::STREAM,
        SOCKET_FLAGS,
        None,
    )?)
}

/// A listening socket. Its descriptor is readable when someone has dialled.
#[derive(Debug)]
pub struct Listener {
    endpoint: Endpoint,
    _withheld: Withheld,
    socket: OwnedFd,
    address: SocketAddr,
}

impl Listener {
    /// The address that it is bound to.
    pub fn local_address(&self) -> SocketAddr {
        self.address
    }

    /// Starts the set-up for the next caller, if one is waiting. The caller may be a stranger.
    ///
    /// # Errors
    /// If the process is out of descriptors.
    pub fn try_accept(&self) -> Result<Option<Setup>> {
        setup::accept(&self.endpoint, &self.socket)
    }

    /// Refuses callers from now on and frees the port, even while another thread is polling.
    pub fn close(&self) {
        // It fails only if the listener is closed already.
        let _ = rustix::net::shutdown(&self.socket, rustix::net::Shutdown::Both);
    }

    /// Waits for one caller and sets up its connection, or returns `None` at `deadline`. A server
    /// uses [`try_accept`](Self::try_accept) instead, so that a silent caller holds up no other.
    ///
    /// # Errors
    /// Why that caller's set-up failed.
    pub fn accept(&self, deadline: Instant) -> Result<Option<Connection>> {
        while Instant::now() < deadline {
            if let Some(setup) = self.try_accept()? {
                return setup.wait().map(Some);
            }
            setup::sleep_until_readable(self.as_fd(), Some(deadline));
        }
        Ok(None)
    }
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
