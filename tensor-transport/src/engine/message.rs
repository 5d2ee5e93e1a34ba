//! What nodes say to each other. A message is its postcard encoding, and then any payload.

use cm_endpoint::Lease;
use serde::{Deserialize, Serialize};

use super::Id;
use super::protocols::communicators::RankStatus;
use super::resources::Resources;
use crate::{ErrorKind, Key, Layout};

/// Reasons are cut to this many characters, so that every message fits every link.
const REASON_CHARS: usize = 1000;

/// An `op` is always an operation of the node that started the exchange, and an `exposure` one of
/// the node that owns the memory. An offer is sent with references to its key and layout.
#[derive(Serialize, Deserialize)]
pub(crate) enum Message<'a, K = Key, L = Layout> {
    /// A send.
    Offer {
        op: Id,
        key: K,
        tensor: Offered<L>,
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

    Ask(Ask),
    /// No longer waits for a newer version.
    Unask {
        op: Id,
        name: Key,
    },
    Grant(Grant),
    /// The owner wants a lasting exposure back.
    Recall(Id),

    Pair(Key, PairOffer),
    /// The reader has let go of a paired buffer.
    Free {
        name: Key,
        exposure: Id,
    },

    /// Each of these two has its operation, which the answer ends.
    Ping(Id),
    Notice(Id),
    /// Without a reason, it lifts an earlier abort of the step.
    Abort {
        step: Option<u64>,
        reason: Option<&'a str>,
    },

    /// These four begin with a communicator's id. This one has a payload, or a lease.
    Eager {
        communicator: u64,
        tag: u64,
        lease: Option<Lease>,
    },
    Poison {
        communicator: u64,
        culprit: Option<usize>,
        reason: &'a str,
    },
    Leave(u64),
    Statuses(u64, Vec<RankStatus>),

    AskProgress,
    /// The operations and exposures of the node that asked, on which the other has worked since.
    Progress(Vec<Id>, Vec<Id>),

    Conclusion(u64, &'a [u8]),
}

impl Message<'_> {
    /// The operation that `bytes` end well, if they are such an answer. Every small send waits for
    /// one, and this costs a fraction of decoding a whole message.
    #[inline]
    pub fn acceptance(bytes: &[u8]) -> Option<Id> {
        const ANSWER: u8 = 3;
        match bytes {
            [ANSWER, op @ .., 0] if op.len() == size_of::<Id>() => postcard::from_bytes(op).ok(),
            _ => None,
        }
    }

    /// Whether a tensor's layout has as many bytes as its lease, or else as the payload.
    pub fn is_consistent(&self, payload: &[u8]) -> bool {
        let (layout, lease) = match self {
            Self::Offer { tensor, .. } => (&tensor.layout, tensor.lease.as_ref()),
            Self::Grant(Grant { layout, lease, .. })
            | Self::Pair(_, PairOffer { layout, lease, .. }) => (layout, Some(lease)),
            _ => return true,
        };
        lease.map_or(payload.len(), Lease::len) == layout.byte_len()
    }
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Offered<L = Layout> {
    pub layout: L,
    pub checksum: Option<u32>,
    /// Without one, the payload is the tensor.
    pub lease: Option<Lease>,
    pub can_help: bool,
}

/// The answer to an `Ask`.
#[derive(Serialize, Deserialize)]
pub(crate) struct Grant {
    pub op: Id,
    pub exposure: Id,
    pub version: u64,
    pub layout: Layout,
    pub checksum: Option<u32>,
    pub lease: Lease,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Ask {
    pub op: Id,
    pub target: Target,
    /// A lasting lease is held until the holder or the owner ends it, and may allow writing.
    pub is_lasting: bool,
}

/// The reader's end of a paired buffer.
#[derive(Serialize, Deserialize)]
pub(crate) struct PairOffer {
    pub exposure: Id,
    pub layout: Layout,
    pub lease: Lease,
}

/// What follows the head of a message that has arrived.
#[derive(Default)]
pub(crate) struct Payload {
    message: Vec<u8>,
    start: usize,
}

impl Payload {
    pub fn new(message: Vec<u8>, start: usize) -> Self {
        Self { message, start }
    }

    pub fn bytes(&self) -> &[u8] {
        &self.message[self.start..]
    }

    pub fn recycle(self, res: &mut Resources) {
        res.buffers.put(self.message);
    }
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
pub(crate) enum Refusal {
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
pub(crate) fn printable(reason: &str) -> String {
    let start = reason.chars().take(REASON_CHARS);
    String::from_iter(start.map(|c| if c.is_control() { ' ' } else { c }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_answer_with_no_refusal_is_an_acceptance() {
        let op = Id::from_token(0x0102_0304_0506);
        let seen =
            |message: Message<'_>| Message::acceptance(&postcard::to_stdvec(&message).unwrap());
        let answer = |refusal| Message::Answer { op, refusal };
        assert_eq!(seen(answer(None)), Some(op));
        assert_eq!(seen(answer(Some(Refusal::StepDropped(0)))), None);
        assert_eq!(seen(Message::Ping(op)), None);
    }
}
