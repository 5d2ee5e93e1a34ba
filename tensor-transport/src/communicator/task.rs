//! Collectives that go on while nobody waits for them.

use std::fmt::{self, Display};
use std::future::poll_fn;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::failure::{AWAIT_RELEASE, cause_is_due};
use super::{Communicator, NEED, Watchdog};
use crate::driver::{Advance, Need, Wakers};
use crate::engine::{Engine, Subject, earliest};
use crate::{Error, ErrorKind, Result};

/// How often to look whether the links have taken the last messages, which is no news to the engine.
const AWAIT_FLUSH: Duration = Duration::from_micros(200);

/// A future over a communicator, polled by every thread that waits on the node and, when none does, by
/// the node's background thread. Dropping the task drops the future.
///
/// The future uses the communicator through [`Communicator::supervise`]. If it is pending anywhere else, it
/// costs nothing until it is [resumed](Self::resume).
pub struct Task(Arc<Body>);

struct Body {
    future: Mutex<Option<Pin<Box<dyn Future<Output = ()> + Send>>>>,
    has_ended: AtomicBool,
    communicator: Arc<Communicator>,
}

impl Task {
    /// The future is first polled by [`resume`](Self::resume).
    pub fn new(
        communicator: Arc<Communicator>,
        future: impl Future<Output = ()> + Send + 'static,
    ) -> Self {
        Self(Arc::new(Body {
            future: Mutex::new(Some(Box::pin(future))),
            has_ended: AtomicBool::new(false),
            communicator,
        }))
    }

    /// Polls the future once on this thread, and leaves the rest to the node.
    pub fn resume(&self) {
        let communicator = &self.0.communicator;
        (communicator.node.driver()).resume(&self.0, communicator.id, &communicator.status);
    }

    /// For a task that an executor awaits, so that no thread of the user's drives it.
    pub fn hurry(&self) {
        self.0.communicator.node.driver().hurry(&self.0);
    }

    /// Drives the node until the future has made `is_done` true, which must not call the node.
    ///
    /// # Errors
    /// If the watchdog gives up, if the future has ended or panicked without doing so, and in a
    /// forked child.
    pub fn wait(
        &self,
        mut watchdog: Option<Watchdog>,
        mut is_done: impl FnMut() -> bool,
    ) -> Result<()> {
        let communicator = &self.0.communicator;
        communicator.wait(&mut watchdog, &"a started collective", |_| {
            match self.0.has_ended.load(Acquire) {
                _ if is_done() => Ok(Ok(())),
                true => Ok(Err(ErrorKind::Cancelled.into())),
                false => Err(Subject::Communicator(communicator.id)),
            }
        })?
    }

    /// Like [`wait`](Self::wait), for at most `time`. Says whether that would return at once.
    pub fn wait_for(&self, time: Duration, mut is_done: impl FnMut() -> bool) -> bool {
        let (communicator, driver) = (&self.0.communicator, self.0.communicator.node.driver());
        let ended = driver.wait(Instant::now().checked_add(time), |_| {
            let is_over = self.0.has_ended.load(Acquire) || is_done();
            is_over
                .then_some(())
                .ok_or(Subject::Communicator(communicator.id))
        });
        ended.is_some() || driver.lock().is_err()
    }

    /// Like [`wait`](Self::wait), for a member that is leaving. It stays for as long as any member
    /// advances, and otherwise for a second.
    ///
    /// # Errors
    /// As `wait`.
    pub fn linger(&self, is_done: impl FnMut() -> bool) -> Result<()> {
        let (communicator, driver) = (&self.0.communicator, self.0.communicator.node.driver());
        let watchdog = communicator.watchdog(driver.linger()).map(Watchdog::quiet);
        (self.wait(watchdog, is_done)).inspect_err(|_| driver.give_up_lingering())
    }
}

impl Advance for Body {
    fn advance(&self) -> (Need, Wakers) {
        (
            self.poll(),
            std::mem::take(&mut self.communicator.wakers.lock()),
        )
    }
}

impl Body {
    fn poll(&self) -> Need {
        let mut slot = self.future.lock();
        let Some(future) = slot.as_mut() else {
            return Need::Nothing;
        };
        let mut context = Context::from_waker(&self.communicator.node.driver().idle_waker);
        // This thread may be the one that every other operation depends on.
        match catch_unwind(AssertUnwindSafe(|| future.as_mut().poll(&mut context))) {
            Ok(Poll::Pending) => return NEED.replace(Need::Nothing),
            Ok(Poll::Ready(())) => {}
            Err(_) => drop(self.communicator.abort("a collective", "it panicked")),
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

impl Communicator {
    /// For a [`Task`]'s future: wakes `waker` once this poll is over.
    pub fn wake_later(&self, waker: Waker) {
        self.wakers.lock().push(waker);
    }

    /// What [`run`](Self::run) is to a thread, this is to a [`Task`]. A communicator does one or the
    /// other at a time.
    ///
    /// # Errors
    /// As `run`.
    pub async fn supervise<T>(
        &self,
        operation: &'static str,
        call: &(dyn Display + Sync),
        watchdog: Option<Watchdog>,
        work: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        self.status.enter();
        self.is_blocking.store(false, Relaxed);
        // As in `run`, peers hear of a failure before they see the loans revoked.
        let mut work = pin!(work);
        let outcome = self.supervise_to_end(call, watchdog, work.as_mut()).await;
        self.status.leave();
        let error = match outcome {
            Ok(value) => return Ok(value),
            Err(error) => error,
        };
        if let Some(due) = cause_is_due(&error) {
            self.briefly(due, |engine| self.poison_in(engine).is_some())
                .await;
        }
        Err(self.fail(operation, error))
    }

    async fn supervise_to_end<T>(
        &self,
        call: &(dyn Display + Sync),
        mut watchdog: Option<Watchdog>,
        mut work: Pin<&mut impl Future<Output = Result<T>>>,
    ) -> Result<T> {
        let driver = self.node.driver();
        let check_poison = || self.poison_in(&*driver.lock()?).map_or(Ok(()), Err);
        check_poison()?;
        let mut check_time = || -> Result<Option<Instant>> {
            let watchdog = watchdog.as_mut();
            watchdog
                .map(|it| it.check(self, call).map(|()| it.due()))
                .transpose()
        };
        let mut verdict = None::<Error>;
        let value = poll_fn(|context| {
            let progress = work.as_mut().poll(context);
            if progress.is_ready() || NEED.get() == Need::Now {
                return progress;
            }
            // The work gets one more poll, as what would finish it may have come with the poison.
            if let Some(error) = verdict.take() {
                return Poll::Ready(Err(error));
            }
            let need = NEED.get();
            NEED.set(match (check_poison().and_then(|()| check_time()), need) {
                (Ok(due), Need::News(sooner)) => Need::News(earliest([sooner, due])),
                (Ok(due), _) => Need::News(due),
                (Err(error), _) => {
                    verdict = Some(error);
                    Need::Now
                }
            });
            Poll::Pending
        })
        .await?;
        let mut marks = driver.lock()?.flush_marks(&self.members);
        poll_fn(|_| -> Poll<Result<()>> {
            if marks.is_empty() || self.is_flushed(&mut *driver.lock()?, &mut marks) {
                return Poll::Ready(Ok(()));
            }
            check_time()?;
            NEED.set(Need::News(Some(Instant::now() + AWAIT_FLUSH)));
            Poll::Pending
        })
        .await?;
        Ok(value)
    }

    /// Waits until `holds` or `due` comes, and says which, without holding up the thread.
    async fn briefly(&self, due: Instant, holds: impl Fn(&Engine) -> bool) -> bool {
        poll_fn(|_| match self.node.driver().lock().map(|it| holds(&it)) {
            Ok(false) if Instant::now() < due => {
                NEED.set(Need::News(Some(due)));
                Poll::Pending
            }
            held => Poll::Ready(matches!(held, Ok(true))),
        })
        .await
    }

    /// What [`await_release`](Self::await_release) is to a thread, this is to a [`Task`].
    pub async fn released(&self) -> bool {
        let due = Instant::now() + AWAIT_RELEASE;
        self.briefly(due, |engine| self.is_released_in(engine))
            .await
    }
}

#[cfg(test)]
mod tests {
    use std::net::Ipv4Addr;
    use std::sync::mpsc;

    use super::*;
    use crate::{Config, Link, Node, Secret};

    /// A task of the first of two members, which ends as `work` does.
    fn start<F>(
        work: impl FnOnce(Arc<Communicator>) -> F,
    ) -> (Task, mpsc::Receiver<Result<()>>, Communicator)
    where
        F: Future<Output = Result<()>> + Send + 'static,
    {
        let builder = Node::builder(Config::new(Secret::new("a key")).link(Link::Tcp));
        let nodes = [(); 2].map(|()| {
            builder
                .clone()
                .bind(Ipv4Addr::LOCALHOST.into())
                .build()
                .unwrap()
        });
        let peers = Vec::from_iter(nodes.iter().map(Node::peer));
        nodes[0]
            .connect(peers[1].address().unwrap())
            .wait()
            .unwrap();
        nodes[1].accept().wait().unwrap();
        let [own, other] = nodes.map(|node| node.communicator(0, peers.clone()).unwrap());
        let (own, (tell, ended)) = (Arc::new(own), mpsc::channel());
        let work = work(own.clone());
        let task = Task::new(own.clone(), async move {
            drop(tell.send(own.supervise("a call", &"a call", None, work).await));
        });
        task.resume();
        (task, ended, other)
    }

    #[test]
    fn a_poll_does_not_wait_for_the_cause_of_a_failure() {
        let (_task, ended, other) = start(|_| async { Err(ErrorKind::LeaseEnded.into()) });
        other.abort("a call", "the cause");
        let error = ended.recv().unwrap().unwrap_err().to_string();
        assert!(error.contains("the cause"), "{error}");
    }

    #[test]
    fn the_background_thread_is_wanted_while_a_task_is_awaited() {
        let (task, ended, other) = start(|own| async move { own.recv(1, 0, |_| ()).await });
        let awaited = || {
            task.0
                .communicator
                .node
                .driver()
                .lock()
                .unwrap()
                .signals
                .awaited
        };
        (0..2).for_each(|_| task.hurry());
        assert_eq!(awaited(), 1);
        other
            .run("post", &"post", other.send(0, 0, &[], &[]))
            .unwrap();
        ended.recv().unwrap().unwrap();
        let idle = |engine: &mut Engine| {
            (engine.signals.awaited == 0)
                .then_some(())
                .ok_or(Subject::Anything)
        };
        let until = Instant::now() + Duration::from_secs(60);
        assert!(
            task.0
                .communicator
                .node
                .driver()
                .wait(Some(until), idle)
                .is_some()
        );
    }
}
