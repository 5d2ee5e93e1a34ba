//! How a failure ends a communicator.

use std::time::{Duration, Instant};

use super::Communicator;
use crate::engine::{Engine, Subject};
use crate::{Error, ErrorKind};

/// How long a member that has only seen an effect of a failure waits to hear of its cause.
const AWAIT_CAUSE: Duration = Duration::from_millis(500);
/// How long a call that has failed waits for the members to stop writing its tensors.
pub(super) const AWAIT_RELEASE: Duration = Duration::from_secs(1);

/// Until when to wait for a better cause than `error`.
pub(super) fn cause_is_due(error: &Error) -> Option<Instant> {
    let is_effect = matches!(
        error.kind(),
        ErrorKind::LeaseEnded | ErrorKind::Connection(cm_endpoint::Error::Unreachable { .. })
    );
    is_effect.then(|| Instant::now() + AWAIT_CAUSE)
}

impl Communicator {
    pub(super) fn error(&self, rank: usize, kind: ErrorKind) -> Error {
        Error::from(kind).with(Some(self.members[rank]), None)
    }

    #[inline]
    pub(super) fn poison_in(&self, engine: &Engine) -> Option<Error> {
        let (culprit, reason) = engine.poison_of(self.id)?;
        Some(Error::from(ErrorKind::Poisoned(reason)).blaming(culprit))
    }

    /// Like [`fail`](Self::fail), for a thread that may first wait to hear of the cause.
    pub(super) fn await_cause_and_fail(&self, operation: &'static str, error: Error) -> Error {
        if let until @ Some(_) = cause_is_due(&error) {
            let cause =
                |engine: &mut Engine| self.poison_in(engine).ok_or(Subject::Communicator(self.id));
            self.node.driver().wait(until, cause);
        }
        self.fail(operation, error)
    }

    /// Poisons the communicator, and returns the error that best names the cause.
    pub(super) fn fail(&self, operation: &'static str, error: Error) -> Error {
        self.status.leave();
        let Ok(mut engine) = self.node.driver().lock() else {
            return error.during(operation);
        };
        let error = self.poison_in(&engine).unwrap_or_else(|| {
            let culprit = (self.members.iter()).position(|&member| Some(member) == error.peer());
            engine.with_ranks(error).blaming(culprit)
        });
        let error = error.during(operation);
        let reason = match engine.rank_in_job(self.members[self.rank]) {
            Some(in_job) if in_job != self.rank => {
                format!("on rank {} (rank {in_job} of the job), {error}", self.rank)
            }
            _ => format!("on rank {}, {error}", self.rank),
        };
        engine.poison(self.id, error.rank(), &reason, true);
        engine.shut_communicator(self.id);
        error
    }

    /// Poisons the communicator for all members, and returns the error that best names the cause.
    pub fn abort(&self, operation: &'static str, reason: &str) -> Error {
        self.fail(operation, ErrorKind::Aborted(reason.into()).into())
    }

    /// Whether this member knows that the communicator is poisoned.
    pub fn has_failed(&self) -> bool {
        let engine = self.node.driver().lock();
        engine.map_or(true, |engine| engine.poison_of(self.id).is_some())
    }

    /// Poisons the communicator for this member only: for a failure that all learn of by themselves.
    pub fn seal(&self, reason: &str) {
        if let Ok(mut engine) = self.node.driver().lock() {
            engine.poison(self.id, None, reason, false);
            engine.shut_communicator(self.id);
        }
    }

    pub(super) fn is_released_in(&self, engine: &Engine) -> bool {
        !engine.is_still_written(self.id, self.status.calls())
    }

    /// For a call that has failed and dropped its loans: waits briefly for the members to let go of
    /// what they may write, and says whether they have. Its tensors are then safe to use.
    pub fn await_release(&self) -> bool {
        let released = |engine: &mut Engine| {
            (self.is_released_in(engine).then_some(())).ok_or(Subject::Communicator(self.id))
        };
        let until = Instant::now() + AWAIT_RELEASE;
        self.node.driver().wait(Some(until), released).is_some()
    }
}
