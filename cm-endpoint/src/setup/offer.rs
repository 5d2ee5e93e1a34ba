//! Connecting with nothing but one line of text from each end.

use std::cmp::Ordering;
use std::fmt;
use std::sync::Arc;

use super::{LocalEndpoint, Setup};
use crate::handshake::{OutOfBand, Reactor};
use crate::link::rdma::{Address, BootstrapPair};
use crate::peer::Role;
use crate::{Error, Result};

/// A queue pair that waits for a peer's address, from [`Endpoint::offer`](crate::Endpoint::offer).
///
/// Each end gives its [`address`](Self::address) to the other by any means, and calls
/// [`connect`](Self::connect), in either order. The handshake then runs over the two queue pairs.
pub struct Offer {
    local: Arc<LocalEndpoint>,
    pair: BootstrapPair,
}

impl Offer {
    pub(crate) fn new(local: Arc<LocalEndpoint>) -> Result<Self> {
        let nics = local.nics().map_err(unusable)?;
        let pair = BootstrapPair::open(nics, local.config.peer_timeout).map_err(unusable)?;
        Ok(Self { local, pair })
    }

    /// One word such as `lid=0,gid=192.0.2.1,qpn=17,psn=4170433,mtu=4096`. It holds no secret, and
    /// opens no memory.
    pub fn address(&self) -> String {
        self.pair.address().to_string()
    }

    /// Starts the set-up. The peer must start its own within the peer timeout.
    ///
    /// # Errors
    /// [`Error::Setting`] if `peer` is not another offer's address, and [`Error::NoLink`] if the
    /// port has no path to it.
    pub fn connect(self, peer: &str) -> Result<Setup> {
        let wrong = |expected: String| Error::Setting {
            name: "the peer's address",
            value: peer.into(),
            expected,
        };
        let own = self.pair.address();
        let remote = Address::parse(peer).ok_or_else(|| wrong(format!("like {own}")))?;
        let role = match own.cmp(&remote) {
            Ordering::Less => Role::Dialer,
            Ordering::Greater => Role::Acceptor,
            Ordering::Equal => return Err(wrong("that of another offer".into())),
        };
        self.pair.connect(remote).map_err(unusable)?;
        let oob = OutOfBand::QueuePair(Box::new(self.pair));
        Setup::start(&self.local, Reactor::new()?, oob, role, None)
    }
}

fn unusable(cause: impl fmt::Display) -> Error {
    Error::NoLink(format!("not rdma: {cause}"))
}

impl fmt::Debug for Offer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Offer").field(&self.address()).finish()
    }
}
