//! How a rank's process group is brought to an end.

use std::time::{Duration, Instant};

use rustix::process::{Signal, kill_process};

use super::members::Member;

/// After so many seconds, the [filters](Member::is_filter) or the others get a signal.
type Step = (u64, Target, Signal);

#[derive(Clone, Copy, PartialEq)]
enum Target {
    Filters,
    Others,
}

pub struct Shutdown {
    start: Instant,
    steps: &'static [Step],
    /// When whatever is left is killed.
    limit: Duration,
}

impl Shutdown {
    /// For every rank, once one has failed. The first pause lets them say what they saw.
    pub fn after_failure() -> Self {
        Self {
            start: Instant::now(),
            steps: &[
                (1, Target::Others, Signal::TERM),
                (3, Target::Filters, Signal::TERM),
            ],
            limit: Duration::from_secs(5),
        }
    }

    /// For what a rank has left running.
    pub fn after_success() -> Self {
        Self {
            start: Instant::now(),
            steps: &[
                (1, Target::Others, Signal::TERM),
                (5, Target::Others, Signal::KILL),
            ],
            limit: Duration::from_secs(30),
        }
    }

    /// Sends the signal that is due, if any.
    pub fn advance(&mut self, members: &[&Member]) {
        if let [(seconds, target, signal), rest @ ..] = self.steps
            && self.start.elapsed().as_secs() >= *seconds
        {
            self.steps = rest;
            let is_target = |it: &&&Member| it.is_filter == (*target == Target::Filters);
            for member in members.iter().filter(is_target) {
                // It fails only if the process has just ended, or is another user's.
                let _ = kill_process(member.id, *signal);
            }
        }
    }

    pub fn is_over(&self) -> bool {
        self.start.elapsed() >= self.limit
    }
}
