//! Running one collective to its end: the one path of blocking and of started calls.

use std::fmt::Display;
use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::sync::atomic::Ordering::{Acquire, Release};
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use super::Communicator;
use super::watchdog::Watchdog;
use crate::engine::{Engine, earliest};
use crate::waker::WakeState;
use crate::{Result, interrupt};

/// What a collective is called in warnings and errors, with its arguments.
type Description<'a> = &'a (dyn Display + Sync);

/// The next call would take the messages of one that was dropped halfway for its own.
struct Unfinished<'a>(&'a Communicator, &'static str);

impl Drop for Unfinished<'_> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.0.abort(self.1, "it panicked");
        } else {
            self.0.seal("a collective was dropped before it ended");
            self.0.leave();
        }
        self.0.journal.end();
        self.0.is_in_call.store(false, Release);
    }
}

impl Communicator {
    /// Polls any future on this thread, and drives the node while it is pending.
    ///
    /// # Errors
    /// In a forked child.
    #[inline]
    pub fn block_on<T>(&self, future: impl Future<Output = T>) -> Result<T> {
        let driver = self.node.driver();
        if self.size() == 1 {
            // It never waits, so each call would otherwise wake the background thread.
            driver.pass(&mut driver.lock()?, Instant::now());
        }
        let (kept, mut spare) = (self.blocking_waker.try_lock(), None);
        let waker = (kept.as_deref()).unwrap_or_else(|| spare.insert(driver.waker(self.id, None)));
        driver.block_on(waker, pin!(future))
    }

    /// [Blocks on](Self::block_on) a [supervised](Self::supervise) call, with the communicator's
    /// [timeout](Self::timeout).
    ///
    /// # Errors
    /// As those.
    #[inline]
    pub fn run<T>(
        &self,
        operation: &'static str,
        call: &(dyn Display + Sync),
        work: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        self.block_on(self.supervise(operation, call, Some(self.timeout()), work))?
    }

    /// Runs `work` as one collective, and ends once what it has sent has been handed to the links.
    /// `call` describes it, with its arguments. If it is dropped halfway, this rank
    /// [leaves](Self::leave). If it panics or starts beside another, it [aborts](Self::abort).
    ///
    /// # Errors
    /// If `work` fails, no rank advances for `timeout`, or it cannot finish because another rank
    /// has failed. The communicator is then poisoned for all ranks, and later calls fail at once.
    pub async fn supervise<T>(
        &self,
        operation: &'static str,
        call: &(dyn Display + Sync),
        timeout: Option<Duration>,
        work: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        if self.is_in_call.swap(true, Acquire) {
            return Err(self.abort(operation, "it began beside another collective"));
        }
        self.calls.enter();
        let unfinished = Unfinished(self, operation);
        // `work` outlives a failure's report, so that peers hear the cause before they see its
        // memory revoked.
        let (mut work, mut watchdog) = (pin!(work), Watchdog::new(timeout));
        let mut outcome = match self.poison() {
            Some(error) => Err(error),
            None => {
                self.journal.begin();
                poll_fn(|it| self.poll_work(it, work.as_mut(), &mut watchdog, call)).await
            }
        };
        if outcome.is_ok() && self.calls.take_needs_flush() {
            outcome = self.flush(&mut watchdog, call).await.and(outcome);
        }
        if let Err(error) = &mut outcome {
            watchdog.add_report(self, error);
        }
        self.calls.leave();
        self.journal.end();
        let outcome = match outcome {
            Ok(value) => Ok(value),
            Err(error) => Err(self.await_cause_and_fail(operation, error).await),
        };
        std::mem::forget(unfinished);
        self.is_in_call.store(false, Release);
        outcome
    }

    #[inline]
    fn poll_work<T>(
        &self,
        context: &mut Context<'_>,
        work: Pin<&mut impl Future<Output = Result<T>>>,
        watchdog: &mut Watchdog,
        call: Description<'_>,
    ) -> Poll<Result<T>> {
        // The work gets a poll after the poison, as what would finish it may have come with that.
        let was_poisoned = self.calls.is_poisoned();
        let progress = work.poll(context);
        if progress.is_pending() {
            self.watch(context.waker(), was_poisoned, watchdog, call)?;
        }
        progress
    }

    /// For work that is pending: fails if it cannot go on, and has `waker` woken when that may change.
    fn watch(
        &self,
        waker: &Waker,
        was_poisoned: bool,
        watchdog: &mut Watchdog,
        call: Description<'_>,
    ) -> Result<()> {
        let next_interrupt = poll_interrupt(waker)?;
        // It has only yielded.
        if WakeState::of(waker).is_some_and(WakeState::is_woken) {
            return Ok(());
        }
        if was_poisoned && let Some(error) = self.poison() {
            return Err(error);
        }
        let due = earliest([next_interrupt, watchdog.check(self, call)?]);
        self.with_state(|mut state| state.wake_on_event(waker, due));
        if self.calls.is_poisoned() {
            waker.wake_by_ref();
        }
        Ok(())
    }

    /// Waits until the links have taken all that has been sent to the ranks so far.
    async fn flush(&self, watchdog: &mut Watchdog, call: Description<'_>) -> Result<()> {
        let mut is_first_poll = true;
        poll_fn(|context| {
            let mut engine = self.node.driver().lock()?;
            if std::mem::take(&mut is_first_poll) {
                let (communicators, res) = engine.communicators();
                communicators.begin_flush(self.slot, res);
            }
            let mut state = engine.communicator(self.slot);
            let Some(rank) = state.unflushed_rank() else {
                return Poll::Ready(Ok(()));
            };
            self.calls.wait_for(rank);
            state.wake_on_event(context.waker(), None);
            drop(engine);
            let due = earliest([
                poll_interrupt(context.waker())?,
                watchdog.check(self, call)?,
            ]);
            if let Some(due) = due {
                self.wake_at(due, context.waker());
            }
            Poll::Pending
        })
        .await
    }

    /// Waits until an event makes `holds` true or `time` has passed, and says whether it holds.
    pub(super) async fn wait_at_most(
        &self,
        time: Duration,
        holds: impl Fn(&Engine) -> bool,
    ) -> bool {
        let due = Instant::now() + time;
        poll_fn(|context| match self.node.driver().lock() {
            Ok(engine) if holds(&engine) => Poll::Ready(true),
            Ok(mut engine) if Instant::now() < due => {
                let mut state = engine.communicator(self.slot);
                state.wake_on_event(context.waker(), Some(due));
                Poll::Pending
            }
            _ => Poll::Ready(false),
        })
        .await
    }

    /// The node's timer: wakes `waker` at `time`, or earlier if the communicator has an event.
    pub fn wake_at(&self, time: Instant, waker: &Waker) {
        self.with_state(|mut state| state.wake_on_event(waker, Some(time)));
    }

    /// Lets the thread make a pass over the connections. Await it between the pieces of a long
    /// computation, since peers may be waiting for this process to serve their transfers.
    pub async fn yield_now(&self) {
        self.progress();
        let mut has_yielded = false;
        poll_fn(|context| {
            if std::mem::replace(&mut has_yielded, true) {
                return Poll::Ready(());
            }
            context.waker().wake_by_ref();
            Poll::Pending
        })
        .await;
    }
}

/// Only a blocked thread can be interrupted. Returns when it is next to be asked.
fn poll_interrupt(waker: &Waker) -> Result<Option<Instant>> {
    match WakeState::is_blocking(waker) {
        true => interrupt::poll(),
        false => Ok(None),
    }
}
