//! The table of connections, and of those that are being made. An id in it is called `via`.

mod dialling;
mod polling;
mod traffic;

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::Instant;

use cm_endpoint::{Connection, Incarnation, Lease, Link, MESSAGE_LIMIT};
use hashlink::LinkedHashMap;
use rustix::event::epoll;
use serde::Serialize;
use smallvec::SmallVec;

pub(crate) use self::dialling::Dial;
use self::polling::{Attention, Polling};
pub use self::traffic::LinkReport;
use self::traffic::Traffic;
use crate::engine::Map;
use crate::engine::message::{Message, Refusal};
use crate::engine::table::{Id, Table};
use crate::{Error, ErrorKind, Peer};

/// Connections, each with the [mark](Connection::flush_mark) that it has yet to reach.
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

struct PeerState {
    peer: Peer,
    connection: Option<Connection>,
    /// Operations to launch once it is connected.
    parked: Vec<Id>,
    redial_at: Option<Instant>,
    traffic: Traffic,
    attention: Attention,
}

impl PeerState {
    fn new(peer: Peer) -> Self {
        Self {
            peer,
            connection: None,
            parked: Vec::new(),
            redial_at: None,
            traffic: Traffic::default(),
            attention: Attention::default(),
        }
    }
}

pub(crate) struct Connections {
    table: Table<PeerState>,
    /// The connection on which operations with each peer start. A node that dials itself has a
    /// second one, on which it only answers.
    primary: Map<Incarnation, Id>,
    connected: Vec<Id>,
    polling: Polling,
    neighbours: (usize, cm_endpoint::Cores),
    dials: Vec<Dial>,
    /// Oldest first.
    ends: LinkedHashMap<Incarnation, (cm_endpoint::Error, LinkReport)>,
    /// The ranks of the first communicator, which is that of the whole job.
    job: Option<Arc<[Peer]>>,
    watch: Watch,
    head: Vec<u8>,
}

impl Connections {
    pub(super) fn new(watch: Watch) -> Self {
        Self {
            table: Table::default(),
            primary: Map::default(),
            connected: Vec::new(),
            polling: Polling::default(),
            neighbours: Default::default(),
            dials: Vec::new(),
            ends: LinkedHashMap::new(),
            job: None,
            watch,
            head: Vec::new(),
        }
    }

    pub fn peer(&self, via: Id) -> Option<Peer> {
        self.table.get(via).map(|entry| entry.peer)
    }

    /// Any use may give it work or disarm it, so it is no longer idle.
    #[inline]
    pub fn connection(&mut self, via: Id) -> Option<&mut Connection> {
        let entry = self.table.get_mut(via)?;
        self.polling.wake(via, &mut entry.attention);
        entry.connection.as_mut()
    }

    pub fn is_connected(&self, via: Id) -> bool {
        (self.table.get(via)).is_some_and(|entry| entry.connection.is_some())
    }

    /// Whether it is connected, or is being dialled or waited for.
    pub fn has_peer(&self, peer: Incarnation) -> bool {
        self.primary.contains_key(&peer)
    }

    /// The connection to `peer`, if it has been made.
    pub fn established(&self, peer: Peer) -> Option<Id> {
        let via = *self.primary.get(&peer.incarnation)?;
        self.is_connected(via).then_some(via)
    }

    pub fn connection_to(&mut self, peer: Peer) -> Option<&mut Connection> {
        self.connection(self.established(peer)?)
    }

    /// An idle connection stays so.
    pub fn link_to(&self, peer: Peer) -> Option<Link> {
        let entry = self.table.get(self.established(peer)?)?;
        entry.connection.as_ref().map(Connection::link)
    }

    pub fn connected(&self) -> &[Id] {
        &self.connected
    }

    /// Also those that are being made.
    pub fn all(&self) -> Vec<Id> {
        self.table.select(|_| true)
    }

    pub fn peers(&self) -> Vec<Peer> {
        let established = self.primary.values().filter(|&&via| self.is_connected(via));
        established.filter_map(|&via| self.peer(via)).collect()
    }

    /// How many peers compete for this host's cores, and which of those any of them may use.
    pub fn neighbours(&self) -> (usize, cm_endpoint::Cores) {
        self.neighbours
    }

    /// Only the first list counts.
    pub fn number_peers(&mut self, ranks: &Arc<[Peer]>) {
        self.job.get_or_insert_with(|| ranks.clone());
    }

    /// The ranks of the whole job.
    pub fn job(&self) -> &[Peer] {
        self.job.as_deref().unwrap_or_default()
    }

    pub fn rank_in_job(&self, peer: Peer) -> Option<usize> {
        self.job.as_ref()?.iter().position(|&it| it == peer)
    }

    /// Adds the peer's rank to an error, if the node is in a job with it.
    pub fn with_rank(&self, error: Error) -> Error {
        let rank = error.peer().and_then(|peer| self.rank_in_job(peer));
        error.in_job(rank)
    }

    fn unconnected(&self) -> impl Iterator<Item = (Id, &PeerState)> {
        let all = self.table.iter().filter(|(_, it)| it.connection.is_none());
        all.take(self.table.len() - self.connected.len())
    }

    /// Whether any has bytes to move, and so needs a thread without pause.
    pub fn is_transferring(&self) -> bool {
        self.polled_connections()
            .any(|(_, it)| it.is_transferring())
    }

    /// The connections to the peers that pass `test` that have yet to take what was sent so far.
    pub fn flush_marks(&self, test: impl Fn(Incarnation) -> bool) -> FlushMarks {
        let behind = (self.polled_connections())
            .filter(|(_, it)| !it.is_flushed() && test(it.peer().incarnation()));
        behind.map(|(via, it)| (via, it.flush_mark())).collect()
    }

    /// Sends a message if the peer is connected and its link can take the size. The payload has two
    /// parts, of which the first is short. A connection that has failed says so in its next pass.
    pub fn try_send(
        &mut self,
        via: Id,
        message: &Message<'_, impl Serialize, impl Serialize>,
        [first, payload]: [&[u8]; 2],
    ) -> bool {
        let Some(entry) = self.table.get_mut(via) else {
            return false;
        };
        self.polling.wake(via, &mut entry.attention);
        let Some(connection) = &mut entry.connection else {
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
        self.try_send(via, message, [&[], payload]);
    }

    /// To every connected peer, or `only` to one.
    pub fn send_to_all(&mut self, only: Option<Peer>, message: &Message<'_>) {
        for via in self.connected.clone() {
            if only.is_none() || only == self.peer(via) {
                self.send(via, message, &[]);
            }
        }
    }

    pub fn answer(&mut self, via: Id, op: Id, result: &Result<(), ErrorKind>) {
        let refusal = result.as_ref().err().map(Refusal::from);
        self.send(via, &Message::Answer { op, refusal }, &[]);
    }

    pub fn release(&mut self, via: Option<Id>, lease: Option<Lease>, succeeded: bool) {
        if let Some(lease) = lease
            && let Some(connection) = via.and_then(|via| self.connection(via))
        {
            connection.release(&lease, succeeded);
        }
    }

    pub fn say_goodbye(&mut self) {
        for via in self.connected.clone() {
            self.connection(via).into_iter().for_each(Connection::close);
        }
    }
}
