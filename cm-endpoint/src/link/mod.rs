//! The links under a connection.
//!
//! Most connections have a socket, which is the whole of the TCP link. Shared memory and RDMA are
//! [`DirectLink`]s beside it: they take over the frames, and reach lent memory without its owner.

pub(crate) mod rdma;
pub(crate) mod shm;
pub(crate) mod socket;

use std::fmt;
use std::os::fd::BorrowedFd;
use std::str::FromStr;
use std::sync::Arc;
use std::time::Instant;

use mr_registry::device::Device;
use serde::{Deserialize, Serialize};

pub(crate) use self::shm::Reach;
use crate::frame::{Body, Header};
use crate::lease::{Board, Route};
use crate::{
    ConnectionStats, Error, Lease, Mapping, Outcome, Purpose, Registration, Result, Span,
    Straggler, Transfer,
};

/// The longest message that every link takes.
pub const MESSAGE_LIMIT: usize = 16 * 1024 - Header::LEN;

/// A way of moving bytes to a peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Link {
    /// Shared memory, on one host.
    Shm,
    /// InfiniBand or RoCE.
    Rdma,
    /// TCP.
    Tcp,
}

impl fmt::Display for Link {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Shm => "shm",
            Self::Rdma => "rdma",
            Self::Tcp => "tcp",
        })
    }
}

/// Which link to use.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum LinkChoice {
    /// The first that works of shared memory, RDMA and TCP.
    #[default]
    Auto,
    /// This link, or an error.
    Only(Link),
}

impl From<Link> for LinkChoice {
    fn from(link: Link) -> Self {
        Self::Only(link)
    }
}

impl fmt::Display for LinkChoice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Auto => f.write_str("auto"),
            Self::Only(link) => link.fmt(f),
        }
    }
}

impl LinkChoice {
    pub(crate) const NAMES: &str = "auto, rdma, shm or tcp";
}

impl FromStr for LinkChoice {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        [
            Self::Auto,
            Link::Shm.into(),
            Link::Rdma.into(),
            Link::Tcp.into(),
        ]
        .into_iter()
        .find(|choice| choice.to_string().eq_ignore_ascii_case(text.trim()))
        .ok_or_else(|| Error::Setting {
            name: "the link",
            value: text.into(),
            expected: Self::NAMES.into(),
        })
    }
}

/// Takes what a direct link produces.
pub(crate) trait Sink {
    fn frame(&mut self, header: &Header, body: &[u8]) -> Result<()>;

    /// The link no longer touches the transfer's memory. It clears a notice that it has sent.
    fn finished(&mut self, transfer: Transfer, outcome: Outcome);

    /// The link cannot finish this transfer after all, so it must be served.
    fn returned(&mut self, transfer: Transfer);

    /// Sends a frame on the socket, if there is room.
    fn tunnel(&mut self, header: &Header, body: Body<'_>) -> bool;
}

/// A link that carries frames and reaches a peer's memory by itself.
pub(crate) trait DirectLink: Send {
    /// The longest body of a frame, at least [`MESSAGE_LIMIT`].
    fn max_body(&self) -> usize;

    /// Copies a frame out, unless there is no room just now.
    fn try_send(&mut self, header: &Header, body: Body<'_>) -> bool;

    /// Does a bounded piece of work with no system call, and says whether there was any.
    fn poll(&mut self, sink: &mut dyn Sink) -> Result<bool>;

    /// Becomes readable, once armed, when there is work.
    fn fd(&self) -> BorrowedFd<'_>;

    /// Asks for a wake-up on `fd`. Returns false if there is work already. The caller polls once
    /// more before it sleeps.
    fn arm(&mut self, wants_room: bool) -> bool;

    /// Clears `fd` and runs timers. Returns whether the peer has shown that it lives.
    fn service(&mut self, now: Instant, beat: bool) -> Result<bool>;

    /// When `service` is due, apart from heartbeats.
    fn next_service(&self) -> Option<Instant> {
        None
    }

    /// Where the peer reads the generations of this end's leases.
    fn board(&self) -> Board;

    /// Makes `span` reachable, registering it for this lease if need be.
    fn export(&mut self, span: &mut Span, writable: bool) -> Route;

    /// Takes a checked transfer, or gives it back if it must be served.
    fn start(&mut self, transfer: Transfer) -> Option<Transfer>;

    /// Stops a transfer. It finishes in a later `poll`.
    fn cancel(&mut self, token: u64);

    fn map(&mut self, _lease: &Lease) -> Option<Mapping> {
        None
    }

    /// Makes a lease addressable for `device`, if the link and the device can.
    fn reach(&mut self, _lease: &Lease, _device: &Arc<dyn Device>) -> Option<Reach> {
        None
    }

    /// Takes a `Heartbeat` or `Tunnel` frame from the socket.
    fn socket_frame(&mut self, _: &Header, _body: &[u8], _: &mut dyn Sink) -> Result<()> {
        Ok(())
    }

    /// Whether the link has passed its own part of the proof at set-up.
    fn is_proven(&self) -> bool {
        true
    }

    /// How many frames that `try_send` took are not yet on their way, bulk bytes apart.
    fn held_control_frames(&self) -> u64 {
        0
    }

    fn is_transferring(&self) -> bool {
        false
    }

    fn is_slow_to_register(&self, _span: &Span, _purpose: Purpose) -> bool {
        false
    }

    /// As [`Connection::registration`](crate::Connection::registration).
    fn registration(&mut self, _span: &Span, _purpose: Purpose) -> Option<Registration> {
        None
    }

    /// Whether frames travel on the socket just now.
    fn is_tunnelling(&self) -> bool {
        false
    }

    fn count(&self, _counters: &mut ConnectionStats) {}

    /// Ends the link. Afterwards only a straggler can touch this process's memory.
    fn retire(self: Box<Self>) -> Option<Straggler>;
}
