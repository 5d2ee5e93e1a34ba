//! A call that is made of several collectives, such as a step, a save or a split.

use tensor_transport::Element;
use zerocopy::IntoBytes;

use super::guard::GroupGuard;
use crate::collective::{Call, Executor, Operand, chunks};
use crate::{Error, ReduceOp, Result};

/// The most memory that is set aside on another rank's word, before its bytes have come.
const CLAIMED_BYTES: usize = 1 << 20;

/// No other call comes between its collectives, and all of them carry its signature.
pub(crate) struct CompoundCall<'a> {
    pub guard: GroupGuard<'a>,
    pub signature: Call,
}

impl<'a> CompoundCall<'a> {
    pub fn new(guard: GroupGuard<'a>, signature: Call) -> Self {
        Self { guard, signature }
    }

    pub fn all_reduce<T: Element>(&mut self, values: &mut [T], op: ReduceOp) -> Result<()> {
        let signature = self.signature;
        self.guard.run(signature, async |executor| {
            executor.combine(signature, values, op).await
        })
    }

    pub fn broadcast(&mut self, bytes: Operand<'_>, root: usize) -> Result<()> {
        let signature = self.signature;
        self.guard.run(signature, async |executor| {
            executor.broadcast(signature, bytes, root).await
        })
    }

    /// Runs collectives whose tensors can be used again if they fail, even with a frozen peer.
    pub fn revocably<T>(
        &mut self,
        work: impl AsyncFnOnce(&mut Executor) -> Result<T>,
    ) -> Result<T> {
        let revocably = async |executor: &mut Executor| executor.revocably(work).await;
        (self.guard.run(self.signature, revocably)).inspect_err(|error| self.abort(error))
    }

    /// Broadcasts bytes whose length only the root knows.
    pub fn bytes_of_rank(&mut self, root: usize, mut bytes: Vec<u8>) -> Result<Vec<u8>> {
        let mut len = bytes.len() as u64;
        self.broadcast(Operand::Borrowed(len.as_mut_bytes()), root)?;
        bytes.truncate(len as usize);
        for part in chunks(0..len as usize, CLAIMED_BYTES) {
            bytes.resize(part.end.max(bytes.len()), 0);
            self.broadcast(Operand::Borrowed(&mut bytes[part]), root)?;
        }
        Ok(bytes)
    }

    /// Turns the lowest rank's problem, if any has one, into the same error on all. The group
    /// survives that.
    pub fn on_every_rank<T>(
        &mut self,
        own: Result<T, String>,
        error: impl FnOnce(usize, String) -> Error,
    ) -> Result<T> {
        let rank = self.guard.communicator.rank() as u64;
        let mut lowest = [if own.is_ok() { u64::MAX } else { rank }];
        self.all_reduce(&mut lowest, ReduceOp::Min)?;
        let own_problem = match own {
            Ok(value) if lowest == [u64::MAX] => return Ok(value),
            own => own.err().unwrap_or_default(),
        };
        let culprit = lowest[0] as usize;
        let problem = self.bytes_of_rank(culprit, own_problem.into())?;
        Err(error(culprit, String::from_utf8_lossy(&problem).into()))
    }

    /// For long work between two collectives, so that the ranks that wait for it do not time out.
    pub fn progress(&self) {
        self.guard.communicator.progress();
    }

    /// Ends the group for every rank, because of an error that only this one may know of.
    pub fn abort(&self, error: &Error) {
        (self.guard.communicator).abort(self.signature.name(), &error.to_string());
    }
}
