//! Transfers to or from device memory that the link cannot carry out by itself.
//!
//! Such a transfer becomes a job, which goes chunk by chunk, so that the device's copies and the
//! link's overlap. Each chunk is a step, and takes one of three methods:
//!
//! - If this end's device can address the peer's memory, it copies directly.
//! - If the link can reach the peer's memory, the chunk bounces through pinned memory here.
//! - Otherwise the owner does its part. For a read, it copies the chunk to pinned memory and lends
//!   that. For a write, it is lent the chunk, and pulls it in.
//!
//! Whatever a step moves over the link is a transfer again, and may become a job of one chunk.

mod jobs;
mod owner;

use std::collections::VecDeque;
use std::sync::Arc;

use mr_registry::Buffer;
use mr_registry::device::{CopyId, CopyKind, Device};
use slab::Slab;

use self::jobs::Job;
use super::exchange::{Exchange, Handler};
use super::wiring::Wires;
use crate::frame::{Header, Kind};
use crate::{Lease, Outcome, Piece, Result, Transfer};

/// The first chunk of a transfer overlaps with nothing, so chunks are short beside a large tensor.
/// They are long beside the few microseconds that starting a copy takes.
const CHUNK: usize = 1 << 20;

/// What the rest of the connection has for the staging.
pub(super) enum News {
    /// A transfer of a step's, or a pull, has ended.
    Finished(Transfer, Outcome),
    /// A NIC has finished a read into device memory.
    Landed(Transfer),
    /// The peer has released what this step lent.
    Released(usize, bool),
    /// The owner has lent the chunk that this step asked for, or has refused.
    Staged(usize, Option<Lease>),
    /// The holder of a loan asks for this to be written to it.
    Pull {
        loan: u64,
        offset: u64,
        source: Lease,
    },
}

struct Step {
    /// `None` at the owner, and once the job has been cancelled and waits for no answer.
    job: Option<usize>,
    piece: Piece,
    bounce: Option<Buffer>,
    state: State,
}

#[derive(Clone, Copy)]
enum State {
    /// The owner is yet to lend the chunk.
    Asked,
    /// It has, and a transfer is reading that.
    Reading(Lease),
    /// The link fills the bounce buffer, and then the device empties it.
    Fetching,
    /// The device fills the bounce buffer, and then the link empties it.
    Filling,
    /// The device fills the bounce buffer for this step of the peer's.
    Answering(u64),
    /// The last copy or transfer is under way.
    Ending,
    /// The peer is reading this.
    Lent(Lease),
}

struct Copying {
    device: Arc<dyn Device>,
    copy: CopyId,
    step: usize,
    /// The loan whose memory it touches, if it is made for the peer.
    loan: Option<u64>,
}

#[derive(Default)]
pub(super) struct Staging {
    pub news: VecDeque<News>,
    jobs: Slab<Job>,
    /// The jobs that have steps yet to start, and share a window.
    waiting: VecDeque<usize>,
    /// The jobs that need no room in the window. Others may hold all of it, and wait for these.
    urgent: VecDeque<usize>,
    window_used: usize,
    steps: Slab<Step>,
    copies: VecDeque<Copying>,
    /// The devices whose memory the peer's NIC may write, each with its number of such loans.
    written: Vec<(Arc<dyn Device>, usize)>,
}

impl Staging {
    /// No descriptor tells when a copy is done, and none takes long.
    pub fn is_copying(&self) -> bool {
        !self.copies.is_empty()
    }

    pub fn has_work(&self) -> bool {
        !(self.news.is_empty() && self.jobs.is_empty() && self.copies.is_empty())
    }

    /// Waits until no device touches this loan's memory, or with `None`, any.
    pub fn await_copies(&self, loan: Option<u64>) {
        for copying in self
            .copies
            .iter()
            .filter(|it| loan.is_none_or(|_| it.loan == loan))
        {
            // A copy that has failed touches nothing either, and the next look at it says why.
            let _ = copying.device.wait(copying.copy);
        }
    }

    /// Counts a loan that the peer's NIC may write, as it starts or ends.
    pub fn count_written(&mut self, device: &Arc<dyn Device>, starts: bool) {
        match self
            .written
            .iter()
            .position(|(known, _)| known.id() == device.id())
        {
            None => self.written.extend(starts.then(|| (device.clone(), 1))),
            Some(index) if starts => self.written[index].1 += 1,
            Some(index) if self.written[index].1 > 1 => self.written[index].1 -= 1,
            Some(index) => drop(self.written.swap_remove(index)),
        }
    }

    /// Any word from the peer may mean that its writes are over, so they must be visible by then.
    pub fn flush_written(&self) -> Result<()> {
        self.written
            .iter()
            .try_for_each(|(device, _)| Ok(device.flush()?))
    }

    /// # Safety
    /// As [`Device::start_copy`]. What keeps the ranges valid is not let go of while the step lasts,
    /// or for `loan`, before [`await_copies`](Self::await_copies).
    unsafe fn copy(
        &mut self,
        device: &Arc<dyn Device>,
        kind: CopyKind,
        (from, to): (*mut u8, *mut u8),
        step: usize,
        loan: Option<u64>,
    ) -> Result<()> {
        // SAFETY: passed on to the caller.
        let copy =
            unsafe { device.start_copy(kind, from, to, self.steps[step].piece.len as usize) }?;
        self.copies.push_back(Copying {
            device: device.clone(),
            copy,
            step,
            loan,
        });
        Ok(())
    }
}

impl Drop for Staging {
    fn drop(&mut self) {
        self.await_copies(None);
    }
}

impl Exchange {
    /// Takes every step that can be taken, and says whether there was any. A device's failure ends
    /// the connection, as it does the process's use of that device.
    pub(super) fn stage(&mut self, wires: &mut Wires, handler: Handler<'_>) -> Result<bool> {
        let mut worked = false;
        while let Some(copying) = self.staging.copies.front()
            && copying.device.is_done(copying.copy)?
        {
            let (step, loan) = (copying.step, copying.loan);
            self.staging.copies.pop_front();
            self.copied(wires, step, loan, handler);
            worked = true;
        }
        loop {
            worked |= self.start_steps(wires, handler)?;
            let Some(news) = self.staging.news.pop_front() else {
                return Ok(worked);
            };
            self.hear(wires, news, handler)?;
            worked = true;
        }
    }

    fn copied(&mut self, wires: &mut Wires, step: usize, loan: Option<u64>, handler: Handler<'_>) {
        match self.staging.steps[step].state {
            State::Filling => self.store_bounce(wires, step, handler),
            State::Answering(asker) => self.lend_chunk(wires, step, asker, loan),
            _ => self.end_step(step, Outcome::Done, handler),
        }
    }

    fn hear(&mut self, wires: &mut Wires, news: News, handler: Handler<'_>) -> Result<()> {
        match news {
            News::Landed(transfer) => {
                transfer
                    .local
                    .device()
                    .map_or(Ok(()), |device| device.flush())?;
                self.finish(transfer, Outcome::Done, handler);
            }
            News::Released(step, true) => self.end_step(step, Outcome::Done, handler),
            News::Released(step, false) => self.end_step(step, Outcome::Revoked, handler),
            News::Finished(transfer, outcome) => match transfer.step {
                Some(step) => self.moved(wires, step, outcome, handler)?,
                None => self.give_back(wires, &transfer.lease, outcome == Outcome::Done),
            },
            News::Staged(step, chunk) => self.answered(wires, step, chunk, handler)?,
            News::Pull {
                loan,
                offset,
                source,
            } => self.pull(wires, loan, offset, source)?,
        }
        Ok(())
    }

    fn give_back(&mut self, wires: &mut Wires, lease: &Lease, succeeded: bool) {
        if let Some(header) = self.custody.release(lease, succeeded) {
            self.send(wires, header, [&[], &[]]);
        }
    }

    fn send_lease(&mut self, wires: &mut Wires, kind: Kind, id: u64, offset: u64, lease: &Lease) {
        let mut room = [0; Lease::ENCODED_LIMIT];
        let body = postcard::to_slice(lease, &mut room).expect("a lease has a bounded size");
        self.send(
            wires,
            Header::new(kind, id, offset, body.len()),
            [body, &[]],
        );
    }
}
