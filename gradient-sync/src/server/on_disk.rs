//! The ranks of a save or a load: each works on its files, and then all hear how that went.

use std::path::Path;

use tensor_transport::Element;

use crate::collective::Call;
use crate::group::GroupGuard;
use crate::{Error, ReduceOp, Result, disk};

pub(super) struct DiskCall<'a> {
    /// `None` for a rank that works alone, because its group has failed.
    pub guard: Option<GroupGuard<'a>>,
    pub call: Call,
    pub rank: usize,
    pub path: &'a Path,
}

impl DiskCall<'_> {
    /// Whether this rank decides what the folder holds.
    pub fn leads(&self) -> bool {
        self.guard.is_none() || self.rank == 0
    }

    /// Does this rank's `work`. If any rank's fails, all get the same error, and the group survives.
    pub fn each<T>(
        &mut self,
        work: impl FnOnce(disk::Progress<'_>) -> disk::Result<T>,
    ) -> Result<T> {
        let outcome = work(&|| self.guard.iter().for_each(GroupGuard::progress));
        let (call, path) = (self.call, self.path);
        match &mut self.guard {
            Some(guard) => {
                guard.on_every_rank(call, outcome, |rank, it| refusal(call, path, rank, it))
            }
            None => outcome.map_err(|problem| refusal(call, path, self.rank, problem)),
        }
    }

    /// Gives every rank the values that any has put in place of zeros.
    pub fn merge(&mut self, values: &mut [impl Element]) -> Result<()> {
        let combine = |guard: &mut GroupGuard<'_>| guard.combine(self.call, values, ReduceOp::Or);
        self.guard.as_mut().map_or(Ok(()), combine)
    }

    /// The leader's `bytes`.
    pub fn leaders(&mut self, bytes: Vec<u8>) -> Result<Vec<u8>> {
        match &mut self.guard {
            Some(guard) => guard.bytes_of_rank(self.call, 0, bytes),
            None => Ok(bytes),
        }
    }
}

pub(super) fn refusal(call: Call, folder: &Path, rank: usize, problem: String) -> Error {
    Error::Checkpoint {
        action: call.name(),
        folder: folder.into(),
        rank,
        problem,
    }
}
