//! One thread's use of a group, in which it runs collectives to their end.

use std::cell::Cell;
use std::pin::{Pin, pin};

use parking_lot::MutexGuard;
use tensor_transport::communicator::Communicator;
use tensor_transport::interrupt;

use super::queue::{Hold, Queue};
use super::supervise::supervise;
use crate::collective::{Call, Executor, Operand, Plan};
use crate::{Error, Group, Result};

/// One thread's sole use of a group, for one call or for several.
pub(crate) struct GroupGuard<'a> {
    pub(super) communicator: &'a Communicator,
    _hold: Option<Hold<'a>>,
    executor: MutexGuard<'a, Executor>,
    _nesting: Nesting,
}

thread_local! {
    /// How many guards this thread has, in any groups.
    static GUARDS: Cell<usize> = const { Cell::new(0) };
}

struct Nesting;

impl Nesting {
    fn new() -> Self {
        GUARDS.set(GUARDS.get() + 1);
        Self
    }
}

impl Drop for Nesting {
    fn drop(&mut self) {
        GUARDS.set(GUARDS.get() - 1);
    }
}

impl Group {
    /// Waits for the calls that were started before.
    #[inline]
    pub(crate) fn guard(&self) -> Result<GroupGuard<'_>> {
        let executor =
            (self.shared.executor.try_lock()).map_or_else(|| self.await_executor(), Ok)?;
        let mut guard = GroupGuard::new(&self.shared.communicator, executor);
        guard._hold = self.shared.queue.get().map(Queue::hold).transpose()?;
        self.shared.communicator.set_timeout(self.timeout());
        Ok(guard)
    }

    #[cold]
    fn await_executor(&self) -> Result<MutexGuard<'_, Executor>> {
        // A waker or a signal handler that runs inside a call could be waiting for its own thread.
        if !self.queues || GUARDS.get() > 0 {
            return Err(Error::Busy);
        }
        loop {
            match self.shared.executor.try_lock_for(interrupt::INTERVAL) {
                Some(executor) => return Ok(executor),
                None => interrupt::poll()?,
            };
        }
    }
}

impl<'a> GroupGuard<'a> {
    pub(super) fn new(communicator: &'a Communicator, executor: MutexGuard<'a, Executor>) -> Self {
        Self {
            communicator,
            _hold: None,
            executor,
            _nesting: Nesting::new(),
        }
    }

    /// Any failure ends the group.
    pub fn run<T>(
        &mut self,
        call: Call,
        work: impl AsyncFnOnce(&mut Executor) -> Result<T>,
    ) -> Result<T> {
        run(self.communicator, call, pin!(work(&mut self.executor)))
    }

    pub fn carry_out(&mut self, plan: &Plan, input: &[u8], output: &mut [u8]) -> Result<()> {
        let inputs = &mut [Operand::ReadOnly(input)];
        let outputs = &mut [Operand::Borrowed(output)];
        let work = pin!((self.executor).execute(plan, inputs, outputs));
        run(self.communicator, plan.call, work)
    }

    /// After a call has failed: whether no peer can write its tensors any more.
    pub fn await_release(&self) -> bool {
        let released = self.communicator.block_on(self.communicator.released());
        released.unwrap_or(false)
    }
}

fn run<T>(
    communicator: &Communicator,
    call: Call,
    work: Pin<&mut impl Future<Output = Result<T>>>,
) -> Result<T> {
    communicator.block_on(supervise(communicator, call, work))?
}
