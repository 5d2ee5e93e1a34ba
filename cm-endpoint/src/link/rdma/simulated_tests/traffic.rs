//! Random messages and transfers from one end to the other, each checked at the moment it ends.

use std::collections::VecDeque;
use std::mem::take;

use fastrand::Rng;

use super::world::World;
use crate::support::{End, Kind, Memory, pattern};
use crate::{Lease, MESSAGE_LIMIT, Outcome, Piece, Rights, Transfer};

/// Put in memory that has been handed back, where no device may read or write it.
const REUSED: u8 = 0xfe;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Style {
    Read,
    WriteWithNotice,
    /// The writer says so in a message, once the write has finished.
    WriteThenTell,
}

struct Errand {
    style: Style,
    lease: Lease,
    local: Memory,
    lent: Memory,
    was_cancelled: bool,
    was_revoked: bool,
    outcome: Option<Outcome>,
    has_arrived: bool,
    is_released: bool,
}

#[derive(Default)]
pub struct Traffic {
    /// By token.
    errands: Vec<Errand>,
    /// The messages on their way, each with the write that it tells of.
    messages: VecDeque<(Vec<u8>, Option<usize>)>,
}

impl Traffic {
    pub fn add(&mut self, world: &World, [holder, owner]: [&mut End; 2], random: &mut Rng) {
        let style = match random.u8(..8) {
            0..2 => Style::Read,
            2..4 => Style::WriteWithNotice,
            4 => Style::WriteThenTell,
            5 if random.bool() => return self.cancel_one(holder, random),
            5 => return self.revoke_a_read(owner),
            _ => {
                for _ in 0..1 << random.u8(..6) {
                    let len = random.usize(..=MESSAGE_LIMIT) >> random.u8(..10);
                    self.send(holder, pattern(random.usize(..251), len), None);
                }
                return;
            }
        };
        let (token, len) = (
            self.errands.len(),
            1 + (random.usize(..100_000) >> random.u8(..8)),
        );
        let mut contents = [pattern(token, len), vec![0xff; len]];
        if style == Style::Read {
            contents.reverse();
        }
        // Foreign memory of this size goes through frames.
        let [local, lent] = contents.map(|bytes| match random.u8(..8) {
            0 => Memory::holding(Kind::Foreign, &bytes),
            _ => world.holding(&bytes),
        });
        let step = len.div_ceil([1, 1, 2, 40][random.usize(..4)]);
        let piece = |at| Piece::new(at, at, step.min(len - at));
        let pieces = Vec::from_iter((0..len).step_by(step).map(piece));
        let rights = if style == Style::Read {
            Rights::Read
        } else {
            Rights::ReadWrite
        };
        let lease = owner.lend(token as u64, &lent, rights);
        let write = || Transfer::write(token as u64, &lease, local.span(), &pieces);
        let transfer = match style {
            Style::Read => Transfer::read(token as u64, &lease, local.span(), &pieces),
            Style::WriteWithNotice => write().notice(token as u32),
            Style::WriteThenTell => write(),
        };
        holder.start(transfer).unwrap();
        self.errands.push(Errand {
            style,
            lease,
            local,
            lent,
            was_cancelled: false,
            was_revoked: false,
            outcome: None,
            has_arrived: false,
            is_released: false,
        });
    }

    fn send(&mut self, holder: &mut End, message: Vec<u8>, about: Option<usize>) {
        holder.send(&message, &[]).unwrap();
        self.messages.push_back((message, about));
    }

    fn cancel_one(&mut self, holder: &mut End, random: &mut Rng) {
        let mut errands = self.errands.iter_mut().enumerate().rev();
        if let Some((token, errand)) = errands.nth(random.usize(..3)) {
            errand.was_cancelled = true;
            holder.cancel(token as u64);
        }
    }

    fn revoke_a_read(&mut self, owner: &mut End) {
        let is_open = |it: &&mut Errand| it.style == Style::Read && !it.is_released;
        if let Some(errand) = self.errands.iter_mut().rfind(is_open) {
            owner.revoke(&errand.lease);
            errand.was_revoked = true;
            errand.lent.fill(REUSED);
        }
    }

    /// Takes the holder's events, and says whether it had any.
    pub fn check_holder(&mut self, holder: &mut End) -> bool {
        let finished = take(&mut holder.seen.finished);
        for &(token, outcome) in &finished {
            let (token, errand) = (token as usize, &mut self.errands[token as usize]);
            assert_eq!(errand.outcome.replace(outcome), None, "{token} ended twice");
            let (is_done, lease, style) = (outcome == Outcome::Done, errand.lease, errand.style);
            let is_expected = match outcome {
                Outcome::Cancelled => errand.was_cancelled,
                Outcome::Revoked => errand.was_revoked,
                _ => is_done,
            };
            assert!(is_expected, "{token}: {outcome:?}");
            let is_right = errand.local.bytes() == pattern(token, lease.len());
            assert!(is_right || !is_done, "{token} read wrong bytes");
            errand.local.fill(REUSED);
            if is_done && style == Style::WriteThenTell {
                self.send(holder, b"written".into(), Some(token));
            }
            holder.release(&lease, is_done);
        }
        !finished.is_empty()
    }

    pub fn check_owner(&mut self, owner: &mut End) {
        let mut arrived = Vec::from_iter(owner.seen.notices.drain(..).map(|it| it as usize));
        for message in owner.seen.messages.drain(..) {
            let (expected, about) = self.messages.pop_front().expect("a message came twice");
            assert!(message == expected, "a message is wrong or out of order");
            arrived.extend(about);
        }
        for token in arrived {
            let errand = &mut self.errands[token];
            assert!(!errand.has_arrived, "{token} was announced twice");
            assert!(
                !errand.is_released,
                "{token} was announced after its release"
            );
            let is_right = errand.lent.bytes() == pattern(token, errand.lease.len());
            assert!(is_right, "{token} was announced before its bytes");
            errand.has_arrived = true;
            errand.lent.fill(REUSED);
        }
        for (token, is_done) in owner.seen.released.drain(..) {
            let errand = &mut self.errands[token as usize];
            let is_announced = errand.has_arrived || errand.style == Style::Read;
            assert!(is_announced || !is_done, "{token} was never announced");
            let is_stale = !is_announced && errand.lent.bytes().contains(&REUSED);
            assert!(!is_stale, "{token} was read after it had ended");
            errand.is_released = true;
            errand.lent.fill(REUSED);
        }
    }

    pub fn is_over(&self) -> bool {
        self.messages.is_empty() && self.errands.iter().all(|it| it.is_released)
    }

    pub fn check_nothing_came_late(&self) {
        for (token, errand) in self.errands.iter().enumerate() {
            let untouched = vec![REUSED; errand.lease.len()];
            let is_untouched = [&errand.local, &errand.lent].map(|it| it.bytes() == untouched);
            assert_eq!(is_untouched, [true; 2], "{token}: {:?}", errand.style);
        }
    }
}
