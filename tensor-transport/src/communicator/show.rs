//! Showing a communicator to whoever looks at the job.

use std::time::{Duration, Instant};

use super::Communicator;
use crate::Result;
use crate::status::{self, Status};

impl Communicator {
    /// Has `tensorverbs status` and [`Node::status`](crate::Node::status) show this communicator as
    /// `name`, with its [numbered](Self::start_numbering) calls. Those that have failed by now are
    /// no longer shown.
    ///
    /// `describe` turns a call's [label](Self::label_next_call) into words. The node may be locked
    /// meanwhile, so it must be short, and must not call the node.
    pub fn show_as(&self, name: impl Into<String>, describe: fn([u64; 3]) -> String) {
        let (name, driver) = (name.into(), self.node.driver());
        if let Ok(mut engine) = driver.lock() {
            engine.communicators().0.list(self.slot, name, describe);
            drop(engine);
            driver.listen_locally();
        }
    }

    /// Keeps the arguments of the next [supervised](Self::supervise) call with it, in the ring of
    /// this member's latest calls.
    #[inline]
    pub fn label_next_call(&self, label: [u64; 3]) {
        self.journal.label_next(label);
    }

    /// Asks every member where it is, and gives each `timeout` to answer. It is no collective, and
    /// works from any thread, during a call and after a failure.
    ///
    /// # Errors
    /// If the process is out of descriptors, and in a forked child.
    pub fn status(&self, timeout: Duration) -> Result<Status> {
        let driver = self.node.driver();
        let roster = (driver.lock()?.communicator(self.slot)).roster(driver.endpoint.job());
        Ok(status::of_rosters(&self.node, vec![roster], timeout)?.remove(0))
    }

    /// The report for a call that is stuck, from what the members have gossiped from `since` on.
    pub(super) fn gossiped_status(&self, since: Instant) -> Option<Status> {
        let driver = self.node.driver();
        let mut engine = driver.lock().ok()?;
        let state = engine.communicator(self.slot);
        let (roster, findings) = (state.roster(driver.endpoint.job()), state.findings(since));
        drop(engine);
        Some(status::assess(roster, findings, since))
    }
}
