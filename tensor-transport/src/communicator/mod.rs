//! Communicators: tagged messages and remote memory access among a fixed list of ranks.
//!
//! This is the layer that collectives are written on. A collective is an `async` block over a
//! [`Communicator`], which [`Communicator::supervise`] runs to its end. A thread can
//! [block on](Communicator::block_on) that, or leave it to a [`Task`]. All the futures here are
//! ordinary ones, so any other executor will do too, but only `supervise` times them out. Programs
//! that only move tensors need none of it.

mod arena;
mod conclusion;
mod failure;
mod memory;
mod rma;
mod show;
mod supervise;
mod task;
mod watchdog;

use std::fmt;
use std::future::poll_fn;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

pub use cm_endpoint::{Lease, Mapping, Span};
pub use mr_registry::DeviceId;
use parking_lot::Mutex;
use smallvec::SmallVec;

pub use self::arena::{Arena, Slots, Steps};
pub use self::memory::{copy, device_error, span_of};
pub use self::rma::{Access, Exposed, KeepAlive, Transfer, Window};
pub use self::task::{Hurry, Task};
pub use self::watchdog::describe_ranks;
use crate::engine::{CallState, CommunicatorMut, Engine, Id, Slot};
use crate::journal::Journal;
use crate::waker::{NodeWaker, WakeState};
use crate::{ErrorKind, Node, Peer, Result, limits};

/// A communicator, as in MPI and NCCL: one member's end of it. Dropping it tells the others that
/// this member has left.
pub struct Communicator {
    node: Node,
    id: u64,
    slot: Slot,
    members: Arc<[Peer]>,
    rank: usize,
    calls: Arc<CallState>,
    journal: Arc<Journal>,
    timeout_nanos: AtomicU64,
    is_in_call: AtomicBool,
    /// Kept so that a blocking call allocates nothing.
    blocking_waker: Mutex<NodeWaker>,
    /// To be woken after a task's poll.
    wakers: Mutex<SmallVec<[Waker; 2]>>,
}

/// The most that it gives is centuries.
fn nanos_in(time: Duration) -> u64 {
    time.as_nanos().try_into().unwrap_or(u64::MAX)
}

impl Node {
    /// Opens a communicator. Every member gives the same `id` and list, where its index is its rank.
    ///
    /// # Errors
    /// If the list lacks this node or has a member twice, or the node has used the id before. An id
    /// must never be used again, though the node remembers only the last 256 that have ended.
    pub fn communicator(&self, id: u64, members: Vec<Peer>) -> Result<Communicator> {
        let rank = members.iter().position(|&member| member == self.peer());
        let rank = rank.ok_or_else(|| ErrorKind::NotFound {
            what: "member",
            name: self.peer().to_string(),
        })?;
        let mut seen = foldhash::HashSet::default();
        if let Some(member) = members.iter().find(|&member| !seen.insert(member)) {
            let (what, name) = ("member", member.to_string());
            return Err(ErrorKind::Duplicate { what, name }.into());
        }
        let members: Arc<[Peer]> = members.into();
        let journal = Arc::new(Journal::new());
        let mut engine = self.driver().lock()?;
        let (communicators, res) = engine.communicators();
        let (slot, calls) = communicators.open(id, &members, rank, res)?;
        communicators.keep_journal(slot, journal.clone());
        Ok(Communicator {
            node: self.clone(),
            id,
            slot,
            members,
            rank,
            calls,
            journal,
            timeout_nanos: nanos_in(self.timeout()).into(),
            is_in_call: AtomicBool::new(false),
            blocking_waker: Mutex::new(self.driver().waker(id, None)),
            wakers: Mutex::default(),
        })
    }
}

impl Communicator {
    /// The most bytes in a message that every link takes.
    pub const MESSAGE_LIMIT: usize = 16000;

    /// This member's index.
    #[inline]
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// The number of members.
    #[inline]
    pub fn size(&self) -> usize {
        self.members.len()
    }

    /// The node under the communicator.
    pub fn node(&self) -> &Node {
        &self.node
    }

    /// The member of this rank.
    ///
    /// # Panics
    /// If there is no such rank, as does every call here that takes one.
    pub fn member(&self, rank: usize) -> Peer {
        self.members[rank]
    }

    /// How long a call may go with no rank advancing. At first it is the node's.
    #[inline]
    pub fn timeout(&self) -> Duration {
        Duration::from_nanos(self.timeout_nanos.load(Relaxed))
    }

    /// Sets the [timeout](Self::timeout) of the calls that start from now on.
    #[inline]
    pub fn set_timeout(&self, timeout: Duration) {
        self.timeout_nanos.store(nanos_in(timeout), Relaxed);
    }

    /// Tells the others that this member has left, and fails its calls.
    pub fn leave(&self) {
        self.seal("this rank has left it");
        self.say_goodbye(false);
    }

    fn say_goodbye(&self, is_dropped: bool) {
        if let Ok(mut engine) = self.node.driver().lock() {
            let (communicators, res) = engine.communicators();
            communicators.leave(self.slot, is_dropped, res);
        }
    }

    /// Says that this member is getting on with work of its own, for which the others may be
    /// waiting. While it does so now and then, they do not time out.
    #[inline]
    pub fn progress(&self) {
        self.calls.advance();
    }

    /// Has warnings, errors and reports number the calls from the next one, which is 1.
    pub fn start_numbering(&self) {
        self.journal.start_numbering();
    }

    /// Starts to connect to a member, so that several connections are made side by side.
    pub fn connect(&self, rank: usize) {
        // The first call that needs the member reports the failure.
        self.with_state(|mut state| drop(state.reach(rank)));
    }

    /// While a member's connection is corked, messages on TCP wait to go in one packet. Any wait on
    /// the node uncorks it.
    pub fn set_cork(&self, rank: usize, is_corked: bool) {
        self.with_state(|mut state| state.set_cork(rank, is_corked));
    }

    /// It does nothing in a forked child.
    fn with_state(&self, action: impl FnOnce(CommunicatorMut<'_>)) {
        if let Ok(mut engine) = self.node.driver().lock() {
            action(engine.communicator(self.slot));
        }
    }

    /// Gives what `attempt` gives. If that is nothing, `waker` is woken at the next event.
    #[inline]
    fn poll_with<T>(
        &self,
        waker: &Waker,
        rank: usize,
        attempt: impl FnOnce(&mut Engine) -> Result<Option<T>, ErrorKind>,
    ) -> Poll<Result<T>> {
        self.calls.wait_for(rank);
        let mut engine = self.node.driver().lock()?;
        let attempted = attempt(&mut engine);
        if let Some(value) = attempted.map_err(|kind| self.error(rank, kind))? {
            self.progress();
            return Poll::Ready(Ok(value));
        }
        engine.communicator(self.slot).wake_on_event(waker, None);
        self.poison()
            .map_or(Poll::Pending, |it| Poll::Ready(Err(it)))
    }

    /// Waits until `attempt` gives a value.
    async fn until<T>(
        &self,
        rank: usize,
        mut attempt: impl FnMut(&mut Engine) -> Result<Option<T>, ErrorKind>,
    ) -> Result<T> {
        poll_fn(|context| self.poll_with(context.waker(), rank, &mut attempt)).await
    }

    /// Waits for the connection to a member, and then calls `action` once.
    async fn once_connected<T>(
        &self,
        rank: usize,
        mut action: impl FnMut(&mut Engine, Id) -> T,
    ) -> Result<T> {
        self.until(rank, |engine| {
            let via = engine.communicator(self.slot).reach(rank)?;
            Ok(via.map(|via| action(engine, via)))
        })
        .await
    }

    /// Sends `head` and `payload` as one message. It waits only for the connection, so the caller
    /// bounds how many it sends ahead.
    ///
    /// # Errors
    /// If the member is gone, or the message is over its [limit](Self::message_limit).
    pub async fn send(&self, to: usize, tag: u64, head: &[u8], payload: &[u8]) -> Result<()> {
        let len = head.len() + payload.len();
        // Only a connection has a limit. Without one, the member's loss is the thing to report.
        self.once_connected(to, |engine, via| {
            if len > Self::MESSAGE_LIMIT {
                let limit = self.message_limit_in(engine, to);
                limits::check("a message's length in bytes", len, limit)?;
            }
            let mut state = engine.communicator(self.slot);
            state.send(via, tag, None, [head, payload]);
            Ok(())
        })
        .await?
    }

    /// The most bytes in a message to this member. Once it is connected, that is more than
    /// [`MESSAGE_LIMIT`](Self::MESSAGE_LIMIT) on a link where a long message costs less than a lease.
    pub fn message_limit(&self, rank: usize) -> usize {
        let engine = self.node.driver().lock();
        engine.map_or(Self::MESSAGE_LIMIT, |mut it| {
            self.message_limit_in(&mut it, rank)
        })
    }

    fn message_limit_in(&self, engine: &mut Engine, rank: usize) -> usize {
        let connection = engine.res.links.connection_to(self.members[rank]);
        let more = connection.map_or(0, |it| it.message_limit() - cm_endpoint::MESSAGE_LIMIT);
        Self::MESSAGE_LIMIT + more
    }

    /// Gives `read` the next message that the member sent with this tag, at no particular alignment.
    /// The node is locked meanwhile, so `read` must be short, and must not call it or wake a task.
    ///
    /// # Errors
    /// If there is none, and the member is gone.
    pub async fn recv<T>(&self, from: usize, tag: u64, read: impl FnOnce(&[u8]) -> T) -> Result<T> {
        let (mut read, mut is_first_poll) = (Some(read), true);
        poll_fn(|context| {
            let spins =
                std::mem::take(&mut is_first_poll) && WakeState::is_blocking(context.waker());
            self.poll_message(context.waker(), (from, tag), spins, &mut read)
        })
        .await
    }

    /// One poll of [`recv`](Self::recv), for a future that waits for several things at once.
    ///
    /// # Errors
    /// As `recv`.
    pub fn poll_recv<T>(
        &self,
        context: &mut Context<'_>,
        from: usize,
        tag: u64,
        read: impl FnOnce(&[u8]) -> T,
    ) -> Poll<Result<T>> {
        self.poll_message(context.waker(), (from, tag), false, &mut Some(read))
    }

    #[inline]
    fn poll_message<T>(
        &self,
        waker: &Waker,
        (from, tag): (usize, u64),
        spins: bool,
        read: &mut Option<impl FnOnce(&[u8]) -> T>,
    ) -> Poll<Result<T>> {
        self.poll_with(waker, from, |engine| {
            let looks = match spins {
                true => self.node.driver().looks_at_one_connection(engine),
                false => 0,
            };
            let mut value = None;
            let mut read = |message: &[u8]| value = read.take().map(|read| read(message));
            engine.recv_eager((self.slot, from, tag), looks, &mut read)?;
            Ok(value)
        })
    }
}

impl fmt::Debug for Communicator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Communicator(rank {} of {})", self.rank, self.size())
    }
}

impl Drop for Communicator {
    fn drop(&mut self) {
        self.say_goodbye(true);
    }
}
