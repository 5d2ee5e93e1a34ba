//! The node as an executor: of tasks, which whichever thread drives the engine polls, and of the
//! future that a thread blocks on.

use std::pin::Pin;
use std::sync::Weak;
use std::task::{Context, Poll};
use std::time::Instant;

use super::{Locked, Shared};
use crate::Result;
use crate::engine::{Deferred, WaitKey};
use crate::waker::{Executor, NodeWaker, Runnable, WakeState};

impl Executor for Shared {
    fn schedule(&self, state: &WakeState) {
        if let Ok(mut engine) = self.lock() {
            engine.res.signals.schedule(state);
        }
    }
}

impl Shared {
    /// A waker for `task`, or else for a thread that blocks on the communicator.
    pub fn waker(&self, communicator: u64, task: Option<Weak<dyn Runnable>>) -> NodeWaker {
        NodeWaker::new(self.this.clone(), self.own.incarnation, communicator, task)
    }

    /// Polls `future` on this thread, and drives the engine while it is pending. No other thread
    /// polls with this waker meanwhile.
    #[inline]
    pub fn block_on<T>(
        &self,
        NodeWaker { state, waker }: &NodeWaker,
        mut future: Pin<&mut impl Future<Output = T>>,
    ) -> Result<T> {
        state.begin_first_poll();
        loop {
            if let Poll::Ready(value) = future.as_mut().poll(&mut Context::from_waker(waker)) {
                return Ok(value);
            }
            self.drive_until_woken(state)?;
        }
    }

    fn drive_until_woken(&self, state: &WakeState) -> Result<()> {
        if state.end_poll() {
            // It has yielded, since peers may be waiting for this process.
            self.pass(&mut self.lock()?, Instant::now());
        } else {
            let key = WaitKey::Communicator(state.communicator);
            (self.wait(None, |_| state.is_woken().then_some(()).ok_or(key)))
                .ok_or(mr_registry::Error::Forked)?;
        }
        state.begin_poll();
        Ok(())
    }

    /// Polls a task that has been woken, and returns with the engine locked.
    pub fn run_task(&self, task: Weak<dyn Runnable>) -> Locked<'_> {
        let polled = task.upgrade().and_then(|task| task.run());
        let mut engine = self.lock_quietly();
        if let Some(polled) = polled {
            // Sleepers may be waiting for what it has done.
            engine.is_dirty = true;
            let signals = &mut engine.res.signals;
            signals.tasks.extend(polled.is_woken.then_some(task));
            (signals.deferred).extend(polled.wakers.into_iter().map(Deferred::Wake));
            signals.announce(WaitKey::Communicator(polled.communicator));
        }
        engine
    }
}
