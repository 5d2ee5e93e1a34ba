//! What nodes say to each other. A message is its postcard encoding, and then any payload.

use cm_endpoint::Lease;
use serde::{Deserialize, Serialize};

use super::Id;
use super::roll_call::Record;
use crate::{ErrorKind, Key, Layout};

/// Reasons are cut to this many characters, so that every message fits every link.
const REASON_CHARS: usize = 1000;

/// An `op` is always an operation of the node that started the exchange, and a `grant` a loan of
/// the node that owns the memory. An offer is sent with references to its key and layout.
#[derive(Serialize, Deserialize)]
pub(super) enum Message<'a, K = Key, L = Layout> {
    /// A send. Without a lease, the payload is the tensor.
    Offer {
        op: Id,
        key: K,
        layout: L,
        checksum: Option<u32>,
        lease: Option<Lease>,
        can_help: bool,
    },
    Withdraw {
        op: Id,
        key: Key,
    },
    /// Asks a sender to write the end of its tensor into `lease` while the receiver reads the rest.
    Help {
        op: Id,
        lease: Lease,
    },
    /// Ends an operation that needs no lease, or any that is refused.
    Answer {
        op: Id,
        refusal: Option<Refusal>,
    },

    /// A `lasting` lease is held until the holder or the owner ends it, and may allow writing.
    Ask {
        op: Id,
        target: Target,
        lasting: bool,
    },
    /// No longer waits for a newer version.
    Unask {
        op: Id,
        name: Key,
    },
    Access {
        op: Id,
        grant: Id,
        version: u64,
        layout: Layout,
        checksum: Option<u32>,
        lease: Lease,
    },
    /// The owner wants a lasting lease back.
    Recall {
        grant: Id,
    },

    Pair {
        name: Key,
        grant: Id,
        layout: Layout,
        lease: Lease,
    },
    /// The reader has let go of a paired buffer.
    Free {
        name: Key,
        grant: Id,
    },

    Ping {
        op: Id,
    },
    Notice {
        op: Id,
    },
    /// Without a reason, it lifts an earlier abort of the step.
    Abort {
        step: Option<u64>,
        reason: Option<&'a str>,
    },

    Letter {
        communicator: u64,
        tag: u64,
        lease: Option<Lease>,
    },
    Poison {
        communicator: u64,
        culprit: Option<usize>,
        reason: &'a str,
    },
    Leave {
        communicator: u64,
    },
    Records {
        communicator: u64,
        records: Vec<Record>,
    },

    AskProgress,
    /// The operations and loans of the node that asked, on which the other has worked since.
    Progress {
        ops: Vec<Id>,
        grants: Vec<Id>,
    },
}

/// Memory that a node can ask another for.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) enum Target {
    Export(Id),
    /// The list of tensors in the first version after `after`.
    Manifest {
        name: Key,
        after: u64,
    },
    Published {
        name: Key,
        version: u64,
        index: usize,
    },
}

/// An [`ErrorKind`] on its way to the other side.
#[derive(Serialize, Deserialize)]
pub(super) enum Refusal {
    Mismatch(Box<Layout>, Box<Layout>),
    Aborted(String),
    StepDropped(u64),
    LeaseEnded,
    Superseded(u64),
    Closed,
    Other(String),
}

impl From<&ErrorKind> for Refusal {
    fn from(kind: &ErrorKind) -> Self {
        match kind {
            ErrorKind::Mismatch {
                source_layout,
                destination,
            } => Self::Mismatch(source_layout.clone(), destination.clone()),
            ErrorKind::Aborted(reason) => Self::Aborted(printable(reason)),
            ErrorKind::StepDropped(step) => Self::StepDropped(*step),
            ErrorKind::LeaseEnded => Self::LeaseEnded,
            ErrorKind::Superseded { version } => Self::Superseded(*version),
            ErrorKind::Closed => Self::Closed,
            other => Self::Other(printable(&other.to_string())),
        }
    }
}

impl From<Refusal> for ErrorKind {
    fn from(refusal: Refusal) -> Self {
        match refusal {
            Refusal::Mismatch(source_layout, destination) => Self::Mismatch {
                source_layout,
                destination,
            },
            Refusal::Aborted(reason) => Self::Aborted(printable(&reason).into()),
            Refusal::StepDropped(step) => Self::StepDropped(step),
            Refusal::LeaseEnded => Self::LeaseEnded,
            Refusal::Superseded(version) => Self::Superseded { version },
            Refusal::Closed => cm_endpoint::Error::Closed.into(),
            Refusal::Other(reason) => Self::Refused(printable(&reason).into()),
        }
    }
}

/// `reason`, short enough to send and safe to print on a terminal.
pub(super) fn printable(reason: &str) -> String {
    reason
        .chars()
        .take(REASON_CHARS)
        .map(|c| if c.is_control() { ' ' } else { c })
        .collect()
}
