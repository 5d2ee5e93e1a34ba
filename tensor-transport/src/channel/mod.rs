//! The raw means of building collectives: letters and leases among a fixed list of members.
//!
//! A collective is an `async` block over a [`Channel`], given to [`Channel::run`] or put in a
//! [`Task`]. The futures of this module make progress only there. Programs that move tensors need none of this.

mod leases;
mod memory;
mod task;

use std::cell::{Cell, LazyCell};
use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

#[doc(hidden)]
pub use cm_endpoint::copy as bytes;
pub use cm_endpoint::{Lease, Mapping, Span, environment};
pub use mr_registry::DeviceId;
use parking_lot::Mutex;

pub use self::leases::{Borrowed, Grant, Keeper, Loan, Moving};
pub use self::memory::{copy, device_error, fences_passed, span_of};
pub use self::task::Task;
use crate::driver::{Need, Wakers};
use crate::engine::{Engine, Id};
use crate::{Error, ErrorKind, Node, Peer, Result, limits};

/// How long a member that has only seen an effect of a failure waits to hear of its cause.
const AWAIT_CAUSE: Duration = Duration::from_millis(500);

thread_local! {
    /// What the work that this thread has just polled is pending for. The poller takes it.
    static NEED: Cell<Need> = const { Cell::new(Need::Nothing) };
}

/// One member's end of a channel. Dropping it tells the others that this member has left.
#[derive(Debug)]
pub struct Channel {
    node: Node,
    id: u64,
    members: Arc<[Peer]>,
    rank: usize,
    /// The member that was last waited for, to name in a timeout.
    awaited: AtomicUsize,
    /// Whether a thread is blocked on the channel, and so has time to spin.
    is_blocking: AtomicBool,
    wakers: Mutex<Wakers>,
}

impl Node {
    /// Opens a channel. Every member gives the same `id` and list, where its index is its rank.
    ///
    /// # Errors
    /// If this node is not in the list, or has used the id before. An id must never be used again,
    /// though the node remembers only the last 256 that have ended.
    #[doc(hidden)]
    pub fn channel(&self, id: u64, members: Vec<Peer>) -> Result<Channel> {
        let rank = members.iter().position(|&member| member == self.peer());
        let rank = rank.ok_or_else(|| ErrorKind::NotFound {
            what: "member",
            name: self.peer().to_string(),
        })?;
        let members: Arc<[Peer]> = members.into();
        self.driver().lock()?.open_channel(id, members.clone())?;
        Ok(Channel {
            node: self.clone(),
            id,
            members,
            rank,
            awaited: AtomicUsize::new(rank),
            is_blocking: AtomicBool::new(false),
            wakers: Mutex::default(),
        })
    }
}

impl Channel {
    /// The most bytes in a letter that every link takes.
    pub const LETTER_LIMIT: usize = 16000;

    /// This member's index.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// The number of members.
    pub fn size(&self) -> usize {
        self.members.len()
    }

    /// The node under the channel.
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

    /// Runs `work` on this thread, and returns once what it posted has been handed to the links.
    ///
    /// # Errors
    /// If `work` fails, outlasts the node's timeout, or cannot finish because another member has
    /// failed. The channel is then poisoned for all members, and later calls fail at once.
    pub fn run<T>(
        &self,
        operation: &'static str,
        work: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        let driver = self.node.driver();
        let engine = driver.lock()?;
        let (mut epoch, poisoned) = (engine.signals.epoch, self.poison_in(&engine));
        drop(engine);
        if let Some(error) = poisoned {
            return Err(self.fail(operation, error));
        }
        self.is_blocking.store(true, Relaxed);
        // Looking at the clock waits until the first letters are on their way.
        let deadline = LazyCell::new(|| self.deadline());
        let mut work = pin!(work);
        let mut context = Context::from_waker(&driver.idle_waker);
        // A failure is made known while `work` still has its loans, so that peers hear the cause
        // before they see them revoked.
        let value = loop {
            if let Poll::Ready(result) = work.as_mut().poll(&mut context) {
                break result.map_err(|error| self.fail(operation, error))?;
            }
            if NEED.replace(Need::Nothing) == Need::Now {
                driver.pass(&mut driver.lock()?, Instant::now());
                continue;
            }
            let news = driver.wait(*deadline, |engine| match engine.signals.epoch {
                latest if latest != epoch => Some(Ok(latest)),
                _ => self.poison_in(engine).map(Err),
            });
            epoch = news
                .unwrap_or_else(|| Err(self.timed_out()))
                .map_err(|error| self.fail(operation, error))?;
        };
        let is_flushed = |engine: &mut Engine| engine.is_flushed_to(&self.members).then_some(());
        let flushed = is_flushed(&mut *driver.lock()?);
        flushed
            .or_else(|| driver.wait(*deadline, is_flushed))
            .map(|()| value)
            .ok_or_else(|| self.fail(operation, self.timed_out()))
    }

    /// When the node's timeout ends for a call that starts now.
    pub fn deadline(&self) -> Option<Instant> {
        Instant::now().checked_add(self.node.timeout())
    }

    fn timed_out(&self) -> Error {
        self.error(
            self.awaited.load(Relaxed),
            ErrorKind::Timeout(self.node.timeout()),
        )
    }

    fn error(&self, rank: usize, kind: ErrorKind) -> Error {
        Error::from(kind).with(Some(self.members[rank]), None)
    }

    fn poison_in(&self, engine: &Engine) -> Option<Error> {
        let (culprit, reason) = engine.poison_of(self.id)?;
        Some(Error::from(ErrorKind::Poisoned(reason)).blaming(culprit))
    }

    /// Poisons the channel, and returns the error that best names the cause.
    fn fail(&self, operation: &'static str, error: Error) -> Error {
        let driver = self.node.driver();
        let patience = match error.kind() {
            ErrorKind::LeaseEnded
            | ErrorKind::Connection(cm_endpoint::Error::Unreachable { .. }) => AWAIT_CAUSE,
            _ => Duration::ZERO,
        };
        let cause = driver.wait(Some(Instant::now() + patience), |engine| {
            self.poison_in(engine)
        });
        let error = cause.unwrap_or_else(|| {
            let culprit = self
                .members
                .iter()
                .position(|&member| Some(member) == error.peer());
            error.blaming(culprit)
        });
        let error = error.during(operation);
        if let Ok(mut engine) = driver.lock() {
            engine.poison(
                self.id,
                error.rank(),
                &format!("on rank {}, {error}", self.rank),
                true,
            );
            engine.shut_channel(self.id);
        }
        error
    }

    /// Poisons the channel for all members, and returns the error that best names the cause.
    pub fn abort(&self, operation: &'static str, reason: &str) -> Error {
        self.fail(operation, ErrorKind::Aborted(reason.into()).into())
    }

    /// Whether this member knows that the channel is poisoned.
    pub fn has_failed(&self) -> bool {
        let engine = self.node.driver().lock();
        engine.map_or(true, |engine| engine.poison_of(self.id).is_some())
    }

    /// Poisons the channel for this member only: for a failure that all learn of by themselves.
    pub fn seal(&self, reason: &str) {
        if let Ok(mut engine) = self.node.driver().lock() {
            engine.poison(self.id, None, reason, false);
            engine.shut_channel(self.id);
        }
    }

    /// Starts to connect to a member, so that several connections are made side by side.
    pub fn dial(&self, rank: usize) {
        if let Ok(mut engine) = self.node.driver().lock() {
            // The first call that needs the member reports the failure.
            let _ = engine.reach_member(self.id, self.members[rank]);
        }
    }

    /// Lets the thread make a pass over the connections. Await it between the pieces of a long
    /// computation, since peers may be waiting for this process to serve its leases.
    pub async fn pause(&self) {
        let mut has_paused = false;
        poll_fn(|_| {
            if std::mem::replace(&mut has_paused, true) {
                return Poll::Ready(());
            }
            NEED.set(Need::Now);
            Poll::Pending
        })
        .await;
    }

    /// Waits until `attempt` gives a value.
    async fn until<T>(
        &self,
        rank: usize,
        mut attempt: impl FnMut(&mut Engine, Peer) -> Result<Option<T>, ErrorKind>,
    ) -> Result<T> {
        let member = self.members[rank];
        poll_fn(|_| {
            self.awaited.store(rank, Relaxed);
            let result = attempt(&mut *self.node.driver().lock()?, member);
            result
                .map_err(|kind| self.error(rank, kind))?
                .map_or(Poll::Pending, |value| Poll::Ready(Ok(value)))
        })
        .await
    }

    /// Waits for the connection to a member, and then calls `action` once.
    async fn once_connected<T>(
        &self,
        rank: usize,
        mut action: impl FnMut(&mut Engine, Id) -> T,
    ) -> Result<T> {
        self.until(rank, |engine, member| {
            Ok(engine
                .reach_member(self.id, member)?
                .map(|via| action(engine, via)))
        })
        .await
    }

    /// Sends `head` and `payload` as one letter. It waits only for the connection, so the caller
    /// bounds how many it sends ahead.
    ///
    /// # Errors
    /// If the member is gone, or the letter is over its [limit](Self::letter_limit).
    pub async fn post(&self, to: usize, lane: u64, head: &[u8], payload: &[u8]) -> Result<()> {
        let len = head.len() + payload.len();
        // Only a connection has a limit. Without one, the member's loss is the thing to report.
        self.once_connected(to, |engine, via| {
            if len > Self::LETTER_LIMIT {
                let limit = Self::limit_within(engine.message_limit(self.members[to]));
                limits::check("a letter's length in bytes", len, limit)?;
            }
            engine.post_letter(via, self.id, lane, [head, payload]);
            Ok(())
        })
        .await?
    }

    /// The most bytes in a letter to this member. Once it is connected, that is more than
    /// [`LETTER_LIMIT`](Self::LETTER_LIMIT) on a link where a long letter costs less than a lease.
    pub fn letter_limit(&self, rank: usize) -> usize {
        let engine = self.node.driver().lock().ok();
        Self::limit_within(engine.and_then(|mut engine| engine.message_limit(self.members[rank])))
    }

    fn limit_within(longest: Option<usize>) -> usize {
        Self::LETTER_LIMIT + longest.map_or(0, |longest| longest - cm_endpoint::MESSAGE_LIMIT)
    }

    /// Gives `read` the next letter that the member posted on this lane, at no particular alignment.
    /// The node is locked meanwhile, so `read` must be short, and must not call it.
    ///
    /// # Errors
    /// If there is none, and the member is gone.
    pub async fn take<T>(
        &self,
        from: usize,
        lane: u64,
        read: impl FnOnce(&[u8]) -> T,
    ) -> Result<T> {
        let mut may_spin = self.is_blocking.load(Relaxed);
        let mut read = Some(read);
        self.until(from, |engine, member| {
            let looks = match std::mem::take(&mut may_spin) {
                true => self.node.driver().looks_at_one_connection(engine),
                false => 0,
            };
            let mut value = None;
            let mut read = |letter: &[u8]| value = read.take().map(|read| read(letter));
            engine.take_letter((self.id, member, lane), looks, &mut read)?;
            Ok(value)
        })
        .await
    }

    /// Like [`take`](Self::take), but gives `None` at once if no letter is waiting.
    ///
    /// # Errors
    /// As `take`.
    pub fn try_take<T>(
        &self,
        from: usize,
        lane: u64,
        read: impl Fn(&[u8]) -> T,
    ) -> Result<Option<T>> {
        self.awaited.store(from, Relaxed);
        let (mut value, source) = (None, (self.id, self.members[from], lane));
        let taken =
            (self.node.driver().lock()?).take_letter(source, 0, &mut |it| value = Some(read(it)));
        taken.map(|_| value).map_err(|kind| self.error(from, kind))
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        if let Ok(mut engine) = self.node.driver().lock() {
            engine.leave_channel(self.id);
        }
    }
}
