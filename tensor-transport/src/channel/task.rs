//! Collectives that go on while nobody waits for them.

use std::fmt;
use std::future::poll_fn;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::{Channel, NEED};
use crate::driver::{Advance, Need, Wakers};
use crate::engine::earliest;
use crate::{Error, ErrorKind, Result};

/// How often to look whether the links have taken the last letters, which is no news to the engine.
const AWAIT_FLUSH: Duration = Duration::from_micros(200);

/// A future over a channel, polled by every thread that waits on the node and, when none does, by
/// the node's background thread. Dropping the task drops the future.
///
/// The future uses the channel through [`Channel::supervise`]. If it is pending anywhere else, it
/// costs nothing until it is [resumed](Self::resume).
pub struct Task(Arc<Body>);

struct Body {
    future: Mutex<Option<Pin<Box<dyn Future<Output = ()> + Send>>>>,
    has_ended: AtomicBool,
    channel: Arc<Channel>,
}

impl Task {
    /// The future is first polled by [`resume`](Self::resume).
    pub fn new(channel: Arc<Channel>, future: impl Future<Output = ()> + Send + 'static) -> Self {
        Self(Arc::new(Body {
            future: Mutex::new(Some(Box::pin(future))),
            has_ended: AtomicBool::new(false),
            channel,
        }))
    }

    /// Polls the future once on this thread, and leaves the rest to the node.
    pub fn resume(&self) {
        self.0.channel.node.driver().resume(&self.0);
    }

    /// Drives the node until the future has made `is_done` true, which must not call the node.
    ///
    /// # Errors
    /// At the deadline, if the future has ended or panicked without doing so, and in a forked child.
    pub fn wait(&self, deadline: Option<Instant>, mut is_done: impl FnMut() -> bool) -> Result<()> {
        let driver = self.0.channel.node.driver();
        let outcome = driver.wait(deadline, |_| {
            let has_ended = self.0.has_ended.load(Acquire);
            is_done().then_some(true).or(has_ended.then_some(false))
        });
        match outcome {
            Some(true) => Ok(()),
            Some(false) => Err(ErrorKind::Cancelled.into()),
            None => driver.lock().and(Err(self.0.channel.timed_out())),
        }
    }
}

impl Advance for Body {
    fn advance(&self) -> (Need, Wakers) {
        (self.poll(), std::mem::take(&mut self.channel.wakers.lock()))
    }
}

impl Body {
    fn poll(&self) -> Need {
        let mut slot = self.future.lock();
        let Some(future) = slot.as_mut() else {
            return Need::Nothing;
        };
        let mut context = Context::from_waker(&self.channel.node.driver().idle_waker);
        // This thread may be the one that every other operation depends on.
        match catch_unwind(AssertUnwindSafe(|| future.as_mut().poll(&mut context))) {
            Ok(Poll::Pending) => return NEED.replace(Need::Nothing),
            Ok(Poll::Ready(())) => {}
            Err(_) => drop(self.channel.abort("a collective", "it panicked")),
        }
        *slot = None;
        self.has_ended.store(true, Release);
        Need::Nothing
    }
}

impl fmt::Debug for Task {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Task").finish_non_exhaustive()
    }
}

impl Channel {
    /// For a [`Task`]'s future: wakes `waker` once this poll is over.
    pub fn wake_later(&self, waker: Waker) {
        self.wakers.lock().push(waker);
    }

    /// What [`run`](Self::run) is to a thread, this is to a [`Task`]. A channel does one or the
    /// other at a time.
    ///
    /// # Errors
    /// As `run`.
    pub async fn supervise<T>(
        &self,
        operation: &'static str,
        deadline: Option<Instant>,
        work: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        let driver = self.node.driver();
        self.is_blocking.store(false, Relaxed);
        let poison = || driver.lock().map_or_else(Some, |it| self.poison_in(&it));
        if let Some(error) = poison() {
            return Err(self.fail(operation, error));
        }
        let lateness = || {
            let is_late = deadline.is_some_and(|deadline| Instant::now() >= deadline);
            is_late.then(|| self.timed_out())
        };
        let (mut work, mut verdict) = (pin!(work), None::<Error>);
        let outcome = poll_fn(|context| {
            let progress = work.as_mut().poll(context);
            if progress.is_ready() || NEED.get() == Need::Now {
                return progress;
            }
            // The work gets one more poll, as what would finish it may have come with the poison.
            if let Some(error) = verdict.take() {
                return Poll::Ready(Err(error));
            }
            verdict = poison().or_else(lateness);
            NEED.set(match (&verdict, NEED.get()) {
                (Some(_), _) => Need::Now,
                (None, Need::News(sooner)) => Need::News(earliest([sooner, deadline])),
                (None, _) => Need::News(deadline),
            });
            Poll::Pending
        });
        // As in `run`, peers hear of a failure before they see the loans revoked.
        let value = outcome.await.map_err(|error| self.fail(operation, error))?;
        let flushed = poll_fn(|_| {
            if driver.lock()?.is_flushed_to(&self.members) {
                return Poll::Ready(Ok(()));
            }
            if let Some(error) = lateness() {
                return Poll::Ready(Err(error));
            }
            NEED.set(Need::News(Some(Instant::now() + AWAIT_FLUSH)));
            Poll::Pending
        });
        flushed.await.map_err(|error| self.fail(operation, error))?;
        Ok(value)
    }
}
