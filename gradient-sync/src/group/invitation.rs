//! What a newcomer needs to know of the group that has admitted it.

use serde::{Deserialize, Serialize};
use tensor_transport::{Node, Operation, Peer, Tensor};

/// The key that it is sent under.
pub(crate) const INVITATION: &str = "tensorverbs/invitation";
/// So many ranks send it at first. The others do if the group cannot be made.
const SENDERS: usize = 3;

#[derive(Serialize, Deserialize)]
pub(crate) struct Invitation {
    pub(super) id: u64,
    pub(super) members: Vec<Peer>,
    /// Their [seats](crate::Group::seats).
    pub(super) seats: Vec<u64>,
    /// How many of them are new. They are the last.
    pub(super) newcomers: usize,
    pub(super) committed: u64,
}

/// Dropping it takes back the copies that nobody needed.
pub(super) struct Sent(Vec<Operation<Tensor>>);

impl Drop for Sent {
    fn drop(&mut self) {
        self.0.drain(..).for_each(|send| drop(send.cancel()));
    }
}

impl Invitation {
    pub(super) fn is_first_sent_by(&self, node: &Node) -> bool {
        let old = &self.members[..self.members.len() - self.newcomers];
        old.iter().take(SENDERS).any(|&it| it == node.peer())
    }

    /// Tells the newcomers.
    pub(super) fn send(&self, node: &Node) -> Sent {
        let new = &self.members[self.members.len() - self.newcomers..];
        let others = new.iter().filter(|&&it| it != node.peer());
        let bytes = postcard::to_stdvec(self).expect("an invitation always serializes");
        let send = |&to| match node.tensor_from(&bytes, [bytes.len()]) {
            Ok(tensor) => Some(node.send(to, INVITATION, tensor)),
            Err(error) => {
                tracing::warn!(%error, "cannot invite a newcomer");
                None
            }
        };
        Sent(others.filter_map(send).collect())
    }

    /// The invitation in `bytes`, with addresses that serve on this host.
    pub(crate) fn read(bytes: &[u8], sender: Peer) -> Option<Self> {
        let mut invitation: Self = postcard::from_bytes(bytes).ok()?;
        for member in &mut invitation.members {
            *member = member.told_by(sender);
        }
        let size = invitation.members.len();
        (invitation.newcomers <= size && invitation.seats.len() == size).then_some(invitation)
    }
}
