//! The calls that have been started, which one task carries out in their order.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::task::{Poll, Waker};
use std::time::Duration;

use parking_lot::Mutex;
use slab::Slab;
use tensor_transport::communicator::{Communicator, Hurry, Task};

use super::supervise::supervise;
use super::tensors::Tensors;
use crate::collective::{Executor, Plan};
use crate::{Failure, Result};

/// A claim on the result of a call.
#[derive(Debug)]
pub(super) struct Ticket {
    /// How many calls were started before.
    number: u64,
    slot: usize,
}

#[expect(
    clippy::large_enum_variant,
    reason = "a box would cost each call an allocation"
)]
enum Slot {
    Awaited(Option<(Waker, Hurry)>),
    Abandoned,
    Ended(Result<Tensors, Failure>),
}

struct Waiting {
    ticket: Ticket,
    plan: Plan,
    tensors: Tensors,
    timeout: Duration,
}

#[derive(Default)]
struct Calls {
    waiting: VecDeque<Waiting>,
    slots: Slab<Slot>,
    started: u64,
    /// The calls from this number on wait for a thread's blocking one.
    held_from: Option<u64>,
}

impl Calls {
    fn next(&mut self) -> Option<Waiting> {
        let number = self.waiting.front()?.ticket.number;
        let is_free = self.held_from.is_none_or(|first| number < first);
        is_free.then(|| self.waiting.pop_front())?
    }
}

/// Keeps the calls that start meanwhile from using the communicator.
pub(super) struct Hold<'a>(&'a Queue);

impl Drop for Hold<'_> {
    fn drop(&mut self) {
        let mut calls = self.0.shared.calls.lock();
        calls.held_from = None;
        if !calls.waiting.is_empty() {
            drop(calls);
            self.0.resume();
        }
    }
}

/// Tensors and wakers run their owners' code when dropped, so none is dropped under the lock.
#[derive(Default)]
struct Shared {
    calls: Mutex<Calls>,
    ended: AtomicU64,
}

pub(super) struct Queue {
    task: Task,
    shared: Arc<Shared>,
}

impl Queue {
    pub fn new(communicator: &Arc<Communicator>, executor: Executor) -> Self {
        let shared = Arc::<Shared>::default();
        let serving = serve(communicator.clone(), executor, shared.clone());
        let task = Task::new(communicator.clone(), serving);
        Self { task, shared }
    }

    /// The caller then calls [`resume`](Self::resume).
    pub fn push(&self, plan: Plan, tensors: Tensors, timeout: Duration) -> Ticket {
        let mut calls = self.shared.calls.lock();
        let (number, slot) = (calls.started, calls.slots.insert(Slot::Awaited(None)));
        let ticket = Ticket { number, slot };
        calls.waiting.push_back(Waiting {
            ticket,
            plan,
            tensors,
            timeout,
        });
        calls.started += 1;
        Ticket { number, slot }
    }

    pub fn resume(&self) {
        self.task.resume();
    }

    /// Waits for every call so far, and holds later ones back.
    pub fn hold(&self) -> Result<Hold<'_>> {
        let mut calls = self.shared.calls.lock();
        let started = calls.started;
        calls.held_from = Some(started);
        drop(calls);
        let hold = Hold(self);
        self.await_count(started).map(|()| hold)
    }

    /// The other ranks need the calls whose handles were dropped.
    pub fn linger(&self) {
        let started = self.shared.calls.lock().started;
        let is_done = || self.shared.ended.load(Acquire) >= started;
        if !is_done()
            && let Err(error) = self.task.linger(is_done)
        {
            tracing::warn!(%error, "leaving the group before its last collective has ended");
        }
    }

    pub fn wait_for(&self, ticket: &Ticket, time: Duration) -> bool {
        self.has_ended(ticket) || self.task.wait_for(time, || self.has_ended(ticket))
    }

    pub fn wait(&self, ticket: &Ticket) -> Result<()> {
        self.await_count(ticket.number + 1)
    }

    fn await_count(&self, count: u64) -> Result<()> {
        let is_done = || self.shared.ended.load(Acquire) >= count;
        if !is_done() {
            self.task.wait(None, is_done)?;
        }
        Ok(())
    }

    pub fn has_ended(&self, ticket: &Ticket) -> bool {
        self.shared.ended.load(Acquire) > ticket.number
    }

    /// Has `waker` woken when the call ends, or returns false if it has.
    pub fn wake_at_end(&self, ticket: &Ticket, waker: &Waker) -> bool {
        // Hurrying wakes the background thread, which would take a core from a rank.
        if self.has_ended(ticket) {
            return false;
        }
        let mut waker = Some((waker.clone(), self.task.hurry()));
        let mut calls = self.shared.calls.lock();
        let (false, Slot::Awaited(stored)) =
            (self.has_ended(ticket), &mut calls.slots[ticket.slot])
        else {
            return false;
        };
        std::mem::swap(stored, &mut waker);
        drop(calls);
        true
    }

    /// The call's result if it has ended. If not, it goes on, and its result is dropped.
    pub fn collect(&self, ticket: Ticket) -> Option<Result<Tensors, Failure>> {
        let mut calls = self.shared.calls.lock();
        match std::mem::replace(&mut calls.slots[ticket.slot], Slot::Abandoned) {
            Slot::Ended(result) => {
                calls.slots.remove(ticket.slot);
                Some(result)
            }
            _waker => {
                drop(calls);
                None
            }
        }
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        self.linger();
    }
}

async fn serve(communicator: Arc<Communicator>, mut executor: Executor, shared: Arc<Shared>) {
    let _last_resort = LastResort(&shared, &communicator);
    loop {
        // Whoever adds a call or lets one go resumes the task.
        let next = || shared.calls.lock().next();
        let mut call = poll_fn(|_| next().map_or(Poll::Pending, Poll::Ready)).await;
        communicator.set_timeout(call.timeout);
        let outcome = {
            let work = pin!(call.tensors.carry_out(&call.plan, &mut executor));
            supervise(&communicator, call.plan.call, work).await
        };
        let result = match outcome {
            Ok(()) => Ok(call.tensors),
            Err(error) if communicator.released().await => Err(call.tensors.fail(error)),
            Err(error) => Err(Failure::new(error, [])),
        };
        if shared.end(&communicator, call.ticket.slot, result) {
            communicator.yield_now().await;
        }
    }
}

impl Shared {
    /// Returns whether more calls are waiting.
    fn end(
        &self,
        communicator: &Communicator,
        slot: usize,
        result: Result<Tensors, Failure>,
    ) -> bool {
        let mut calls = self.calls.lock();
        let mut unwanted = std::mem::replace(&mut calls.slots[slot], Slot::Ended(result));
        if matches!(unwanted, Slot::Abandoned) {
            unwanted = calls.slots.remove(slot);
        }
        let has_more = !calls.waiting.is_empty();
        self.ended.fetch_add(1, Release);
        drop(calls);
        if let Slot::Awaited(Some((waker, _))) = unwanted {
            communicator.wake_later(waker);
        }
        has_more
    }
}

/// Counts every call as ended if the task panics, so that nothing awaits one for ever.
struct LastResort<'a>(&'a Shared, &'a Communicator);

impl Drop for LastResort<'_> {
    fn drop(&mut self) {
        let mut calls = self.0.calls.lock();
        self.0.ended.store(u64::MAX, Release);
        let awaited = Vec::from_iter(calls.slots.iter_mut().filter_map(|(_, slot)| match slot {
            Slot::Awaited(waker) => waker.take(),
            _ => None,
        }));
        drop(calls);
        (awaited.into_iter()).for_each(|(waker, _)| self.1.wake_later(waker));
    }
}
