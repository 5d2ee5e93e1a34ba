//! How a failure ends a communicator.

use std::time::Duration;

use super::Communicator;
use crate::engine::Engine;
use crate::{Error, ErrorKind};

/// How long a rank that has only seen an effect of a failure waits to hear of its cause.
const AWAIT_CAUSE: Duration = Duration::from_millis(500);
/// How long a call that has failed waits for the other ranks to stop writing its tensors.
const AWAIT_RELEASE: Duration = Duration::from_secs(1);

impl Communicator {
    pub(super) fn error(&self, rank: usize, kind: ErrorKind) -> Error {
        Error::from(kind).with(Some(self.members[rank]), None)
    }

    /// Why no call can succeed any more.
    #[inline]
    pub(super) fn poison(&self) -> Option<Error> {
        if self.node.pool().is_inherited() {
            return Some(mr_registry::Error::Forked.into());
        }
        let poison = self.calls.poison()?;
        Some(Error::from(ErrorKind::Poisoned(poison.reason.clone())).blaming(poison.culprit))
    }

    /// Like [`fail`](Self::fail), but if `error` is only an effect, it first waits for the cause.
    pub(super) async fn await_cause_and_fail(
        &self,
        operation: &'static str,
        error: Error,
    ) -> Error {
        if matches!(
            error.kind(),
            ErrorKind::LeaseEnded | ErrorKind::Connection(cm_endpoint::Error::Unreachable { .. })
        ) {
            (self.wait_at_most(AWAIT_CAUSE, |_| self.calls.is_poisoned())).await;
        }
        self.fail(operation, error)
    }

    /// Poisons the communicator, and returns the error that best names the cause.
    fn fail(&self, operation: &'static str, mut error: Error) -> Error {
        self.calls.leave();
        let Ok(mut engine) = self.node.driver().lock() else {
            return error.during(operation);
        };
        let status = error.take_status();
        let mut error = self.poison().unwrap_or_else(|| {
            let culprit = (self.members.iter()).position(|&member| Some(member) == error.peer());
            engine.res.links.with_rank(error).blaming(culprit)
        });
        error.set_status(status);
        let error = error.during(operation);
        let reason = match engine.res.links.rank_in_job(self.members[self.rank]) {
            Some(in_job) if in_job != self.rank => {
                format!("on rank {} (rank {in_job} of the job), {error}", self.rank)
            }
            _ => format!("on rank {}, {error}", self.rank),
        };
        let mut state = engine.communicator(self.slot);
        state.fail(error.rank(), &reason, true);
        error
    }

    /// Poisons the communicator for all members, and returns the error that best names the cause.
    pub fn abort(&self, operation: &'static str, reason: &str) -> Error {
        self.fail(operation, ErrorKind::Aborted(reason.into()).into())
    }

    /// Whether this member knows that the communicator is poisoned.
    pub fn has_failed(&self) -> bool {
        self.poison().is_some()
    }

    /// Poisons the communicator for this member only: for a failure that all learn of by themselves.
    pub fn seal(&self, reason: &str) {
        self.with_state(|mut state| state.fail(None, reason, false));
    }

    /// For a call that has failed and dropped what it had exposed: waits briefly for the other
    /// ranks to let go of what they may write, and says whether they have. Its tensors are then
    /// safe to use.
    pub async fn released(&self) -> bool {
        let is_released = |engine: &Engine| !engine.res.exposures.is_still_written(self.id);
        self.wait_at_most(AWAIT_RELEASE, is_released).await
    }
}
