//! Telling an operation that is slow from one that is stuck.
//!
//! An operation advances when its bytes move, or those of an earlier operation with the same peer,
//! behind which it may be queued. Later ones do not count, or a busy link would keep a call that is
//! never matched waiting for ever. Nothing here runs until an operation has been pending for one
//! tick of its [`IdleTimer`].

use std::time::{Duration, Instant};

use super::message::Message;
use super::{Engine, Id, Kind, Op, Target};
use crate::ErrorKind;
use crate::idle::IdleTimer;

/// A survey looks at every operation, so the next waits this long for each.
const REST_PER_OPERATION: Duration = Duration::from_micros(10);
/// So many fit in a message on every link.
const IDS_PER_MESSAGE: usize = 1000;

/// What one link has done lately.
#[derive(Default)]
pub(super) struct Activity {
    /// When the oldest operation started that has advanced since the last survey.
    oldest: Option<Instant>,
    /// The link's count of bytes at the last survey, and at the peer's last question.
    surveyed: u64,
    reported: u64,
    has_moved: bool,
    is_to_be_asked: bool,
}

impl Activity {
    #[inline]
    pub fn note(&mut self, op: &Op) {
        self.oldest = Some(self.oldest.map_or(op.started, |it| it.min(op.started)));
    }
}

impl Engine {
    /// The operation's timer is due.
    pub(super) fn tick(&mut self, id: Id) {
        let Some(timer) = self.ops.get(id).and_then(|op| op.idle) else {
            return;
        };
        if self.now >= self.next_survey {
            let rest = REST_PER_OPERATION * self.ops.len() as u32;
            self.next_survey = self.now + rest.max(timer.interval().min(Duration::from_millis(10)));
            self.survey();
        }
        let Some(Op {
            idle: Some(timer),
            has_advanced,
            is_preparing,
            ..
        }) = self.ops.get_mut(id)
        else {
            return;
        };
        timer.tick(self.now, std::mem::take(has_advanced) || *is_preparing);
        let timer = *timer;
        match timer.has_expired() {
            true => self.end(id, Err(ErrorKind::Timeout(timer.timeout()))),
            false => self.note_deadline(id, Some(timer.due())),
        }
    }

    /// Marks the operations that have advanced, and asks the peers about those that only they see.
    fn survey(&mut self) {
        let links = &mut self.links.table;
        for link in links.values_mut() {
            let moved = link.moved_bytes();
            link.activity.has_moved =
                std::mem::replace(&mut link.activity.surveyed, moved) != moved;
        }
        for (_, op) in self.ops.iter() {
            if let Some(link) = op.via.and_then(|via| links.get_mut(via))
                && (op.is_preparing || op.moving && link.activity.has_moved)
            {
                link.activity.note(op);
            }
        }
        for op in self.ops.values_mut().filter(|op| op.idle.is_some()) {
            let oldest = op.via.and_then(|via| links.get(via)?.activity.oldest);
            op.has_advanced |= oldest.is_some_and(|oldest| oldest <= op.started);
            let holders = op
                .loans
                .iter()
                .filter_map(|&id| Some(self.loans.get(id)?.via));
            let is_send = matches!(op.kind, Kind::Send { .. });
            for via in holders.chain(op.via.filter(|_| is_send)) {
                (links.get_mut(via).into_iter()).for_each(|it| it.activity.is_to_be_asked = true);
            }
        }
        let asked = links.select(|link| link.activity.is_to_be_asked);
        for link in links.values_mut() {
            (link.activity.oldest, link.activity.is_to_be_asked) = (None, false);
        }
        for via in asked {
            self.links.send(via, &Message::AskProgress, &[]);
        }
    }

    /// Tells a peer which of its operations and loans this node has worked on since it last asked.
    pub(super) fn progress_asked(&mut self, via: Id) {
        let Some(link) = self.links.table.get_mut(via) else {
            return;
        };
        let moved = link.moved_bytes();
        let has_moved = std::mem::replace(&mut link.activity.reported, moved) != moved;
        let is_advancing =
            |op: &Op| op.via == Some(via) && (op.is_preparing || op.moving && has_moved);
        let advancing = self.ops.iter().filter(|(_, op)| is_advancing(op));
        let ops = Vec::from_iter(advancing.filter_map(|(_, op)| match op.kind {
            Kind::Recv { sender } => sender,
            Kind::Fetch {
                target: Target::Export(export),
                ..
            } => Some(export),
            _ => None,
        }));
        let grants = self.windows.take_used_grants(via, has_moved);
        let ops = ops
            .chunks(IDS_PER_MESSAGE)
            .map(|it| (it.into(), Vec::new()));
        let grants = grants
            .chunks(IDS_PER_MESSAGE)
            .map(|it| (Vec::new(), it.into()));
        for (ops, grants) in ops.chain(grants) {
            self.links
                .send(via, &Message::Progress { ops, grants }, &[]);
        }
    }

    pub(super) fn progress_reported(&mut self, via: Id, ops: &[Id], grants: &[Id]) {
        let lenders = grants.iter().filter_map(|&id| self.loans.get(id)?.op);
        for id in lenders.chain(ops.iter().copied()) {
            if let (Some(op), Some(link)) = (self.ops.get_mut(id), self.links.table.get_mut(via)) {
                op.has_advanced = true;
                link.activity.note(op);
            }
        }
    }

    /// For a node that is going away: its sends and writes go on only while they advance.
    pub fn linger(&mut self, timeout: Duration, now: Instant) {
        let Some(timer) = IdleTimer::start(timeout, now) else {
            return;
        };
        for id in self.ops.select(Op::is_outgoing) {
            if let Some(op) = self.running(id) {
                op.idle = Some(timer);
                self.note_deadline(id, Some(timer.due()));
            }
        }
    }
}
