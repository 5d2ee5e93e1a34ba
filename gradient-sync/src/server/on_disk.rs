//! The ranks of a save or a load: each works on its files, and then all hear how that went.

use std::path::Path;

use tensor_transport::Element;

use crate::group::CompoundCall;
use crate::{Error, ReduceOp, Result, disk};

pub(super) struct DiskCall<'a> {
    /// `None` for a rank that works alone, because its group has failed.
    pub call: Option<CompoundCall<'a>>,
    pub action: &'static str,
    pub rank: usize,
    pub path: &'a Path,
}

impl DiskCall<'_> {
    /// Whether this rank decides what the folder holds.
    pub fn leads(&self) -> bool {
        self.call.is_none() || self.rank == 0
    }

    /// Does this rank's `work`. If any rank's fails, all get the same error, and the group survives.
    pub fn each<T>(
        &mut self,
        work: impl FnOnce(disk::Progress<'_>) -> disk::Result<T>,
    ) -> Result<T> {
        let outcome = work(&|| self.call.iter().for_each(CompoundCall::progress));
        let refuse = refusal(self.action, self.path);
        match &mut self.call {
            Some(call) => call.on_every_rank(outcome, refuse),
            None => outcome.map_err(|problem| refuse(self.rank, problem)),
        }
    }

    /// Gives every rank the values that any has put in place of zeros.
    pub fn merge(&mut self, values: &mut [impl Element]) -> Result<()> {
        (self.call.as_mut()).map_or(Ok(()), |call| call.all_reduce(values, ReduceOp::Or))
    }

    /// The leader's `bytes`.
    pub fn leaders(&mut self, bytes: Vec<u8>) -> Result<Vec<u8>> {
        match &mut self.call {
            Some(call) => call.bytes_of_rank(0, bytes),
            None => Ok(bytes),
        }
    }
}

/// Makes the error for a rank's problem.
pub(super) fn refusal(action: &'static str, folder: &Path) -> impl Fn(usize, String) -> Error {
    move |rank, problem| Error::Checkpoint {
        action,
        folder: folder.into(),
        rank,
        problem,
    }
}
