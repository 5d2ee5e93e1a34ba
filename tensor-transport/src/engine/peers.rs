//! Connections coming and going, and what that means for the operations that use them.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use cm_endpoint::{Connection, Error as Cause, Incarnation};

use super::links::{Link, LinkReport};
use super::queues::Item;
use super::{Engine, Id, Kind, Topic};
use crate::{ErrorKind, Peer};

/// The pause before dialling again a peer that says it is connected or connecting already.
const REDIAL_AFTER: Duration = Duration::from_millis(100);

/// A connection for the background thread to make.
#[derive(Clone, Copy)]
pub(crate) struct Dial {
    pub address: SocketAddr,
    /// Who must answer. Without it, `purpose` is an operation and not a link.
    pub expected: Option<Incarnation>,
    purpose: Id,
}

impl Engine {
    /// The link to `peer`, which is dialled if there is none.
    pub(super) fn link_to(&mut self, peer: Peer) -> Result<Id, ErrorKind> {
        if let Some(&via) = self.links.primary.get(&peer.incarnation) {
            if let Some(link) = self
                .links
                .table
                .get_mut(via)
                .filter(|link| link.waits_to_be_dialled())
            {
                link.peer = peer;
                self.dial_link(via, peer);
            }
            return Ok(via);
        }
        if let (None, Some(cause)) = (peer.address, self.links.end_of(peer.incarnation)) {
            return Err(cause.clone().into());
        }
        let via = self.links.table.insert(Link::new(peer));
        self.links.primary.insert(peer.incarnation, via);
        self.dial_link(via, peer);
        Ok(via)
    }

    /// A peer with no address has to dial this node instead.
    fn dial_link(&mut self, via: Id, peer: Peer) {
        let dial = |address| Dial {
            address,
            expected: Some(peer.incarnation),
            purpose: via,
        };
        self.signals.dials.extend(peer.address.map(dial));
    }

    pub(super) fn tend_unconnected(&mut self) {
        let (now, ops) = (self.now, &self.ops);
        self.links
            .prune(|op| ops.get(op).is_some_and(|op| op.verdict.is_none()));
        for via in self
            .links
            .table
            .select(|link| link.redial_at.is_some_and(|at| at <= now))
        {
            if let Some(link) = self.links.table.get_mut(via) {
                link.redial_at = None;
                let peer = link.peer;
                self.dial_link(via, peer);
            }
        }
    }

    /// Dials them side by side, so that an address that drops packets holds up no other.
    pub(super) fn dial_addresses(&mut self, id: Id) {
        let Some(Kind::Connect(addresses)) = self.running(id).map(|op| &op.kind) else {
            return;
        };
        let dial = |&address| Dial {
            address,
            expected: None,
            purpose: id,
        };
        let dials = Vec::from_iter(addresses.iter().map(dial));
        self.signals.dials.extend(dials);
    }

    /// Fails the operation once none of its addresses is left, or one has refused this node.
    fn address_failed(&mut self, dial: Dial, cause: Cause) {
        let Some(Kind::Connect(left)) = self.running(dial.purpose).map(|op| &mut op.kind) else {
            return;
        };
        left.retain(|&address| address != dial.address);
        if left.is_empty() || !matches!(cause, Cause::Unreachable { .. }) {
            self.end(dial.purpose, Err(cause.into()));
        }
    }

    pub fn dialled(&mut self, dial: Dial, result: Result<Connection, Cause>, now: Instant) {
        self.now = now;
        let result = result.map(|connection| self.adopt(connection, true));
        let id = dial.purpose;
        match (dial.expected, result) {
            (None, Ok(incarnation) | Err(Cause::Duplicate(incarnation))) => {
                if let Some(op) = self.running(id)
                    && matches!(op.kind, Kind::Connect(_))
                {
                    op.peer = Some(Peer {
                        incarnation,
                        address: Some(dial.address),
                    });
                    op.kind = Kind::Reach;
                    self.begin(id);
                }
            }
            (None, Err(cause)) => self.address_failed(dial, cause),
            (Some(_), Ok(_)) => {}
            (Some(_), Err(_)) if self.links.is_connected(id) => {}
            (Some(_), Err(Cause::Duplicate(_))) => {
                if let Some(link) = self.links.table.get_mut(id) {
                    link.redial_at = Some(now + REDIAL_AFTER);
                }
            }
            (Some(incarnation), Err(cause)) => {
                // How it went away says more than that it is not there.
                let earlier = self
                    .links
                    .end_of(incarnation)
                    .filter(|_| matches!(cause, Cause::Unreachable { .. }));
                self.link_ended(id, earlier.cloned().unwrap_or(cause));
            }
        }
    }

    pub fn accepted(&mut self, connection: Connection, now: Instant) {
        self.now = now;
        self.adopt(connection, false);
    }

    fn adopt(&mut self, connection: Connection, dialled: bool) -> Incarnation {
        let incarnation = connection.peer().incarnation();
        let peer = Peer {
            incarnation,
            address: connection.peer().address(),
        };
        // A node holds both ends of a connection to itself, and sends on the one that it dialled.
        let primary = dialled || peer != self.own;
        // A peer agrees to a second connection only once it has let go of the first. Kept as a
        // spare, the second would outlive the first unused, and make every later dial a duplicate.
        if let Some(stale) = self.links.established(peer).filter(|_| primary) {
            self.link_ended(stale, Cause::Lost("it has connected again".into()));
        }
        let via = match self.links.primary.get(&incarnation) {
            Some(&via) if primary => via,
            _ => self.links.table.insert(Link::new(peer)),
        };
        if primary {
            self.links.primary.insert(incarnation, via);
        }
        let parked = match self.links.attach(via, connection) {
            Ok(parked) => parked,
            Err(errno) => {
                self.link_ended(
                    via,
                    Cause::System {
                        action: "watch a connection",
                        cause: Arc::new(errno.into()),
                    },
                );
                return incarnation;
            }
        };
        self.repeat_aborts(via, peer);
        self.repeat_communicator_news(via, peer);
        if self.closed
            && let Some(connection) = self.links.connection(via)
        {
            connection.close();
        }
        parked.into_iter().for_each(|op| self.launch_when_ready(op));
        if primary && !dialled {
            self.offer_item(Topic::Peers, Item::from_peer(peer));
        }
        self.changed();
        incarnation
    }

    pub(super) fn link_ended(&mut self, via: Id, cause: Cause) {
        let Some((link, primary)) = self.links.remove(via, &cause) else {
            return;
        };
        let (peer, was_connected) = (link.peer, link.connection.is_some());
        let affected = self.ops.select(|op| op.via == Some(via) && !op.done);
        let rank = self.rank_in_job(peer);
        // A process that exits says no goodbye. If a call needs it later, that call fails.
        let is_routine =
            matches!(cause, Cause::Lost(_) | Cause::Unreachable { .. }) && affected.is_empty();
        // A peer answers this node's goodbye by hanging up.
        match is_routine || self.closed || matches!(cause, Cause::Closed) {
            true => tracing::debug!(%peer, rank, %cause, "disconnected"),
            false => tracing::warn!(%peer, rank, %cause, "no connection"),
        }
        let straggler = link.connection.and_then(Connection::abandon);
        let kind = ErrorKind::from(cause);
        for id in affected {
            let Some(op) = self.ops.get_mut(id) else {
                continue;
            };
            op.moving = false;
            // The connection may have died unnoticed before the ping, as when the peer restarts.
            if let (
                Kind::Ping {
                    retried: retried @ false,
                },
                true,
            ) = (&mut op.kind, was_connected)
            {
                *retried = true;
                self.begin(id);
                continue;
            }
            self.end(id, Err(kind.clone()));
            self.settle(id);
        }
        self.loans_lost(via, &kind, straggler);
        self.windows_lost(via, &kind);
        self.offers.drain(|_, (.., offer)| offer.via == via);
        self.forget_askers(via);
        self.forget_pairs();
        if primary {
            self.member_lost(peer, &kind);
            self.queues.forget_peer(peer);
            self.forget_aborts_of(peer);
        }
        self.changed();
    }

    /// Fails every operation, and says goodbye to every peer.
    pub fn close(&mut self, now: Instant) {
        self.now = now;
        if std::mem::replace(&mut self.closed, true) {
            return;
        }
        self.sweep(None, None, &ErrorKind::Closed);
        self.clear_shelves();
        for via in self.links.connected.clone() {
            if let Some(connection) = self.links.connection(via) {
                connection.close();
            }
        }
        self.changed();
    }

    pub fn is_closed(&self) -> bool {
        self.closed
    }

    pub fn has_connections(&self) -> bool {
        !self.links.connected.is_empty()
    }

    /// Ends the connections whose peers have not answered the goodbye. Nothing drives the engine
    /// after this, so every operation is done when it returns.
    pub fn disconnect(&mut self) {
        for via in self.links.table.select(|_| true) {
            self.link_ended(via, Cause::Closed);
        }
        self.strand_stragglers();
        self.ops
            .select(|op| !op.done)
            .into_iter()
            .for_each(|id| self.forfeit(id));
    }

    pub fn report(&self, peer: Peer) -> Option<LinkReport> {
        self.links.report(peer)
    }

    pub fn link_of(&mut self, peer: Peer) -> Option<cm_endpoint::Link> {
        let via = self.links.established(peer)?;
        Some(self.links.connection(via)?.link())
    }

    pub fn peers(&self) -> Vec<Peer> {
        let established = self
            .links
            .primary
            .values()
            .filter(|&&via| self.links.is_connected(via));
        established
            .filter_map(|&via| self.links.peer(via))
            .collect()
    }
}
