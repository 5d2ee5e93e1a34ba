//! The handle to another node.

use std::fmt;
use std::net::SocketAddr;

use cm_endpoint::Incarnation;
use serde::{Deserialize, Serialize};

/// One life of a node. It can be sent to other processes, and needs no connection: one is made on
/// first use.
///
/// If the node restarts at the same address, operations on the old handle fail with
/// [`Restarted`](cm_endpoint::Error::Restarted). Two handles are equal if they name the same life.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Peer {
    pub(crate) incarnation: Incarnation,
    pub(crate) address: Option<SocketAddr>,
}

impl Peer {
    /// Which life of the node this is.
    pub fn incarnation(&self) -> Incarnation {
        self.incarnation
    }

    /// Where the node accepts connections, if it does.
    pub fn address(&self) -> Option<SocketAddr> {
        self.address
    }

    /// The handle that `teller` has passed on, with an address that serves here. A node that the teller
    /// reaches by loopback is on the teller's host.
    #[must_use]
    pub fn told_by(self, teller: Self) -> Self {
        let is_local = |it: SocketAddr| it.ip().is_loopback() || it.ip().is_unspecified();
        match self.address.zip(teller.address) {
            _ if self == teller => teller,
            Some((own, host)) if is_local(own) && !is_local(host) => {
                self.with_address((host.ip(), own.port()).into())
            }
            _ => self,
        }
    }

    /// The same node, reached at another of its addresses.
    #[must_use]
    pub fn with_address(self, address: SocketAddr) -> Self {
        Self {
            address: Some(address),
            ..self
        }
    }
}

impl PartialEq for Peer {
    fn eq(&self, other: &Self) -> bool {
        self.incarnation == other.incarnation
    }
}

impl Eq for Peer {}

impl std::hash::Hash for Peer {
    fn hash<H: std::hash::Hasher>(&self, state: &mut H) {
        self.incarnation.hash(state);
    }
}

impl fmt::Display for Peer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.address {
            Some(address) => address.fmt(f),
            None => write!(f, "peer {}", self.incarnation),
        }
    }
}
