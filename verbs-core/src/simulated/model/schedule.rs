//! What may happen next, by the ordering rules of verbs, and the seed's choice among it.

use fastrand::Rng;

use super::request::Phase;
use super::{Kind, Model};
use crate::raw::*;

/// The most requests of a queue pair that are on the wire at once.
const WINDOW: usize = 64;

#[derive(Clone, Copy)]
pub enum Action {
    /// Starts the request at this index, or places a part of it, or completes its receive.
    Move {
        index: usize,
        reads: u8,
    },
    /// Takes the acknowledgement of the oldest request.
    Complete,
    /// Finds that the acknowledgement has been lost.
    Miss,
    /// Puts the oldest late WRITE of its device in memory.
    Land,
    FlushSend,
    FlushReceive,
}

/// A queue pair's own odds. With even ones, nothing would ever fall far behind.
pub struct Temper {
    speed: u32,
    reads: u32,
    others: u32,
    completions: u32,
}

impl Temper {
    pub fn new(random: &mut Rng) -> Self {
        let mut odds = || [1, 8, 64][random.usize(..3)];
        Self {
            speed: odds(),
            reads: odds(),
            others: odds(),
            completions: odds(),
        }
    }
}

/// Keeps one of the items that it is offered, each as likely as its weight says.
struct Lottery<T> {
    winner: Option<T>,
    total: u32,
}

impl<T> Lottery<T> {
    const EMPTY: Self = Self {
        winner: None,
        total: 0,
    };

    fn offer(&mut self, random: &mut Rng, item: T, weight: u32) {
        self.total += weight;
        if random.u32(..self.total) < weight {
            self.winner = Some(item);
        }
    }
}

impl Model {
    pub(super) fn wake(&mut self, key: usize) {
        self.note_change();
        if !std::mem::replace(&mut self.pairs[key].is_busy, true) {
            self.busy.push(key);
        }
    }

    /// Whether there may be a step to take or a timer to watch.
    #[inline]
    pub fn may_have_work(&self) -> bool {
        !self.busy.is_empty() || !self.stalled.is_empty()
    }

    /// Asking changes nothing, so it does not alter a seed's run.
    pub fn has_work(&self) -> bool {
        self.busy.iter().any(|&key| {
            let mut any = false;
            self.list_actions(key, |_, _| any = true);
            any
        })
    }

    pub fn step(&mut self) -> bool {
        loop {
            let (mut random, mut places) = (self.random.fork(), Lottery::EMPTY);
            for (place, &key) in self.busy.iter().enumerate() {
                places.offer(&mut random, place, self.pairs[key].temper.speed);
            }
            let Some(place) = places.winner else {
                return false;
            };
            let (key, mut actions) = (self.busy[place], Lottery::EMPTY);
            self.list_actions(key, |it, weight| actions.offer(&mut random, it, weight));
            if let Some(action) = actions.winner {
                self.perform(key, action);
                return true;
            }
            self.pairs[self.busy.swap_remove(place)].is_busy = false;
        }
    }

    /// Takes a random number of steps.
    pub fn take_steps(&mut self, most: u32) {
        for _ in 0..self.random.u32(..=most) {
            if !self.step() {
                break;
            }
        }
    }

    fn list_actions(&self, key: usize, mut offer: impl FnMut(Action, u32)) {
        let pair = &self.pairs[key];
        let (odds, oldest) = (&pair.temper, pair.sends.front().map(|it| it.phase));
        if !self.devices[pair.device].late_writes.is_empty() {
            offer(Action::Land, 1);
        }
        if pair.state == IBV_QPS_ERR {
            if oldest.is_some() {
                offer(Action::FlushSend, odds.completions);
            }
            if !pair.receives.is_empty() {
                offer(Action::FlushReceive, odds.others);
            }
            return;
        }
        let awaits_answer = pair.retries.awaits_answer();
        match oldest {
            None | Some(Phase::Queued | Phase::Moving { .. }) => {}
            Some(Phase::Failed(fault)) if fault.is_local() => offer(Action::Complete, 1),
            _ if self.open_path(key).is_some() => offer(Action::Complete, odds.completions),
            _ if !awaits_answer => offer(Action::Miss, odds.completions),
            _ => {}
        }
        if !awaits_answer {
            self.list_moves(key, offer);
        }
    }

    /// Requests start in order. Anything may overtake a READ unless it is fenced, but a READ does
    /// so, and a WRITE overtakes a WRITE, only in memory with relaxed ordering.
    fn list_moves(&self, key: usize, mut offer: impl FnMut(Action, u32)) {
        let pair = &self.pairs[key];
        let (mut reads, mut is_writing) = (0, false);
        for (index, posted) in pair.sends.iter().enumerate().take(WINDOW) {
            let request = &posted.request;
            let has_started = match posted.phase {
                Phase::Done => continue,
                Phase::Failed(_) => return,
                phase => phase != Phase::Queued,
            };
            let is_relaxed = || self.regions.is_relaxed(request.remote().lkey);
            let is_read = request.kind == Kind::Read;
            let may_move = if has_started {
                !is_read || reads == 0 || is_relaxed()
            } else {
                !pair.retries.awaits_receive()
                    && (reads == 0 || !request.has(IBV_SEND_FENCE))
                    && (!is_read || reads < pair.settings.reads_out)
                    && (!is_writing || (!is_read && !request.uses_a_receive() && is_relaxed()))
            };
            if may_move {
                let odds = &pair.temper;
                let weight = if is_read { odds.reads } else { odds.others };
                offer(Action::Move { index, reads }, weight);
            }
            if !has_started || request.uses_a_receive() {
                return;
            }
            reads += u8::from(is_read);
            is_writing |= !is_read;
        }
    }
}
