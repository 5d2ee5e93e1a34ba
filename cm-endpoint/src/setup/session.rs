//! An authenticated peer with which a link is being agreed.

use std::fmt::Display;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::{Stream, Wire};
use crate::{Endpoint, Error, Incarnation, LinkChoice, Secret};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    Dialer,
    Acceptor,
}

impl Role {
    pub fn other(self) -> Self {
        if self == Self::Dialer {
            Self::Acceptor
        } else {
            Self::Dialer
        }
    }
}

/// What each end says about itself.
#[derive(Serialize, Deserialize)]
pub(crate) struct Introduction {
    pub incarnation: Incarnation,
    pub address: Option<SocketAddr>,
    pub host: [u8; 32],
    pub link: LinkChoice,
    pub peer_timeout: Duration,
    pub keeps_socket: bool,
}

/// Why a link could not be made.
#[derive(Clone, Debug)]
pub(crate) enum Setback {
    /// Both ends know, and can go on to another link.
    Unusable(String),
    Fatal(Error),
}

impl From<&str> for Setback {
    fn from(reason: &str) -> Self {
        Self::Unusable(reason.into())
    }
}

impl Display for Setback {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Unusable(reason) => f.write_str(reason),
            Self::Fatal(error) => error.fmt(f),
        }
    }
}

pub(crate) type Attempt<T> = Result<T, Setback>;

pub(crate) struct Session {
    pub endpoint: Endpoint,
    pub stream: Stream,
    pub role: Role,
    pub peer: Introduction,
    /// This end of the socket, if it is a TCP socket.
    pub local_address: Option<SocketAddr>,
    pub key: Secret,
}

impl Session {
    /// Whether the connection will have a socket.
    pub fn keeps_socket(&self) -> bool {
        self.peer.keeps_socket && matches!(self.stream.wire, Wire::Socket(_))
    }

    /// A secret by which a further connection shows that it follows from this handshake.
    pub fn token(&self, purpose: &str, role: Role) -> blake3::Hash {
        self.key.mac(&[purpose.as_bytes(), &[role as u8]])
    }

    /// When to give up on one try at a link, leaving time for the others.
    pub fn try_deadline(&self) -> Instant {
        let own = self.endpoint.config().peer_timeout;
        self.stream.now() + own.min(self.peer.peer_timeout) / 6
    }

    /// Tells the peer how a step went here, with `share`'s part of the result, and hears the
    /// same. Both ends go on, or both give the link up.
    pub async fn trade<T, S: Serialize + DeserializeOwned>(
        &self,
        action: &str,
        result: Result<T, impl Display>,
        share: impl FnOnce(&T) -> S,
    ) -> Attempt<(T, S)> {
        let result = result.map_err(|cause| format!("cannot {action}: {cause}"));
        self.stream
            .send(&result.as_ref().map(share))
            .await
            .map_err(Setback::Fatal)?;
        let peers: Result<S, String> = self.stream.receive().await.map_err(Setback::Fatal)?;
        let own = result.map_err(Setback::Unusable)?;
        let printable = |text: String| text.replace(char::is_control, " ");
        Ok((
            own,
            peers.map_err(|cause| Setback::Unusable(format!("the peer {}", printable(cause))))?,
        ))
    }

    /// A [`trade`](Self::trade) with nothing to share.
    pub async fn step<T>(&self, action: &str, result: Result<T, impl Display>) -> Attempt<T> {
        Ok(self.trade(action, result, |_| ()).await?.0)
    }

    /// Waits out a step that only the peer has to take.
    pub async fn pause(&self) -> Attempt<()> {
        self.step("wait", Ok::<(), String>(())).await
    }
}
