//! The side that holds the lease and has started the transfer.

use std::sync::Arc;

use mr_registry::device::{CopyKind, Device};
use zerocopy::IntoBytes;

use super::{CHUNK, Staging, State, Step};
use crate::connection::exchange::{Exchange, Handler};
use crate::connection::wiring::Wires;
use crate::frame::{Header, Kind};
use crate::lease::Route;
use crate::link::Reach;
use crate::transfer::{Direction, Requested};
use crate::{Error, Lease, Outcome, Piece, Result, Rights, Span, Transfer};

/// The bytes in flight on a connection, which bounds the pinned memory at both ends.
const WINDOW: usize = 8 * CHUNK;
/// What a short step takes of the window, so that there are at most 256 steps.
const LEAST_COST: usize = WINDOW / 256;
/// A direct copy needs no room and overlaps with nothing. This only bounds the wait of a cancellation.
const DIRECT_CHUNK: usize = 16 * CHUNK;

pub(super) struct Job {
    transfer: Transfer,
    method: Option<Method>,
    steps: usize,
    is_queued: bool,
    failure: Option<Outcome>,
}

enum Method {
    Direct(Reach),
    Bounce,
    ByOwner,
}

impl Job {
    fn cost(&self, piece: Piece) -> usize {
        match self.transfer.is_internal() {
            true => 0,
            false => (piece.len as usize).clamp(LEAST_COST, CHUNK),
        }
    }

    /// A transfer that is a part of this one.
    fn part(&self, step: usize, lease: &Lease, local: Span, piece: Piece) -> Transfer {
        Transfer {
            direction: self.transfer.direction,
            step: Some(step),
            fills: self.transfer.fills,
            ..Transfer::read(self.transfer.token, lease, local, &[piece])
        }
    }
}

impl Staging {
    pub fn adopt(&mut self, transfer: Transfer) {
        let queue = if transfer.is_internal() {
            &mut self.urgent
        } else {
            &mut self.waiting
        };
        queue.push_back(self.jobs.insert(Job {
            transfer,
            method: None,
            steps: 0,
            is_queued: true,
            failure: None,
        }));
    }
}

impl Exchange {
    /// Has the jobs with this token end as soon as this process no longer touches their memory.
    pub(in crate::connection) fn cancel_jobs(&mut self, token: u64) {
        let Staging {
            jobs,
            steps,
            waiting,
            urgent,
            window_used,
            ..
        } = &mut self.staging;
        for (_, job) in jobs
            .iter_mut()
            .filter(|(_, job)| job.transfer.token == token)
        {
            job.failure = Some(Outcome::Cancelled);
        }
        let mut revoked = Vec::new();
        for (_, step) in steps {
            let Some(job) = step
                .job
                .map(|job| &mut jobs[job])
                .filter(|job| job.transfer.token == token)
            else {
                continue;
            };
            match step.state {
                State::Asked => {}
                State::Lent(lease) => revoked.push(lease.id()),
                _ => continue,
            }
            *window_used -= job.cost(step.piece);
            (job.steps, step.job) = (job.steps - 1, None);
        }
        waiting.retain(|&job| jobs[job].transfer.token != token);
        for (key, job) in jobs
            .iter_mut()
            .filter(|(_, job)| job.transfer.token == token)
        {
            job.is_queued = true;
            if !urgent.contains(&key) {
                urgent.push_back(key);
            }
        }
        for lease in revoked {
            self.revoke(lease);
        }
    }

    pub(super) fn start_steps(&mut self, wires: &mut Wires, handler: Handler<'_>) -> Result<bool> {
        let mut worked = false;
        loop {
            let staging = &mut self.staging;
            let is_urgent = !staging.urgent.is_empty();
            let queue = if is_urgent {
                &mut staging.urgent
            } else {
                &mut staging.waiting
            };
            let Some(&key) = queue.front() else {
                return Ok(worked);
            };
            let job = &mut staging.jobs[key];
            if job.failure.is_some() || job.transfer.plan.is_finished() {
                queue.pop_front();
                job.is_queued = false;
                self.end_job_if_idle(key, handler);
            } else if is_urgent || staging.window_used < WINDOW {
                self.start_step(wires, key)?;
            } else {
                return Ok(worked);
            }
            worked = true;
        }
    }

    fn start_step(&mut self, wires: &mut Wires, key: usize) -> Result<()> {
        let job = &mut self.staging.jobs[key];
        let method = job
            .method
            .get_or_insert_with(|| choose(wires, &job.transfer));
        let is_withdrawn = job
            .transfer
            .fills
            .is_some_and(|loan| self.loans.live(loan).is_none());
        let (limit, reach) = match method {
            Method::Direct(reach) => (DIRECT_CHUNK, Some((reach.start, reach.is_live()))),
            _ => (CHUNK, None),
        };
        if is_withdrawn || reach.is_some_and(|(_, is_live)| !is_live) {
            job.failure = Some(Outcome::Revoked);
            return Ok(());
        }
        let bounces = matches!(method, Method::Bounce);
        let Some(piece) = job.transfer.plan.take(limit) else {
            return Ok(());
        };
        job.steps += 1;
        self.staging.window_used += job.cost(piece);
        let step = self.staging.steps.insert(Step {
            job: Some(key),
            piece,
            bounce: None,
            state: State::Ending,
        });
        match reach {
            Some((start, _)) => self.copy_directly(key, step, start),
            None if bounces => self.bounce(wires, key, step),
            None => {
                self.turn_to_owner(wires, key, step);
                Ok(())
            }
        }
    }

    fn copy_directly(&mut self, key: usize, step: usize, remote: *mut u8) -> Result<()> {
        let (transfer, piece) = (
            &self.staging.jobs[key].transfer,
            self.staging.steps[step].piece,
        );
        let (here, there) = (
            transfer.local.at(piece.local),
            remote.wrapping_add(piece.remote as usize),
        );
        let (kind, ends) = match transfer.direction {
            Direction::Read => (CopyKind::HostToDevice, (there, here)),
            Direction::Write => (CopyKind::DeviceToHost, (here, there)),
        };
        let kind = if transfer.lease.is_on_device() {
            CopyKind::DeviceToDevice
        } else {
            kind
        };
        let (device, loan) = (device_of(transfer), transfer.fills);
        self.counters.direct_bytes += piece.len;
        // SAFETY: the piece was checked against both sides, and the job keeps both until its steps end.
        unsafe { self.staging.copy(&device, kind, ends, step, loan) }
    }

    fn bounce(&mut self, wires: &mut Wires, key: usize, step: usize) -> Result<()> {
        let (job, entry) = (&self.staging.jobs[key], &mut self.staging.steps[step]);
        let (device, piece) = (device_of(&job.transfer), entry.piece);
        let room = Span::of(entry.bounce.insert(device.staging(piece.len as usize)?));
        self.counters.staged_bytes += piece.len;
        self.counters.moved_bytes += piece.len;
        if job.transfer.direction == Direction::Write {
            entry.state = State::Filling;
            let ends = (job.transfer.local.at(piece.local), room.as_ptr());
            // SAFETY: the job keeps its memory, and the step its buffer, until the step ends.
            return unsafe {
                self.staging
                    .copy(&device, CopyKind::DeviceToHost, ends, step, None)
            };
        }
        entry.state = State::Fetching;
        let fetch = job.part(step, &job.transfer.lease, room, Piece { local: 0, ..piece });
        self.dispatch(wires, fetch);
        Ok(())
    }

    pub(super) fn store_bounce(&mut self, wires: &mut Wires, step: usize, handler: Handler<'_>) {
        let entry = &mut self.staging.steps[step];
        let job = entry
            .job
            .map(|job| &self.staging.jobs[job])
            .filter(|job| job.failure.is_none());
        let (Some(job), Some(bounce)) = (job, &entry.bounce) else {
            return self.end_step(step, Outcome::Cancelled, handler);
        };
        let store = job.part(
            step,
            &job.transfer.lease,
            Span::of(bounce),
            Piece {
                local: 0,
                ..entry.piece
            },
        );
        entry.state = State::Ending;
        self.dispatch(wires, store);
    }

    fn turn_to_owner(&mut self, wires: &mut Wires, key: usize, step: usize) {
        let (transfer, piece) = (
            &self.staging.jobs[key].transfer,
            self.staging.steps[step].piece,
        );
        let id = transfer.lease.id();
        self.staging.steps[step].state = if transfer.direction == Direction::Read {
            let wanted = Requested::from(piece);
            let header = Header::new(Kind::Stage, id, step as u64, size_of_val(&wanted));
            self.send(wires, header, [wanted.as_bytes(), &[]]);
            State::Asked
        } else {
            let chunk = transfer
                .local
                .part(piece.local as usize, piece.len as usize);
            let chunk = chunk.expect("the piece was checked against the span");
            let lease = self.lend(wires, step as u64, chunk, Rights::Read, true);
            self.send_lease(wires, Kind::Pull, id, piece.remote, &lease);
            State::Lent(lease)
        };
    }

    /// The owner has lent the chunk that a step asked for, or has refused.
    pub(super) fn answered(
        &mut self,
        wires: &mut Wires,
        step: usize,
        chunk: Option<Lease>,
        handler: Handler<'_>,
    ) -> Result<()> {
        let fits = |entry: &&mut Step| {
            let is_chunk = |it: Lease| it.len() as u64 == entry.piece.len && !it.is_on_device();
            matches!(entry.state, State::Asked) && chunk.is_none_or(is_chunk)
        };
        let entry = self.staging.steps.get_mut(step).filter(fits);
        let entry = entry.ok_or(Error::Protocol("it staged what was not asked for"))?;
        let job = entry
            .job
            .map(|job| &self.staging.jobs[job])
            .filter(|job| job.failure.is_none());
        if let (Some(job), Some(chunk)) = (job, chunk) {
            let read = job.part(
                step,
                &chunk,
                job.transfer.local.clone(),
                Piece {
                    remote: 0,
                    ..entry.piece
                },
            );
            entry.state = State::Reading(chunk);
            self.dispatch(wires, read);
            return Ok(());
        }
        chunk.inspect(|chunk| self.give_back(wires, chunk, false));
        self.end_step(step, Outcome::Revoked, handler);
        Ok(())
    }

    /// A step's transfer has ended.
    pub(super) fn moved(
        &mut self,
        wires: &mut Wires,
        step: usize,
        mut outcome: Outcome,
        handler: Handler<'_>,
    ) -> Result<()> {
        let entry = &mut self.staging.steps[step];
        match (
            entry.state,
            entry.job.map(|job| &self.staging.jobs[job]),
            &entry.bounce,
        ) {
            (State::Reading(chunk), ..) => self.give_back(wires, &chunk, outcome == Outcome::Done),
            (
                State::Fetching,
                Some(Job {
                    transfer,
                    failure: None,
                    ..
                }),
                Some(bounce),
            ) if outcome == Outcome::Done => {
                if transfer
                    .fills
                    .is_none_or(|loan| self.loans.live(loan).is_some())
                {
                    let ends = (
                        bounce.as_ptr().cast_mut(),
                        transfer.local.at(entry.piece.local),
                    );
                    let (device, loan) = (device_of(transfer), transfer.fills);
                    entry.state = State::Ending;
                    // SAFETY: the job keeps its memory, and the step its buffer, until the step ends.
                    return unsafe {
                        self.staging
                            .copy(&device, CopyKind::HostToDevice, ends, step, loan)
                    };
                }
                outcome = Outcome::Revoked;
            }
            _ => {}
        }
        self.end_step(step, outcome, handler);
        Ok(())
    }

    pub(super) fn end_step(&mut self, step: usize, outcome: Outcome, handler: Handler<'_>) {
        let Step {
            job: Some(key),
            piece,
            ..
        } = self.staging.steps.remove(step)
        else {
            return;
        };
        let job = &mut self.staging.jobs[key];
        job.steps -= 1;
        job.failure = job
            .failure
            .or(Some(outcome).filter(|&it| it != Outcome::Done));
        self.staging.window_used -= job.cost(piece);
        self.end_job_if_idle(key, handler);
    }

    fn end_job_if_idle(&mut self, key: usize, handler: Handler<'_>) {
        let job = &self.staging.jobs[key];
        if job.is_queued || job.steps > 0 {
            return;
        }
        let Job {
            transfer,
            method,
            failure,
            ..
        } = self.staging.jobs.remove(key);
        let is_revoked = matches!(&method, Some(Method::Direct(reach)) if !reach.is_live())
            || transfer
                .fills
                .is_some_and(|loan| self.loans.live(loan).is_none());
        let outcome = failure.unwrap_or(if is_revoked {
            Outcome::Revoked
        } else {
            Outcome::Done
        });
        self.finish(transfer, outcome, handler);
    }
}

fn choose(wires: &mut Wires, transfer: &Transfer) -> Method {
    let (Some(device), lease) = (transfer.local.device(), &transfer.lease) else {
        return Method::ByOwner;
    };
    match wires
        .link
        .as_mut()
        .and_then(|link| link.reach(lease, device))
    {
        Some(reach) => Method::Direct(reach),
        None if !lease.is_on_device() || matches!(lease.route, Route::Registered { .. }) => {
            Method::Bounce
        }
        None => Method::ByOwner,
    }
}

fn device_of(transfer: &Transfer) -> Arc<dyn Device> {
    let device = transfer.local.device();
    device
        .expect("only a device's memory is copied by one")
        .clone()
}
