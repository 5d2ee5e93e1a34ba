//! Failing many operations at once: those of a step, those with a peer, or all.

use std::sync::Arc;
use std::time::Instant;

use cm_endpoint::Incarnation;

use super::message::{Message, printable};
use super::{Engine, Id, Map};
use crate::{ErrorKind, Peer};

/// `None` stands for any.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Scope {
    peer: Option<Incarnation>,
    step: Option<u64>,
    /// Whether this node's user asked for it, and not a peer.
    own: bool,
}

#[derive(Default)]
pub(super) struct Aborts(Map<Scope, Arc<str>>);

impl Aborts {
    fn reason(&self, peer: Option<Incarnation>, step: Option<u64>) -> Option<Arc<str>> {
        let scopes = [
            (None, step, true),
            (peer, None, true),
            (None, None, true),
            (peer, step, false),
            (peer, None, false),
        ];
        scopes
            .into_iter()
            .find_map(|(peer, step, own)| self.0.get(&Scope { peer, step, own }))
            .cloned()
    }
}

impl Engine {
    /// The peer repeats those that still hold if it connects again. The reason why it aborted
    /// everything is kept for as long as its end is remembered.
    pub(super) fn forget_aborts_of(&mut self, gone: Peer) {
        let links = &self.links;
        self.aborts
            .0
            .retain(|scope, _| match scope.peer.filter(|_| !scope.own) {
                Some(peer) if scope.step.is_some() => peer != gone.incarnation,
                Some(peer) => links.primary.contains_key(&peer) || links.end_of(peer).is_some(),
                None => true,
            });
    }

    /// Whether new work may start with `peer` in `step`.
    #[inline]
    pub(super) fn check_welcome(
        &self,
        peer: Option<Peer>,
        step: Option<u64>,
    ) -> Result<(), ErrorKind> {
        if self.aborts.0.is_empty() && !self.closed {
            return Ok(());
        }
        match self.aborts.reason(peer.map(|peer| peer.incarnation), step) {
            Some(reason) => Err(ErrorKind::Aborted(reason)),
            None if self.closed => Err(ErrorKind::Closed),
            None => Ok(()),
        }
    }

    /// At most one of `peer` and `step` is given.
    pub fn abort(&mut self, peer: Option<Peer>, step: Option<u64>, reason: &str, now: Instant) {
        self.now = now;
        let scope = Scope {
            peer: peer.map(|peer| peer.incarnation),
            step,
            own: true,
        };
        let reason = self
            .aborts
            .0
            .entry(scope)
            .or_insert_with(|| printable(reason).into())
            .clone();
        // The peers hear the reason first, so that they give it and not "the lease has ended".
        self.tell_peers(
            peer,
            &Message::Abort {
                step,
                reason: Some(&reason),
            },
        );
        self.sweep(peer, step, &ErrorKind::Aborted(reason));
    }

    pub fn drop_step(&mut self, step: u64, now: Instant) {
        self.now = now;
        self.sweep(None, Some(step), &ErrorKind::StepDropped(step));
        if self
            .aborts
            .0
            .remove(&Scope {
                peer: None,
                step: Some(step),
                own: true,
            })
            .is_some()
        {
            self.tell_peers(
                None,
                &Message::Abort {
                    step: Some(step),
                    reason: None,
                },
            );
        }
    }

    fn tell_peers(&mut self, only: Option<Peer>, message: &Message<'_>) {
        for via in self.links.connected.clone() {
            if only.is_none() || only == self.links.peer(via) {
                self.links.send(via, message, &[]);
            }
        }
    }

    pub(super) fn repeat_aborts(&mut self, via: Id, peer: Peer) {
        for (scope, reason) in &self.aborts.0 {
            if scope.own && scope.peer.is_none_or(|only| only == peer.incarnation) {
                self.links.send(
                    via,
                    &Message::Abort {
                        step: scope.step,
                        reason: Some(reason),
                    },
                    &[],
                );
            }
        }
    }

    pub(super) fn peer_aborted(&mut self, peer: Peer, step: Option<u64>, reason: Option<&str>) {
        let scope = Scope {
            peer: Some(peer.incarnation),
            step,
            own: false,
        };
        match reason.map(|reason| Arc::<str>::from(printable(reason))) {
            None => drop(self.aborts.0.remove(&scope)),
            Some(reason) => {
                self.aborts.0.insert(scope, reason.clone());
                self.sweep(Some(peer), step, &ErrorKind::Aborted(reason));
            }
        }
    }

    /// Fails the operations and refuses the offers that have this peer and this step, where given.
    pub(super) fn sweep(&mut self, peer: Option<Peer>, step: Option<u64>, kind: &ErrorKind) {
        let peer = peer.map(|peer| peer.incarnation);
        let covers = |its_peer, its_step| {
            (peer.is_none() || peer == its_peer) && (step.is_none() || step == its_step)
        };
        for id in self
            .ops
            .select(|op| covers(op.peer.map(|peer| peer.incarnation), op.step()))
        {
            self.end(id, Err(kind.clone()));
        }
        for (.., offer) in self
            .offers
            .drain(|(from, key), _| covers(Some(*from), key.step))
        {
            self.refuse(offer, kind.clone());
        }
        self.changed();
    }
}
