//! The table of connections, and of those that are being made.

use std::collections::VecDeque;
use std::mem::MaybeUninit;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::Instant;

use cm_endpoint::{Connection, Incarnation, Lease, MESSAGE_LIMIT};
use rustix::event::{Timespec, epoll};
use serde::Serialize;
use smallvec::SmallVec;

use super::message::{Message, Refusal};
use super::progress::Activity;
use super::{Id, Kind, Map, Op, Table};
use crate::{ErrorKind, Peer};

/// How many past connections' counters and causes of death are kept.
const REMEMBERED_ENDS: usize = 4096;

/// What is known about the connection to a peer.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct LinkReport {
    /// If not, this describes the last connection. The counts cover all connections.
    pub connected: bool,
    /// The link in use.
    pub link: cm_endpoint::Link,
    /// Why it was chosen, with the reason for each one passed over.
    pub reason: String,
    /// This end of the socket to the peer: an address at which the peer can reach this host.
    pub local_address: Option<SocketAddr>,
    /// Whether the peer runs on this host.
    pub same_host: bool,
    /// Bytes in this node's finished sends and writes.
    pub bytes_sent: u64,
    /// Bytes in this node's finished receives, fetches and reads, and in paired arrivals.
    pub bytes_received: u64,
    /// Messages that this node has sent: offers, answers, and the letters and leases of collectives.
    pub messages_sent: u64,
    /// Bytes in those messages, small tensors included.
    pub message_bytes: u64,
    /// Tensor bytes, either way, that went through a ring or a socket and not from buffer to buffer.
    pub copied_bytes: u64,
    /// Bytes that a device here copied through pinned memory, for want of a direct path.
    pub staged_bytes: u64,
    /// Registrations made for one transfer of memory that no registry knows.
    pub registrations: u64,
    /// RDMA work requests posted to send queues.
    pub work_requests: u64,
    /// Frames and chunks sent again after a rail failed.
    pub retries: u64,
    /// RDMA rails that are up.
    pub rails: u64,
    /// Leases on this node's memory that the peer has yet to give back.
    pub leases: u64,
}

/// Links, each with the [mark](Connection::flush_mark) that it has yet to reach.
pub(crate) type FlushMarks = SmallVec<[(Id, u64); 8]>;

/// One descriptor that is readable when any connection's is.
#[derive(Clone)]
pub(crate) struct Watch(Arc<OwnedFd>);

impl Watch {
    pub fn new() -> rustix::io::Result<Self> {
        epoll::create(epoll::CreateFlags::CLOEXEC).map(|fd| Self(Arc::new(fd)))
    }
}

impl AsFd for Watch {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

pub(super) struct Link {
    pub peer: Peer,
    pub connection: Option<Connection>,
    /// Operations to launch once it is connected.
    pub parked: Vec<Id>,
    pub redial_at: Option<Instant>,
    /// What the peer is storing of this node's small sends.
    pub stored_there: usize,
    pub sent: u64,
    pub received: u64,
    pub inlined: u64,
    pub activity: Activity,
    /// The totals of earlier connections to the peer.
    earlier: Option<LinkReport>,
}

impl Link {
    pub fn new(peer: Peer) -> Self {
        Self {
            peer,
            connection: None,
            parked: Vec::new(),
            redial_at: None,
            stored_there: 0,
            sent: 0,
            received: 0,
            inlined: 0,
            activity: Activity::default(),
            earlier: None,
        }
    }

    pub fn waits_to_be_dialled(&self) -> bool {
        self.connection.is_none() && self.peer.address.is_none()
    }

    pub fn moved_bytes(&self) -> u64 {
        (self.connection.as_ref()).map_or(0, |it| it.stats().moved_bytes)
    }

    fn report(&self) -> Option<LinkReport> {
        let connection = self.connection.as_ref()?;
        let counters = connection.stats();
        let earlier = |count: fn(&LinkReport) -> u64| self.earlier.as_ref().map_or(0, count);
        Some(LinkReport {
            connected: true,
            link: connection.link(),
            reason: connection.reason().into(),
            local_address: connection.peer().local_address(),
            same_host: connection.peer().is_on_this_host(),
            bytes_sent: self.sent + earlier(|it| it.bytes_sent),
            bytes_received: self.received + earlier(|it| it.bytes_received),
            messages_sent: counters.messages_sent + earlier(|it| it.messages_sent),
            message_bytes: counters.message_bytes + earlier(|it| it.message_bytes),
            copied_bytes: self.inlined + counters.served_bytes + earlier(|it| it.copied_bytes),
            staged_bytes: counters.staged_bytes + earlier(|it| it.staged_bytes),
            registrations: counters.registrations + earlier(|it| it.registrations),
            work_requests: counters.work_requests + earlier(|it| it.work_requests),
            retries: counters.retries + earlier(|it| it.retries),
            rails: counters.rails,
            leases: counters.leases,
        })
    }
}

pub(super) struct Links {
    pub table: Table<Link>,
    /// The link on which operations with each peer start. A node that dials itself has a second
    /// one, on which it only answers.
    pub primary: Map<Incarnation, Id>,
    pub connected: Vec<Id>,
    pub neighbours: usize,
    ends: Map<Incarnation, (cm_endpoint::Error, LinkReport)>,
    oldest_ends: VecDeque<Incarnation>,
    watch: Watch,
    head: Vec<u8>,
}

impl Links {
    pub fn new(watch: Watch) -> Self {
        Self {
            table: Table::default(),
            primary: Map::default(),
            connected: Vec::new(),
            neighbours: 0,
            ends: Map::default(),
            oldest_ends: VecDeque::new(),
            watch,
            head: Vec::new(),
        }
    }

    pub fn peer(&self, via: Id) -> Option<Peer> {
        self.table.get(via).map(|link| link.peer)
    }

    pub fn connection(&mut self, via: Id) -> Option<&mut Connection> {
        self.table.get_mut(via)?.connection.as_mut()
    }

    pub fn is_connected(&self, via: Id) -> bool {
        self.table
            .get(via)
            .is_some_and(|link| link.connection.is_some())
    }

    /// The connected link to `peer`, if there is one.
    pub fn established(&self, peer: Peer) -> Option<Id> {
        self.primary
            .get(&peer.incarnation)
            .copied()
            .filter(|&via| self.is_connected(via))
    }

    /// Makes `op` wait for the connection, unless that is there already.
    pub fn park(&mut self, via: Id, op: Id) -> bool {
        let link = self
            .table
            .get_mut(via)
            .filter(|link| link.connection.is_none());
        link.map(|link| link.parked.push(op)).is_some()
    }

    /// Returns the operations that were waiting for it.
    pub fn attach(&mut self, via: Id, connection: Connection) -> rustix::io::Result<Vec<Id>> {
        let Some(link) = self.table.get_mut(via) else {
            return Ok(Vec::new());
        };
        epoll::add(
            &self.watch,
            &connection,
            epoll::EventData::new_u64(via.token()),
            epoll::EventFlags::IN,
        )?;
        self.neighbours += usize::from(connection.peer().is_on_this_host());
        self.connected.push(via);
        link.earlier = self
            .ends
            .remove(&link.peer.incarnation)
            .map(|(_, report)| report);
        link.peer.address = link.peer.address.or(connection.peer().address());
        (link.connection, link.redial_at) = (Some(connection), None);
        Ok(std::mem::take(&mut link.parked))
    }

    /// Returns the link, and whether it was its peer's primary one.
    pub fn remove(&mut self, via: Id, cause: &cm_endpoint::Error) -> Option<(Link, bool)> {
        let link = self.table.remove(via)?;
        let incarnation = link.peer.incarnation;
        let primary = self.primary.get(&incarnation) == Some(&via);
        if primary {
            self.primary.remove(&incarnation);
        }
        if let Some(connection) = &link.connection {
            // Closing is not enough if a forked child holds the descriptor too.
            let _ = epoll::delete(&self.watch, connection);
            self.neighbours -= usize::from(connection.peer().is_on_this_host());
            self.connected.retain(|&other| other != via);
        }
        if let Some(report) = link.report().filter(|_| primary) {
            let report = LinkReport {
                connected: false,
                rails: 0,
                leases: 0,
                ..report
            };
            self.ends.insert(incarnation, (cause.clone(), report));
            self.oldest_ends.push_back(incarnation);
            if self.oldest_ends.len() > REMEMBERED_ENDS
                && let Some(oldest) = self.oldest_ends.pop_front()
            {
                self.ends.remove(&oldest);
            }
        }
        Some((link, primary))
    }

    /// Why the last connection to this peer ended, unless there is a new one or that was long ago.
    pub fn end_of(&self, peer: Incarnation) -> Option<&cm_endpoint::Error> {
        self.ends.get(&peer).map(|(cause, _)| cause)
    }

    /// Forgets the parked operations that have ended, and the links that were there only for them.
    pub fn prune(&mut self, is_running: impl Fn(Id) -> bool) {
        for via in self.table.select(|link| link.connection.is_none()) {
            let Some(link) = self.table.get_mut(via) else {
                continue;
            };
            link.parked.retain(|&op| is_running(op));
            if link.parked.is_empty() && link.waits_to_be_dialled() {
                self.remove(via, &cm_endpoint::Error::Closed);
            }
        }
    }

    pub fn connections(&self) -> impl Iterator<Item = (Id, &Connection)> {
        self.connected
            .iter()
            .filter_map(|&via| Some((via, self.table.get(via)?.connection.as_ref()?)))
    }

    pub fn needing_service(&self, now: Instant) -> SmallVec<[Id; 32]> {
        let mut room = [const { MaybeUninit::uninit() }; 32];
        let ready = epoll::wait(&self.watch, &mut room, Some(&Timespec::default()))
            .map(|(ready, _)| &*ready);
        let ready = ready
            .unwrap_or_default()
            .iter()
            .map(|event: &epoll::Event| Id::from_token({ event.data }.u64()));
        let due = self
            .connections()
            .filter(|(_, connection)| connection.next_service() <= now);
        ready.chain(due.map(|(via, _)| via)).collect()
    }

    pub fn next_timer(&self) -> Option<Instant> {
        let timer = |link: &Link| {
            link.connection
                .as_ref()
                .map(Connection::next_service)
                .or(link.redial_at)
        };
        self.table.iter().filter_map(|(_, link)| timer(link)).min()
    }

    /// The links to the peers that pass `test` that have yet to take what was sent so far.
    pub fn flush_marks(&self, test: impl Fn(Incarnation) -> bool) -> FlushMarks {
        let behind = self.connections().filter(|(_, connection)| {
            !connection.is_flushed() && test(connection.peer().incarnation())
        });
        behind.map(|(via, it)| (via, it.flush_mark())).collect()
    }

    /// Sends a message if the link is connected and can take its size. A connection that has
    /// failed says so in its next pass.
    pub fn try_send(
        &mut self,
        via: Id,
        message: &Message<'_, impl Serialize, impl Serialize>,
        payload: &[u8],
    ) -> bool {
        self.send_parts(via, message, [&[], payload])
    }

    /// Like `try_send`, with a payload in two parts. The first is short.
    pub fn send_parts(
        &mut self,
        via: Id,
        message: &Message<'_, impl Serialize, impl Serialize>,
        [first, payload]: [&[u8]; 2],
    ) -> bool {
        let Some(connection) = self
            .table
            .get_mut(via)
            .and_then(|link| link.connection.as_mut())
        else {
            return false;
        };
        if self.head.len() < MESSAGE_LIMIT + first.len() {
            self.head.resize(MESSAGE_LIMIT + first.len(), 0);
        }
        let encoded = postcard::to_slice(message, &mut self.head[..MESSAGE_LIMIT]);
        let Ok(len) = encoded.map(|head| head.len()) else {
            return false;
        };
        let head = &mut self.head[..len + first.len()];
        head[len..].copy_from_slice(first);
        connection.send(head, payload).is_ok()
    }

    /// For messages that fit every link.
    pub fn send(&mut self, via: Id, message: &Message<'_>, payload: &[u8]) {
        self.try_send(via, message, payload);
    }

    pub fn answer(&mut self, via: Id, op: Id, verdict: &Result<(), ErrorKind>) {
        let refusal = verdict.as_ref().err().map(Refusal::from);
        self.send(via, &Message::Answer { op, refusal }, &[]);
    }

    pub fn release(&mut self, via: Option<Id>, lease: Option<Lease>, succeeded: bool) {
        if let Some(lease) = lease
            && let Some(connection) = via.and_then(|via| self.connection(via))
        {
            connection.release(&lease, succeeded);
        }
    }

    /// Counts an operation that has succeeded.
    pub fn count_bytes(&mut self, op: &Op) {
        let Some(link) = op.via.and_then(|via| self.table.get_mut(via)) else {
            return;
        };
        let bytes = match &op.kind {
            Kind::Move { .. }
            | Kind::Send { .. }
            | Kind::Recv { .. }
            | Kind::Fetch { .. }
            | Kind::PairWrite => op.bytes() as u64,
            _ => return,
        };
        link.activity.note(op);
        *(if op.is_outgoing() {
            &mut link.sent
        } else {
            &mut link.received
        }) += bytes;
    }

    pub fn report(&self, peer: Peer) -> Option<LinkReport> {
        match self.established(peer) {
            Some(via) => self.table.get(via)?.report(),
            None => self
                .ends
                .get(&peer.incarnation)
                .map(|(_, report)| report.clone()),
        }
    }
}
