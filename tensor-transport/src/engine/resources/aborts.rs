//! Why no new work may start: the node is closed, or a step, a peer or everything has been aborted.

use std::sync::Arc;

use cm_endpoint::Incarnation;

use super::Connections;
use crate::engine::message::{Message, printable};
use crate::engine::{Id, Map};
use crate::{ErrorKind, Peer};

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Origin {
    User,
    Peer,
}

/// Who aborted, with which peer, and which step. `None` stands for any.
type Scope = (Origin, Option<Incarnation>, Option<u64>);

#[derive(Default)]
pub(crate) struct Aborts {
    reasons: Map<Scope, Arc<str>>,
    is_closed: bool,
}

fn abort_message(step: Option<u64>, reason: Option<&str>) -> Message<'_> {
    Message::Abort { step, reason }
}

impl Aborts {
    /// Whether new work may start with `peer` in `step`.
    #[inline]
    pub fn check(&self, peer: Option<Peer>, step: Option<u64>) -> Result<(), ErrorKind> {
        if self.reasons.is_empty() && !self.is_closed {
            return Ok(());
        }
        let peer = peer.map(|peer| peer.incarnation);
        let scopes = [
            (Origin::User, None, step),
            (Origin::User, peer, None),
            (Origin::User, None, None),
            (Origin::Peer, peer, step),
            (Origin::Peer, peer, None),
        ];
        match scopes.iter().find_map(|scope| self.reasons.get(scope)) {
            Some(reason) => Err(ErrorKind::Aborted(reason.clone())),
            None if self.is_closed => Err(ErrorKind::Closed),
            None => Ok(()),
        }
    }

    pub fn is_closed(&self) -> bool {
        self.is_closed
    }

    /// Returns whether the node was open.
    pub fn close(&mut self) -> bool {
        !std::mem::replace(&mut self.is_closed, true)
    }

    /// Tells the peers, and gives the error of the operations that must now fail.
    pub fn abort(
        &mut self,
        peer: Option<Peer>,
        step: Option<u64>,
        reason: &str,
        links: &mut Connections,
    ) -> ErrorKind {
        let scope = (Origin::User, peer.map(|peer| peer.incarnation), step);
        let reason = (self.reasons.entry(scope)).or_insert_with(|| printable(reason).into());
        links.send_to_all(peer, &abort_message(step, Some(reason)));
        ErrorKind::Aborted(reason.clone())
    }

    pub fn lift(&mut self, step: u64, links: &mut Connections) {
        if (self.reasons.remove(&(Origin::User, None, Some(step)))).is_some() {
            links.send_to_all(None, &abort_message(Some(step), None));
        }
    }

    /// Without a reason, the peer lifts its abort. With one, this gives the operations' error.
    pub fn peer_aborted(
        &mut self,
        peer: Peer,
        step: Option<u64>,
        reason: Option<&str>,
    ) -> Option<ErrorKind> {
        let scope = (Origin::Peer, Some(peer.incarnation), step);
        self.reasons.remove(&scope);
        let reason = Arc::<str>::from(printable(reason?));
        self.reasons.insert(scope, reason.clone());
        Some(ErrorKind::Aborted(reason))
    }

    /// Tells a peer that has just connected what it has missed.
    pub fn repeat(&self, via: Id, peer: Peer, links: &mut Connections) {
        for (&(origin, only, step), reason) in &self.reasons {
            if origin == Origin::User && only.is_none_or(|only| only == peer.incarnation) {
                links.send(via, &abort_message(step, Some(reason)), &[]);
            }
        }
    }

    /// The peer repeats those that still hold if it connects again. The reason why it aborted
    /// everything is kept for as long as its end is remembered.
    pub fn forget_peer(&mut self, gone: Peer, links: &Connections) {
        self.reasons.retain(|scope, _| match *scope {
            (Origin::Peer, Some(peer), Some(_)) => peer != gone.incarnation,
            (Origin::Peer, Some(peer), None) => {
                links.has_peer(peer) || links.end_of(peer).is_some()
            }
            _ => true,
        });
    }
}
