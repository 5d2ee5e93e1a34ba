//! The names of the links.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::{Error, Result};

/// A transport: a way of moving bytes to a peer.
#[doc(alias = "transport")]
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
