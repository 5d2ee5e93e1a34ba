//! READs and WRITEs in progress, cut into chunks that any rail can take. It does no I/O.

use std::collections::VecDeque;

use slab::Slab;

use super::MAX_RAILS;
use crate::fair_queue::FairQueue;
use crate::link::Sink;
use crate::transfer::Direction;
use crate::{Outcome, Piece, Transfer};

/// What a posted request is for.
#[derive(Clone, Copy, Debug)]
pub(super) enum Work {
    /// Needs nothing done when it completes.
    Frame,
    /// Reads the peer's status.
    Probe,
    Chunk {
        job: usize,
        piece: Piece,
    },
    /// Reads the lease's generation, once all of a job's READs have completed.
    Check {
        job: usize,
    },
}

impl Work {
    pub fn bulk_bytes(self) -> u64 {
        if let Self::Chunk { piece, .. } = self {
            piece.len
        } else {
            0
        }
    }

    fn job(self) -> Option<usize> {
        match self {
            Self::Chunk { job, .. } | Self::Check { job } => Some(job),
            Self::Frame | Self::Probe => None,
        }
    }
}

pub(super) struct Job {
    pub transfer: Transfer,
    pub lkeys: [u32; MAX_RAILS],
    pub address: u64,
    pub rkeys: [u32; MAX_RAILS],
    /// The frame number of the WRITE that is carrying the notice.
    pub notice_number: Option<u64>,
    /// Work that is posted or is waiting in `urgent`.
    open: usize,
    verdict: Option<Outcome>,
}

impl Job {
    pub fn new(
        transfer: Transfer,
        lkeys: [u32; MAX_RAILS],
        address: u64,
        rkeys: [u32; MAX_RAILS],
    ) -> Self {
        Self {
            transfer,
            lkeys,
            address,
            rkeys,
            notice_number: None,
            open: 0,
            verdict: None,
        }
    }
}

#[derive(Default)]
pub(super) struct Jobs {
    table: Slab<Job>,
    /// Jobs with chunks still to hand out, each tagged with its own index.
    waiting: FairQueue<usize, usize>,
    /// Checks, and what a failed rail left undone.
    urgent: VecDeque<Work>,
    finished: Vec<usize>,
    pub moved_bytes: u64,
}

impl Jobs {
    pub fn get(&self, job: usize) -> &Job {
        &self.table[job]
    }

    pub fn is_empty(&self) -> bool {
        self.table.is_empty()
    }

    pub fn is_idle(&self) -> bool {
        self.waiting.is_empty() && self.urgent.is_empty()
    }

    pub fn add(&mut self, job: Job) {
        let (is_empty, bytes) = (job.transfer.plan.is_finished(), job.transfer.plan.bytes());
        let job = self.table.insert(job);
        if is_empty {
            self.settle(job)
        } else {
            self.waiting.push(job, bytes, job)
        }
    }

    /// Adds a job of one piece, which the caller posts itself.
    pub fn add_whole(&mut self, mut job: Job, piece: Piece) -> Work {
        job.transfer.plan.take(usize::MAX);
        job.open = 1;
        Work::Chunk {
            job: self.table.insert(job),
            piece,
        }
    }

    #[inline(always)]
    pub fn next(&mut self, chunk_limit: usize) -> Option<Work> {
        if let Some(work) = self.urgent.pop_front() {
            return Some(work);
        }
        let index = *self.waiting.front_mut()?;
        let job = &mut self.table[index];
        let piece = job.transfer.plan.take(chunk_limit)?;
        job.open += 1;
        let is_finished = job.transfer.plan.is_finished();
        self.waiting.charge(piece.len, is_finished);
        if is_finished {
            self.waiting.pop_front();
        }
        Some(Work::Chunk { job: index, piece })
    }

    /// Takes completed work. `generation` is what a check read.
    #[inline]
    pub fn complete(&mut self, work: Work, generation: u32) {
        let Some(index) = work.job() else { return };
        self.moved_bytes += work.bulk_bytes();
        let job = &mut self.table[index];
        if let Work::Check { .. } = work {
            let is_live = generation == job.transfer.lease.generation;
            job.verdict.get_or_insert(if is_live {
                Outcome::Done
            } else {
                Outcome::Revoked
            });
        }
        job.open -= 1;
        if job.open == 0 {
            self.settle(index);
        }
    }

    /// Takes back work from a queue pair that is gone. Returns whether it will be done again.
    pub fn redo(&mut self, work: Work) -> bool {
        let Some(index) = work.job() else {
            return false;
        };
        if self.table[index].verdict.is_some() {
            self.complete(work, 0);
            return false;
        }
        self.urgent.push_back(work);
        true
    }

    /// Once both ends have retired a rail, decides on the WRITEs with a notice that it left undone.
    /// One whose number has arrived is done, and its receiver may be using the bytes already.
    pub fn settle_notices(&mut self, has_arrived: impl Fn(u64) -> bool) {
        for work in std::mem::take(&mut self.urgent) {
            let number = work.job().and_then(|job| {
                let number = &mut self.table[job].notice_number;
                number.take_if(|number| !has_arrived(*number));
                *number
            });
            match number {
                Some(_) => self.complete(work, 0),
                None => self.urgent.push_back(work),
            }
        }
    }

    fn settle(&mut self, index: usize) {
        let job = &mut self.table[index];
        if job.open > 0 || (job.verdict.is_none() && !job.transfer.plan.is_finished()) {
            return;
        }
        if job.verdict.is_none() && job.transfer.direction == Direction::Read {
            job.open = 1;
            self.urgent.push_back(Work::Check { job: index });
        } else {
            job.verdict.get_or_insert(Outcome::Done);
            self.finished.push(index);
        }
    }

    pub fn cancel(&mut self, token: u64) {
        let matches = |job: &Job| job.transfer.token == token && job.verdict.is_none();
        let cancelled: Vec<usize> = self
            .table
            .iter()
            .filter(|(_, job)| matches(job))
            .map(|(index, _)| index)
            .collect();
        for index in cancelled {
            let queued = self.urgent.len();
            self.urgent.retain(|work| work.job() != Some(index));
            self.waiting.take_tagged(index);
            self.table[index].open -= queued - self.urgent.len();
            self.table[index].verdict = Some(Outcome::Cancelled);
            self.settle(index);
        }
    }

    /// Reports finished jobs, and says whether there were any.
    pub fn report(&mut self, sink: &mut dyn Sink) -> bool {
        let any = !self.finished.is_empty();
        for index in self.finished.drain(..) {
            let Job {
                mut transfer,
                notice_number,
                verdict,
                ..
            } = self.table.remove(index);
            transfer.notice.take_if(|_| notice_number.is_some());
            sink.finished(transfer, verdict.unwrap_or(Outcome::Cancelled));
        }
        any
    }

    /// Gives every job back, to be served. Nothing may be posted.
    pub fn surrender(&mut self, sink: &mut dyn Sink) -> bool {
        let any = self.report(sink) || !self.table.is_empty();
        self.waiting.clear();
        self.urgent.clear();
        self.table
            .drain()
            .for_each(|job| sink.returned(job.transfer));
        any
    }
}
