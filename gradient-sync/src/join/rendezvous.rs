//! What both sides of the meeting share. Its connections last only until the roster is out.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use cm_endpoint::suspension::{THRESHOLD, overslept};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tensor_transport::{Node, NodeBuilder, Peer, Tensor, interrupt};

use super::roster::Member;
use crate::collective::hash;
use crate::group::Invitation;
use crate::{Error, Result};

pub(super) const HELLO: &str = "hello";
pub(super) const REPLY: &str = "reply";
/// How long a join that cannot succeed stays open, so that latecomers hear why.
pub(super) const LAST_CALL: Duration = Duration::from_secs(2);
/// How long the outcome may take to arrive after a deadline.
pub(super) const GRACE: Duration = Duration::from_secs(5);
/// How long a rank waits before it says for whom.
pub(super) const SILENT_WAIT: Duration = Duration::from_secs(10);
/// How long one of a name's addresses is tried before the next is too, as in RFC 8305.
pub(super) const HEAD_START: Duration = Duration::from_millis(250);

/// This rank's node in the group.
#[derive(Clone)]
pub(super) enum Own {
    New(Box<NodeBuilder>),
    Existing(Node),
}

impl Own {
    pub fn is_new(&self) -> bool {
        matches!(self, Self::New(_))
    }

    /// A new node listens on `ip`, unless the user has chosen an address.
    pub fn start(self, ip: IpAddr) -> Result<Node> {
        Ok(match self {
            Self::New(builder) => builder.default_bind(ip).build()?,
            Self::Existing(node) => node,
        })
    }
}

/// What a meeting gives a rank.
pub(super) enum Met {
    /// Its node, and the id and members of a job that starts.
    Roster(Node, u64, Vec<Peer>),
    /// The job is running, and has admitted this node.
    Admitted(Node, Invitation),
    /// The job is running. It has a door there, or else at the master's address.
    Elsewhere(Option<SocketAddr>),
}

/// An id for a group whose rank 0 has this node. No node has had a communicator with it.
pub(super) fn new_id(node: &Node, are_all_new: bool) -> u64 {
    static JOINS: AtomicUsize = AtomicUsize::new(0);
    if are_all_new {
        // Every message carries it, and a small number is shorter.
        return 0;
    }
    let name = node.peer().incarnation().to_string();
    let number = JOINS.fetch_add(1, Ordering::Relaxed);
    hash(name.bytes().map(usize::from).chain([number]))
}

/// Parks until `until` at the latest. Returns the time for which the process was stopped meanwhile,
/// which does not count towards the timeout: the whole job may have been suspended.
pub(super) fn park(until: Instant) -> Result<Duration> {
    interrupt::poll()?;
    let start = Instant::now();
    let nap = THRESHOLD.min(until.saturating_duration_since(start));
    thread::park_timeout(nap);
    Ok(overslept(start + nap, Instant::now()))
}

/// Cut to a length that no deadline overflows with.
pub(super) fn timeout_of(node: &Node) -> Duration {
    node.timeout().min(Duration::from_secs(1 << 30))
}

/// Starts the group's node, and says how the others reach it.
pub(super) fn start_node(own: Own, ip: IpAddr) -> Result<(Node, Member)> {
    let (is_new, node) = (own.is_new(), own.start(ip)?);
    let peer = node.peer();
    let mut address = peer.address().ok_or_else(|| Error::Setting {
        name: "the group's node",
        value: "without a listener".into(),
        expected: "one that accepts connections".into(),
    })?;
    if is_new && !node.is_address_chosen() {
        let listens_everywhere = ip.is_loopback() && !address.ip().is_loopback();
        address.set_ip(match listens_everywhere {
            true => Ipv4Addr::UNSPECIFIED.into(),
            false => ip,
        });
    }
    Ok((node, Member { peer, address }))
}

pub(super) fn encode(node: &Node, message: &impl Serialize) -> Result<Tensor> {
    let bytes = postcard::to_stdvec(message).expect("these messages always serialize");
    Ok(node.tensor_from(&bytes, [bytes.len()])?)
}

pub(super) fn decode<T: DeserializeOwned>(tensor: &Tensor) -> Option<T> {
    postcard::from_bytes(tensor.as_bytes().ok()?).ok()
}
