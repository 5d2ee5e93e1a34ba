//! Deadlines, and telling an operation that is slow from one that is stuck.
//!
//! An operation advances when its bytes move, or those of an earlier operation with the same peer,
//! behind which it may be queued. Later ones do not count, or a busy link would keep a call that is
//! never matched waiting for ever. No progress is looked for until an operation has been pending
//! for one tick of its [`IdleTimer`].

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use super::kind::Role;
use super::{Kind, Op, Operations};
use crate::ErrorKind;
use crate::engine::earliest;
use crate::engine::message::Message;
use crate::engine::resources::Resources;
use crate::engine::table::{Id, Table};
use crate::idle::IdleTimer;

/// A survey looks at every operation, so the next waits this long for each.
const REST_PER_OPERATION: Duration = Duration::from_micros(10);
/// So many fit in a message on every link.
const IDS_PER_MESSAGE: usize = 1000;

fn is_deadline_in(ops: &Table<Op>) -> impl Fn(Instant, Id) -> bool {
    |at, id| {
        let timers = ops.get(id).filter(|op| !op.is_done()).map(|op| &op.timers);
        timers.is_some_and(|it| it.deadline == Some(at) || it.idle.is_some_and(|it| it.due() == at))
    }
}

impl Op {
    fn is_advancing(&self, has_link_moved: bool) -> bool {
        self.is_preparing() || self.is_transferring() && has_link_moved
    }
}

impl Operations {
    pub(super) fn note_deadline(&mut self, id: Id, deadline: Option<Instant>) {
        if let Some(at) = deadline {
            self.deadlines.add(at, id, is_deadline_in(&self.table));
        }
    }

    /// Nothing is due before this.
    pub fn next_deadline(&self) -> Option<Instant> {
        self.deadlines.next()
    }

    pub fn set_deadline(&mut self, id: Id, deadline: Option<Instant>) {
        let Some(op) = self.table.get_mut(id) else {
            return;
        };
        let latest = match (op.result(), &op.kind) {
            (None, Kind::Export(terms)) => terms.expires,
            (None | Some(Ok(())), _) => None,
            (Some(Err(_)), _) => op.timers.deadline,
        };
        let deadline = earliest([deadline, latest]);
        (op.timers.deadline, op.timers.idle) = (deadline, None);
        self.note_deadline(id, deadline);
    }

    /// For a node that is going away: its sends and writes go on only while they advance.
    pub fn linger(&mut self, timeout: Duration, now: Instant) {
        let Some(timer) = IdleTimer::start(timeout, now) else {
            return;
        };
        for id in self.table.select(|op| op.kind.is_outgoing()) {
            if let Some(op) = self.running(id) {
                op.timers.idle = Some(timer);
                self.note_deadline(id, Some(timer.due()));
            }
        }
    }

    /// Attends to the timers that are due, until it finds an operation that must fail.
    pub(in crate::engine) fn next_expired(
        &mut self,
        res: &mut Resources,
    ) -> Option<(Id, ErrorKind)> {
        loop {
            let id = (self.deadlines).take_due(res.now, is_deadline_in(&self.table))?;
            let op = self.table.get(id)?;
            let allowed = match op.timers.deadline.filter(|&at| at <= res.now) {
                Some(at) if op.is_running() => {
                    Some(at.saturating_duration_since(op.timers.started))
                }
                Some(_) => {
                    self.give_up_memory(id, res);
                    None
                }
                None => self.tick(id, res),
            };
            if let Some(allowed) = allowed {
                return Some((id, ErrorKind::Timeout(allowed)));
            }
        }
    }

    /// The operation's idle timer is due. Gives its timeout, if that has passed.
    fn tick(&mut self, id: Id, res: &mut Resources) -> Option<Duration> {
        let interval = self.table.get(id)?.timers.idle?.interval();
        if self.next_survey.is_none_or(|at| res.now >= at) {
            let rest = REST_PER_OPERATION * self.len() as u32;
            self.next_survey = Some(res.now + rest.max(interval.min(Duration::from_millis(10))));
            self.survey(res);
        }
        let op = self.table.get_mut(id)?;
        let has_advanced = std::mem::take(&mut op.timers.has_advanced) || op.is_preparing();
        let timer = op.timers.idle.as_mut()?;
        timer.tick(res.now, has_advanced);
        if timer.has_expired() {
            return Some(timer.timeout());
        }
        let due = timer.due();
        self.note_deadline(id, Some(due));
        None
    }

    /// Marks the operations that have advanced, and asks the peers about those that only they see.
    fn survey(&mut self, res: &mut Resources) {
        let mut activities = res.links.survey();
        for (_, op) in self.table.iter() {
            if let Some(activity) = op.via.and_then(|via| activities.get_mut(&via))
                && op.is_advancing(activity.has_moved)
            {
                activity.oldest = earliest([activity.oldest, Some(op.timers.started)]);
            }
        }
        let mut asked = BTreeSet::new();
        let timed = |op: &&mut Op| op.timers.idle.is_some();
        for op in self.table.values_mut().filter(timed) {
            let oldest = op.via.and_then(|via| activities.get(&via)?.oldest);
            op.timers.has_advanced |= oldest.is_some_and(|oldest| oldest <= op.timers.started);
            let holder = |&exposure| res.exposures.holder(exposure);
            asked.extend(op.exposures.iter().filter_map(holder));
            asked.extend(op.via.filter(|_| op.kind.role() == Role::Offers));
        }
        for via in asked {
            res.links.send(via, &Message::AskProgress, &[]);
        }
    }

    /// Tells a peer which of its operations and exposures this node has worked on since it last asked.
    pub(in crate::engine) fn report_progress(&self, via: Id, res: &mut Resources) {
        let has_moved = res.links.has_moved_since_report(via);
        let advancing =
            (self.table.iter()).filter(|(_, op)| op.via == Some(via) && op.is_advancing(has_moved));
        let ops = Vec::from_iter(advancing.filter_map(|(_, op)| op.kind.counterpart()));
        let exposures = res.windows.take_used(via, has_moved);
        let ops = ops.chunks(IDS_PER_MESSAGE).map(|it| (it.into(), vec![]));
        let exposures = (exposures.chunks(IDS_PER_MESSAGE)).map(|it| (vec![], it.into()));
        for (ops, exposures) in ops.chain(exposures) {
            (res.links).send(via, &Message::Progress(ops, exposures), &[]);
        }
    }

    pub(in crate::engine) fn progress_reported(
        &mut self,
        via: Id,
        ops: &[Id],
        exposures: &[Id],
        res: &mut Resources,
    ) {
        let owners = exposures.iter().filter_map(|&it| res.exposures.op(it));
        for id in owners.chain(ops.iter().copied()) {
            if let Some(op) = self.table.get_mut(id) {
                op.timers.has_advanced = true;
                res.links.note_progress(via, op.timers.started);
            }
        }
    }
}
