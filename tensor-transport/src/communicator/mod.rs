//! Communicators: tagged messages and remote memory access among a fixed list of ranks.
//!
//! This is the layer that collectives are written on. A collective is an `async` block over a
//! [`Communicator`], given to [`Communicator::run`] or put in a [`Task`]. Programs that only move
//! tensors need none of it.

mod failure;
mod memory;
mod rma;
mod task;
mod watchdog;

use std::cell::Cell;
use std::fmt::Display;
use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

pub use cm_endpoint::{Lease, Mapping, Span};
pub use mr_registry::DeviceId;
use parking_lot::Mutex;

pub use self::memory::{copy, device_error, fences_passed, span_of};
pub use self::rma::{Access, Exposed, KeepAlive, Transfer, Window};
pub use self::task::Task;
pub use self::watchdog::Watchdog;
use crate::driver::{Need, Wakers};
use crate::engine::{Engine, FlushMarks, Id, Status, Subject, earliest};
use crate::{ErrorKind, Node, Peer, Result, interrupt, limits};

thread_local! {
    /// What the work that this thread has just polled is pending for. The poller takes it.
    static NEED: Cell<Need> = const { Cell::new(Need::Nothing) };
}

/// One member's end of a communicator. Dropping it tells the others that this member has left.
#[derive(Debug)]
pub struct Communicator {
    node: Node,
    id: u64,
    members: Arc<[Peer]>,
    rank: usize,
    status: Arc<Status>,
    unnumbered_calls: OnceLock<u64>,
    timeout_nanos: AtomicU64,
    /// Whether a thread is blocked on the communicator, and so has time to spin.
    is_blocking: AtomicBool,
    wakers: Mutex<Wakers>,
}

/// The most that it gives is centuries.
fn nanos_in(time: Duration) -> u64 {
    time.as_nanos().try_into().unwrap_or(u64::MAX)
}

impl Node {
    /// Opens a communicator. Every member gives the same `id` and list, where its index is its rank.
    ///
    /// # Errors
    /// If this node is not in the list, or has used the id before. An id must never be used again,
    /// though the node remembers only the last 256 that have ended.
    pub fn communicator(&self, id: u64, members: Vec<Peer>) -> Result<Communicator> {
        let rank = members.iter().position(|&member| member == self.peer());
        let rank = rank.ok_or_else(|| ErrorKind::NotFound {
            what: "member",
            name: self.peer().to_string(),
        })?;
        let members: Arc<[Peer]> = members.into();
        let status = self
            .driver()
            .lock()?
            .open_communicator(id, members.clone())?;
        Ok(Communicator {
            node: self.clone(),
            id,
            members,
            rank,
            status,
            unnumbered_calls: OnceLock::new(),
            timeout_nanos: nanos_in(self.timeout()).into(),
            is_blocking: AtomicBool::new(false),
            wakers: Mutex::default(),
        })
    }
}

impl Communicator {
    /// The most bytes in a message that every link takes.
    pub const MESSAGE_LIMIT: usize = 16000;

    /// This member's index.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// The number of members.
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

    /// The timeout of the calls that start from now on, in place of the node's.
    #[inline]
    pub fn set_timeout(&self, timeout: Duration) {
        self.timeout_nanos.store(nanos_in(timeout), Relaxed);
    }

    /// Tells the others that this member has left, and fails its calls.
    pub fn leave(&self) {
        self.seal("this rank has left it");
        if let Ok(mut engine) = self.node.driver().lock() {
            engine.leave_communicator(self.id);
        }
    }

    /// Runs `work` on this thread, and returns once what it posted has been handed to the links.
    /// `call` describes it, with its arguments.
    ///
    /// # Errors
    /// If `work` fails, no member advances for the node's timeout, or it cannot finish because
    /// another member has failed. The communicator is then poisoned for all members, and later calls
    /// fail at once.
    pub fn run<T>(
        &self,
        operation: &'static str,
        call: &dyn Display,
        work: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        self.status.enter();
        self.is_blocking.store(true, Relaxed);
        // A failure is made known while `work` still has its loans, so that peers hear the cause
        // before they see them revoked.
        let mut work = pin!(work);
        let outcome = self.run_to_end(call, work.as_mut());
        self.status.leave();
        outcome.map_err(|error| self.await_cause_and_fail(operation, error))
    }

    fn run_to_end<T>(
        &self,
        call: &dyn Display,
        mut work: Pin<&mut impl Future<Output = Result<T>>>,
    ) -> Result<T> {
        let driver = self.node.driver();
        let mut engine = driver.lock()?;
        if self.size() == 1 {
            // It never waits, so each call would otherwise wake the background thread.
            driver.pass(&mut engine, Instant::now());
        }
        let (mut events, poison) = (self.status.events(), self.poison_in(&engine));
        drop(engine);
        poison.map_or(Ok(()), Err)?;
        // Looking at the clock waits until the first messages are on their way.
        let mut watchdog = None;
        let mut context = Context::from_waker(&driver.idle_waker);
        let value = loop {
            if let Poll::Ready(result) = work.as_mut().poll(&mut context) {
                break result?;
            }
            if NEED.replace(Need::Nothing) == Need::Now {
                driver.pass(&mut driver.lock()?, Instant::now());
                interrupt::poll()?;
                continue;
            }
            let watchdog = watchdog.get_or_insert_with(|| self.deadline());
            events = self.wait(watchdog, call, |engine| match self.status.events() {
                latest if latest != events => Ok(Ok(latest)),
                _ => self
                    .poison_in(engine)
                    .map(Err)
                    .ok_or(Subject::Communicator(self.id)),
            })??;
        };
        let mut marks = driver.lock()?.flush_marks(&self.members);
        if !marks.is_empty() {
            let watchdog = watchdog.get_or_insert_with(|| self.deadline());
            self.wait(watchdog, call, |engine| {
                (self.is_flushed(engine, &mut marks).then_some(())).ok_or(Subject::Anything)
            })?;
        }
        Ok(value)
    }

    /// Drives the node until `check` gives a value, or the watchdog gives up.
    fn wait<T>(
        &self,
        watchdog: &mut Option<Watchdog>,
        call: &dyn Display,
        mut check: impl FnMut(&mut Engine) -> Result<T, Subject>,
    ) -> Result<T> {
        let driver = self.node.driver();
        loop {
            let until = earliest([watchdog.as_ref().map(Watchdog::due), interrupt::poll()?]);
            if let Some(value) = driver.wait(until, &mut check) {
                return Ok(value);
            }
            drop(driver.lock()?);
            (watchdog.iter_mut()).try_for_each(|watchdog| watchdog.check(self, call))?;
        }
    }

    fn is_flushed(&self, engine: &mut Engine, marks: &mut FlushMarks) -> bool {
        let behind = engine.unflushed(marks);
        let rank = behind.and_then(|peer| self.members.iter().position(|&it| it == peer));
        rank.inspect(|&rank| self.status.wait_for(rank)).is_none()
    }

    /// Says that this member is getting on with work of its own, for which the others may be
    /// waiting. While it does so now and then, they do not time out.
    #[inline]
    pub fn progress(&self) {
        self.status.advance();
    }

    /// Has messages number the calls from the next one, which is 1.
    pub fn start_numbering(&self) {
        let _ = self.unnumbered_calls.set(self.status.calls());
    }

    fn number_of_call(&self) -> Option<u64> {
        Some(self.status.calls() - self.unnumbered_calls.get()?)
    }

    /// Starts to connect to a member, so that several connections are made side by side.
    pub fn connect(&self, rank: usize) {
        if let Ok(mut engine) = self.node.driver().lock() {
            // The first call that needs the member reports the failure.
            let _ = engine.reach_member(self.id, self.members[rank]);
        }
    }

    /// Lets the thread make a pass over the connections. Await it between the pieces of a long
    /// computation, since peers may be waiting for this process to serve its leases.
    pub async fn yield_now(&self) {
        self.progress();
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
            self.status.wait_for(rank);
            let result = attempt(&mut *self.node.driver().lock()?, member);
            result
                .map_err(|kind| self.error(rank, kind))?
                .inspect(|_| self.progress())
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
                let limit = Self::limit_within(engine.message_limit(self.members[to]));
                limits::check("a message's length in bytes", len, limit)?;
            }
            engine.post_letter(via, self.id, tag, [head, payload]);
            Ok(())
        })
        .await?
    }

    /// The most bytes in a message to this member. Once it is connected, that is more than
    /// [`MESSAGE_LIMIT`](Self::MESSAGE_LIMIT) on a link where a long message costs less than a lease.
    pub fn message_limit(&self, rank: usize) -> usize {
        let engine = self.node.driver().lock().ok();
        Self::limit_within(engine.and_then(|mut engine| engine.message_limit(self.members[rank])))
    }

    fn limit_within(longest: Option<usize>) -> usize {
        Self::MESSAGE_LIMIT + longest.map_or(0, |longest| longest - cm_endpoint::MESSAGE_LIMIT)
    }

    /// Gives `read` the next message that the member posted on this tag, at no particular alignment.
    /// The node is locked meanwhile, so `read` must be short, and must not call it.
    ///
    /// # Errors
    /// If there is none, and the member is gone.
    pub async fn recv<T>(&self, from: usize, tag: u64, read: impl FnOnce(&[u8]) -> T) -> Result<T> {
        let mut may_spin = self.is_blocking.load(Relaxed);
        let mut read = Some(read);
        self.until(from, |engine, member| {
            let looks = match std::mem::take(&mut may_spin) {
                true => self.node.driver().looks_at_one_connection(engine),
                false => 0,
            };
            let mut value = None;
            let mut read = |message: &[u8]| value = read.take().map(|read| read(message));
            engine.take_letter((self.id, member, tag), looks, &mut read)?;
            Ok(value)
        })
        .await
    }

    /// Like [`recv`](Self::recv), but gives `None` at once if no message is waiting.
    ///
    /// # Errors
    /// As `recv`.
    pub fn try_recv<T>(
        &self,
        from: usize,
        tag: u64,
        read: impl Fn(&[u8]) -> T,
    ) -> Result<Option<T>> {
        self.status.wait_for(from);
        let (mut value, source) = (None, (self.id, self.members[from], tag));
        let taken =
            (self.node.driver().lock()?).take_letter(source, 0, &mut |it| value = Some(read(it)));
        taken
            .map(|_| value.inspect(|_| self.progress()))
            .map_err(|kind| self.error(from, kind))
    }
}

impl Drop for Communicator {
    fn drop(&mut self) {
        if let Ok(mut engine) = self.node.driver().lock() {
            engine.leave_communicator(self.id);
        }
    }
}
