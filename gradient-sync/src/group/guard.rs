//! Running a collective to its end, and what its failure does to the group.

use std::cell::Cell;
use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::time::Duration;

use parking_lot::MutexGuard;
use tensor_transport::communicator::Communicator;
use tensor_transport::{Element, ErrorKind, interrupt};
use zerocopy::IntoBytes;

use super::queue::{Hold, Queue};
use crate::collective::{Call, Executor, Operand, Plan, chunks};
use crate::{Error, Group, ReduceOp, Result};

/// The most memory that is set aside on another rank's word, before its bytes have come.
const CLAIMED_BYTES: usize = 1 << 20;

/// One thread's sole use of a group, for one call or for several.
pub(crate) struct GroupGuard<'a> {
    communicator: &'a Communicator,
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
        let executor = (self.0.executor.try_lock()).map_or_else(|| self.await_executor(), Ok)?;
        let mut guard = GroupGuard::new(&self.0.communicator, executor);
        guard._hold = self.0.queue.get().map(Queue::hold).transpose()?;
        self.0.communicator.set_timeout(self.timeout());
        Ok(guard)
    }

    #[cold]
    fn await_executor(&self) -> Result<MutexGuard<'_, Executor>> {
        // A waker or a signal handler that runs inside a call could be waiting for its own thread.
        if !self.1.queues || GUARDS.get() > 0 {
            return Err(Error::Busy);
        }
        loop {
            match self.0.executor.try_lock_for(interrupt::INTERVAL) {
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

    pub fn carry_out(
        &mut self,
        plan: &Plan,
        input: Operand<'_>,
        output: Operand<'_>,
    ) -> Result<()> {
        let (inputs, outputs) = (&mut [input], &mut [output]);
        let work = pin!((self.executor).execute(plan, inputs, outputs));
        run(self.communicator, plan.call, work)
    }

    /// An all-reduce, as a part of `call`.
    pub fn combine<T: Element>(
        &mut self,
        call: Call,
        values: &mut [T],
        op: ReduceOp,
    ) -> Result<()> {
        self.run(call, async |executor| {
            executor.combine(call, values, op).await
        })
    }

    /// Turns the lowest rank's problem, if any has one, into the same error on all. The group
    /// survives that.
    pub fn on_every_rank<T>(
        &mut self,
        call: Call,
        own: Result<T, String>,
        error: impl FnOnce(usize, String) -> Error,
    ) -> Result<T> {
        let mut lowest = [own
            .as_ref()
            .map_or(self.communicator.rank() as u64, |_| u64::MAX)];
        self.combine(call, &mut lowest, ReduceOp::Min)?;
        match (own, lowest) {
            (Ok(value), [u64::MAX]) => Ok(value),
            (own, [rank]) => {
                let problem =
                    self.bytes_of_rank(call, rank as usize, own.err().unwrap_or_default().into())?;
                Err(error(
                    rank as usize,
                    String::from_utf8_lossy(&problem).into_owned(),
                ))
            }
        }
    }

    /// Broadcasts bytes whose length only the root knows.
    pub fn bytes_of_rank(
        &mut self,
        call: Call,
        root: usize,
        mut bytes: Vec<u8>,
    ) -> Result<Vec<u8>> {
        self.run(call, async |executor| {
            let mut len = bytes.len() as u64;
            executor
                .broadcast(call, Operand::Borrowed(len.as_mut_bytes()), root)
                .await?;
            bytes.truncate(len as usize);
            for part in chunks(0..len as usize, CLAIMED_BYTES) {
                bytes.resize(part.end.max(bytes.len()), 0);
                let part = Operand::Borrowed(&mut bytes[part]);
                executor.broadcast(call, part, root).await?;
            }
            Ok(())
        })?;
        Ok(bytes)
    }

    /// For long work between two collectives, so that the ranks that wait for it do not time out.
    pub fn progress(&self) {
        self.communicator.progress();
    }

    /// After a call has failed: whether no peer can write its tensors any more.
    pub fn await_release(&self) -> bool {
        let released = self.communicator.block_on(self.communicator.released());
        released.unwrap_or(false)
    }

    /// Ends the group for every rank, because of an error that only this one may know of.
    pub fn abort(&self, call: Call, error: &Error) {
        self.communicator.abort(call.name(), &error.to_string());
    }
}

fn run<T>(
    communicator: &Communicator,
    call: Call,
    work: Pin<&mut impl Future<Output = Result<T>>>,
) -> Result<T> {
    communicator.block_on(supervise(communicator, call, work))?
}

/// The work comes pinned, because each layer that took it by value would copy its kilobytes.
pub(crate) fn supervise<T>(
    communicator: &Communicator,
    call: Call,
    work: Pin<&mut impl Future<Output = Result<T>>>,
) -> impl Future<Output = Result<T>> {
    supervise_until(communicator, call, Some(communicator.timeout()), work)
}

pub(crate) async fn supervise_until<T>(
    communicator: &Communicator,
    call: Call,
    timeout: Option<Duration>,
    mut work: Pin<&mut impl Future<Output = Result<T>>>,
) -> Result<T> {
    let sorted = poll_fn(|context| work.as_mut().poll(context).map(sort));
    let outcome = communicator
        .supervise(call.name(), &call, timeout, sorted)
        .await?;
    outcome.inspect_err(|error| communicator.seal(&error.to_string()))
}

/// The outer error is one that the other ranks must be told of.
fn sort<T>(outcome: Result<T>) -> tensor_transport::Result<Result<T>> {
    match outcome {
        Err(Error::Transport(error)) => Err(error),
        Err(error @ Error::Garbled { .. }) => {
            Err(ErrorKind::Aborted(error.to_string().into()).into())
        }
        // Every rank reaches this outcome by itself, and must not be interrupted before.
        outcome => Ok(outcome),
    }
}
