//! Timing a collective out, and saying who is late.

use std::fmt::{Display, Write};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::Communicator;
use crate::engine::{Engine, Lateness};
use crate::idle::IdleTimer;
use crate::{Error, ErrorKind};

/// A call warns once it has been stuck for this part of its timeout.
const WARNING_PART: u32 = 10;
/// By this part, every member that can be reached through the others has answered.
const DIALLING_PART: u32 = 4;
/// A call that fails after this part has most likely met another member's timeout.
const REPORTING_PART: u32 = 2;
/// The most ranks in one list of a message.
const SHOWN: usize = 16;

/// The timeout of one wait on a communicator. It counts time in which no member advances.
pub(super) struct Watchdog {
    timeout: Option<Duration>,
    may_warn: bool,
    /// It starts with the first check, so a call that never waits reads no clock.
    running: Option<Running>,
}

struct Running {
    timer: IdleTimer,
    began: Instant,
    /// The counts of this member's progress and of the others' at the last tick.
    own: u64,
    others: Option<u64>,
    /// A member that has not answered since the older of these is silent.
    checkpoints: [Instant; 2],
}

impl Communicator {
    /// Such as "collective 7 of the group, barrier, is waiting for rank 2, which has not called it".
    fn describe_wait(
        &self,
        engine: &Engine,
        call: &dyn Display,
        late: &[(Lateness, usize)],
    ) -> String {
        let mut text = match self.journal.number() {
            Some(number) => format!("collective {number} of the group, {call}, is waiting for "),
            None => format!("{call} is waiting for "),
        };
        for (index, alike) in late.chunk_by(|a, b| a.0 == b.0).enumerate() {
            let ranks = Vec::from_iter(alike.iter().map(|&(_, rank)| rank));
            let in_job = |&rank: &usize| engine.res.links.rank_in_job(self.members[rank]);
            let in_job = Vec::from_iter(ranks.iter().filter_map(in_job));
            text += if index > 0 { ", and for " } else { "" };
            text += &describe_ranks(&ranks);
            if in_job.len() == ranks.len() && in_job != ranks {
                let _ = write!(text, " ({} of the job)", describe_ranks(&in_job));
            }
            text += match (alike[0].0, alike.len()) {
                (Lateness::Absent, 1) => ", which has not called it",
                (Lateness::Absent, _) => ", which have not called it",
                (Lateness::Working, 1) => ", which is held up by its own work",
                (Lateness::Working, _) => ", which are held up by their own work",
                (Lateness::Silent, 1) => ", which does not answer",
                (Lateness::Silent, _) => ", which do not answer",
            };
        }
        text
    }
}

/// Such as "rank 2" or "ranks 0, 1, 5", for a message. A long list ends with "and 40 more".
pub fn describe_ranks(ranks: &[usize]) -> String {
    let shown = Vec::from_iter(ranks.iter().take(SHOWN).map(usize::to_string)).join(", ");
    match ranks.len() {
        1 => format!("rank {shown}"),
        ..=SHOWN => format!("ranks {shown}"),
        count => format!("ranks {shown} and {} more", count - SHOWN),
    }
}

impl Watchdog {
    #[inline]
    pub fn new(timeout: Option<Duration>) -> Self {
        Self {
            timeout,
            may_warn: true,
            running: None,
        }
    }

    pub fn quiet(self) -> Self {
        Self {
            may_warn: false,
            ..self
        }
    }

    /// Gives the error of a call that has long been stuck the report on every member.
    #[cold]
    pub fn add_report(&self, communicator: &Communicator, error: &mut Error) {
        if let Some(running) = &self.running
            && running.timer.has_idled_for(REPORTING_PART)
        {
            error.set_status(
                communicator
                    .gossiped_status(running.checkpoints[0])
                    .map(Arc::new),
            );
        }
    }

    /// Fails if the time is up. Otherwise it returns when to check again.
    pub fn check(
        &mut self,
        communicator: &Communicator,
        call: &dyn Display,
    ) -> Result<Option<Instant>, Error> {
        let Some(timeout) = self.timeout else {
            return Ok(None);
        };
        let now = Instant::now();
        match &mut self.running {
            Some(running) if now < running.timer.due() => {}
            Some(running) => running.tick(communicator, call, now, &mut self.may_warn)?,
            None => {
                self.running = IdleTimer::start(timeout, now).map(|timer| Running {
                    timer,
                    began: now,
                    own: communicator.calls.progress(),
                    others: None,
                    checkpoints: [now; 2],
                })
            }
        }
        Ok(self.running.as_ref().map(|running| running.timer.due()))
    }
}

impl Running {
    fn tick(
        &mut self,
        communicator: &Communicator,
        call: &dyn Display,
        now: Instant,
        may_warn: &mut bool,
    ) -> Result<(), Error> {
        let mut engine = communicator.node.driver().lock()?;
        let mut state = engine.communicator(communicator.slot);
        let own = state.own_progress();
        let has_advanced = std::mem::replace(&mut self.own, own) != own || {
            let others = state.ask_for_statuses(self.began, self.timer.interval(), now);
            self.others.replace(others).is_some_and(|it| it != others)
        };
        let was_due = self.timer.due();
        self.timer.tick(now, has_advanced);
        // After a stop, the others need time to answer again.
        let was_stopped = self.timer.due() - was_due > self.timer.interval();
        if !was_stopped && now - self.checkpoints[1] > self.timer.timeout() / DIALLING_PART {
            self.checkpoints = [self.checkpoints[1], now];
        }
        let since = self.checkpoints[0];
        if self.timer.has_idled_for(DIALLING_PART) {
            state.dial_silent_rank(since);
        }
        let warns = *may_warn && self.timer.has_idled_for(WARNING_PART);
        if !(warns || self.timer.has_expired()) {
            return Ok(());
        }
        let mut late = state.late_ranks(since);
        if late.is_empty() {
            let awaited = communicator.calls.awaited().unwrap_or(communicator.rank);
            late.push((Lateness::Working, awaited));
        }
        let (wait, timeout) = (
            communicator.describe_wait(&engine, call, &late),
            self.timer.timeout(),
        );
        drop(engine);
        if !self.timer.has_expired() {
            *may_warn = false;
            tracing::warn!(
                "after {:.1?} with no progress, {wait}",
                timeout / WARNING_PART
            );
            return Ok(());
        }
        Err(communicator.error(late[0].1, ErrorKind::Timeout(timeout)).saying(format!(
            "timed out after {timeout:.1?} with no progress: {wait}; check that every rank makes \
             the same calls, or raise TENSORVERBS_TIMEOUT"
        )))
    }
}
