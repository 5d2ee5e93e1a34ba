//! Collectives that go on while nobody waits for them.

use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::Pin;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Arc, Weak};
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::Communicator;
use super::watchdog::Watchdog;
use crate::engine::{WaitKey, earliest};
use crate::waker::{NodeWaker, Polled, Runnable};
use crate::{ErrorKind, Node, Result, interrupt};

/// A future that is spawned on a communicator's node. Whenever it is woken, a thread that waits on
/// the node polls it, or else the node's background thread. Dropping the task drops the future.
///
/// Any future will do. It uses the communicator through [`Communicator::supervise`].
pub struct Task(Arc<Body>);

struct Body {
    future: Mutex<Option<Pin<Box<dyn Future<Output = ()> + Send>>>>,
    waker: NodeWaker,
    has_ended: AtomicBool,
    communicator: Arc<Communicator>,
}

/// While it lasts, the node's background thread does not leave its work to other threads.
#[derive(Debug)]
#[must_use = "it has an effect only until it is dropped"]
pub struct Hurry(Node);

impl Task {
    /// The future is first polled by [`resume`](Self::resume).
    pub fn new(
        communicator: Arc<Communicator>,
        future: impl Future<Output = ()> + Send + 'static,
    ) -> Self {
        Self(Arc::new_cyclic(|this: &Weak<Body>| Body {
            future: Mutex::new(Some(Box::pin(future))),
            waker: (communicator.node.driver()).waker(communicator.id, Some(this.clone())),
            has_ended: AtomicBool::new(false),
            communicator,
        }))
    }

    /// Wakes the task and polls it on this thread, unless another is doing so. A future that waits
    /// for the task's owner to call this need not keep a waker.
    pub fn resume(&self) {
        let driver = self.0.communicator.node.driver();
        if !driver.pool.is_inherited() {
            self.0.waker.state.mark_woken();
            drop(driver.run_task(Arc::<Body>::downgrade(&self.0)));
        }
    }

    /// For as long as an executor awaits the task's work, so that no thread of the user's drives it.
    pub fn hurry(&self) -> Hurry {
        let node = &self.0.communicator.node;
        if let Ok(mut engine) = node.driver().lock() {
            engine.res.signals.awaited += 1;
        }
        Hurry(node.clone())
    }

    /// Drives the node until the future has made `is_done` true. The node is locked while `is_done`
    /// runs, so it must not call the node or wake a task.
    ///
    /// # Errors
    /// If no rank advances for `timeout`, if the future has ended or panicked without making
    /// `is_done` true, and in a forked child.
    pub fn wait(&self, timeout: Option<Duration>, is_done: impl FnMut() -> bool) -> Result<()> {
        self.wait_under(Watchdog::new(timeout), is_done)
    }

    fn wait_under(&self, mut watchdog: Watchdog, mut is_done: impl FnMut() -> bool) -> Result<()> {
        let (communicator, driver) = (&self.0.communicator, self.0.communicator.node.driver());
        loop {
            let mut tick = watchdog.check(communicator, &"a started collective");
            if let Err(error) = &mut tick {
                watchdog.add_report(communicator, error);
            }
            match self.drive(earliest([tick?, interrupt::poll()?]), &mut is_done) {
                Some(true) => return Ok(()),
                Some(false) => return Err(ErrorKind::Cancelled.into()),
                None => drop(driver.lock()?),
            }
        }
    }

    /// Says whether `is_done` holds once it does or the future has ended, unless `until` comes first.
    fn drive(&self, until: Option<Instant>, mut is_done: impl FnMut() -> bool) -> Option<bool> {
        let communicator = &self.0.communicator;
        (communicator.node.driver()).wait(until, |_| match self.0.has_ended.load(Acquire) {
            _ if is_done() => Ok(true),
            true => Ok(false),
            false => Err(WaitKey::Communicator(communicator.id)),
        })
    }

    /// Like [`wait`](Self::wait), for at most `time`. Says whether that would return at once.
    pub fn wait_for(&self, time: Duration, is_done: impl FnMut() -> bool) -> bool {
        let ended = self.drive(Instant::now().checked_add(time), is_done);
        ended.is_some() || self.0.communicator.node.driver().lock().is_err()
    }

    /// Like [`wait`](Self::wait), for a rank that is leaving. It stays for as long as any rank
    /// advances, and otherwise for a second.
    ///
    /// # Errors
    /// As `wait`.
    pub fn linger(&self, is_done: impl FnMut() -> bool) -> Result<()> {
        let driver = self.0.communicator.node.driver();
        let watchdog = Watchdog::new(Some(driver.linger())).quiet();
        (self.wait_under(watchdog, is_done)).inspect_err(|_| driver.give_up_lingering())
    }
}

impl Runnable for Body {
    fn run(&self) -> Option<Polled> {
        self.waker.state.begin_poll().then(|| {
            self.poll();
            Polled {
                communicator: self.communicator.id,
                wakers: std::mem::take(&mut self.communicator.wakers.lock()),
                is_woken: self.waker.state.end_poll(),
            }
        })
    }
}

impl Body {
    fn poll(&self) {
        let mut slot = self.future.lock();
        let Some(future) = slot.as_mut() else { return };
        let mut context = Context::from_waker(&self.waker.waker);
        // This thread may be the one that every other operation depends on.
        match catch_unwind(AssertUnwindSafe(|| future.as_mut().poll(&mut context))) {
            Ok(Poll::Pending) => return,
            Ok(Poll::Ready(())) => {}
            Err(_) => drop(self.communicator.abort("a collective", "it panicked")),
        }
        *slot = None;
        self.has_ended.store(true, Release);
    }
}

impl Drop for Hurry {
    fn drop(&mut self) {
        if let Ok(mut engine) = self.0.driver().lock() {
            engine.res.signals.awaited -= 1;
        }
    }
}

impl fmt::Debug for Task {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Task").finish_non_exhaustive()
    }
}

impl Communicator {
    /// Only for the future of this communicator's one [`Task`]: wakes `waker` once this poll is
    /// over, since a waker may wait for the task on the spot.
    pub fn wake_later(&self, waker: Waker) {
        self.wakers.lock().push(waker);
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
        let driver = task.0.communicator.node.driver();
        let awaited = || driver.lock().unwrap().res.signals.awaited;
        assert_eq!(awaited(), 0);
        let hurry = task.hurry();
        assert_eq!(awaited(), 1);
        (other.run("send", &"send", other.send(0, 0, &[], &[]))).unwrap();
        ended.recv().unwrap().unwrap();
        drop(hurry);
        assert_eq!(awaited(), 0);
    }
}
