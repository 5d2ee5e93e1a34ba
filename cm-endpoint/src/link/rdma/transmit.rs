//! Turning frames and jobs into work requests.

use verbs_core::{RemoteAddress, Segment, SendRequest};
use zerocopy::IntoBytes;

use super::jobs::{Job, Work};
use super::window::Immediate;
use super::{Carrier, RdmaLink};
use crate::Piece;
use crate::frame::{Body, Header, Kind};
use crate::link::Sink;
use crate::transfer::Direction;

/// Small enough to spread over the rails and to keep several in flight.
const CHUNK_BYTES: u32 = 1 << 20;
/// The most requests behind one completion, so that the queue is refilled long before it is empty.
const CHAIN: usize = 32;
/// Marks a tunnelled frame that only acknowledges.
pub(super) const NO_NUMBER: u64 = u64::MAX;

impl RdmaLink {
    /// Puts a frame in the window, if there is a credit for it.
    pub(super) fn enqueue(&mut self, header: &Header, body: Body<'_>) -> Option<u64> {
        let number = self.window.reserve()?;
        self.outbox.put(self.window.place(number), header, body);
        Some(number)
    }

    /// Posts the frames that have not gone yet, or else an acknowledgement that is due.
    pub(super) fn post_frames(&mut self) {
        let Carrier::Rail(index) = self.carrier else {
            return;
        };
        let rail = &mut self.rails[index];
        let Some(queue) = &mut rail.queue else { return };
        while queue.slots().free() > 0 {
            let ack = self.window.received() as u32;
            let (immediate, bytes) = match self.window.unsent() {
                Some(number) => {
                    self.window.mark_sent();
                    (
                        Immediate::Frame {
                            number: number as u8,
                            ack,
                        },
                        self.outbox.frame(self.window.place(number)),
                    )
                }
                None if self.window.is_ack_due() => (Immediate::Ack { ack }, &[][..]),
                None => break,
            };
            self.window.mark_reported();
            let source = Segment::new(bytes.as_ptr() as u64, bytes.len() as u32, rail.outbox_lkey);
            let inline = queue.inlines(bytes.len());
            // SAFETY: the outbox outlives the rails, and the frame stays until the peer has it.
            unsafe {
                queue.push(Work::Frame, |id| {
                    SendRequest::send_with_immediate(id, source, immediate.encode()).inline(inline)
                });
            }
            self.counters.work_requests += 1;
        }
        self.ring(index);
    }

    /// The same on the socket, with whole numbers: a frame can arrive there very late.
    pub(super) fn tunnel_frames(&mut self, sink: &mut dyn Sink) -> bool {
        let mut any = false;
        loop {
            let (number, bytes) = match self.window.unsent() {
                Some(number) => (number, self.outbox.frame(self.window.place(number))),
                None if self.window.is_ack_due() => (NO_NUMBER, &[][..]),
                None => return any,
            };
            let header = Header::new(Kind::Tunnel, number, self.window.received(), bytes.len());
            if !sink.tunnel(&header, [bytes, &[]]) {
                return any;
            }
            if number != NO_NUMBER {
                self.window.mark_sent();
            }
            self.window.mark_reported();
            any = true;
        }
    }

    pub(super) fn tunnel_status(&mut self, sink: &mut dyn Sink) {
        let status = self.noticeboard.status().as_bytes();
        self.status_is_news = !sink.tunnel(
            &Header::new(Kind::Heartbeat, 0, 0, status.len()),
            [status, &[]],
        );
    }

    /// Deals chains out to the rails in turn, so a faster rail, having room sooner, takes more.
    /// All that a rail takes shares one doorbell.
    pub(super) fn post_jobs(&mut self) {
        if self.jobs.is_idle() || !matches!(self.carrier, Carrier::Rail(_)) {
            return;
        }
        let mut passed_over = 0;
        while !self.jobs.is_idle() && passed_over < self.rails.len() {
            self.turn = (self.turn + 1) % self.rails.len();
            passed_over = if self.push_chain(self.turn) {
                0
            } else {
                passed_over + 1
            };
        }
        (0..self.rails.len()).for_each(|index| self.ring(index));
    }

    fn push_chain(&mut self, index: usize) -> bool {
        let limit = CHUNK_BYTES.min(self.terms.max_message);
        let (mut requests, mut bytes, mut wrote) = (0, 0, false);
        while requests < CHAIN && bytes < u64::from(limit) && self.has_room_for_bulk(index) {
            let Some(work) = self.jobs.next(limit as usize) else {
                break;
            };
            wrote |= self.push_work(index, work, None);
            (requests, bytes) = (requests + 1, bytes + work.bulk_bytes());
        }
        if wrote && self.rails.len() > 1 {
            // What is sent next may take another NIC. A READ behind the WRITEs shows that they
            // have reached memory, which their own completions do not.
            self.rails[index].probe();
        }
        self.signal(index);
        requests > 0
    }

    fn has_room_for_bulk(&self, index: usize) -> bool {
        let rail = &self.rails[index];
        rail.is_up()
            && rail
                .queue
                .as_ref()
                .is_some_and(|queue| queue.slots().has_room_for_bulk())
    }

    /// Posts a job as one WRITE with immediate if it can be just now, or gives it back.
    pub(super) fn post_with_notice(&mut self, mut job: Job) -> Option<Job> {
        let transfer = &job.transfer;
        let (Carrier::Rail(index), Direction::Write, Some(notice), &[piece]) = (
            self.carrier,
            transfer.direction,
            transfer.notice,
            transfer.plan.pieces(),
        ) else {
            return Some(job);
        };
        if piece.len > self.terms.max_message.into()
            || !self.has_room_for_bulk(index)
            || self.window.unsent().is_some()
        {
            return Some(job);
        }
        // If the rail fails first, this blank goes in its place and the job sends its own notice.
        let Some(number) = self.enqueue(&Header::new(Kind::Rail, 0, 0, 0), [&[], &[]]) else {
            return Some(job);
        };
        self.window.mark_sent();
        job.notice_number = Some(number);
        let work = self.jobs.add_whole(job, piece);
        self.push_work(
            index,
            work,
            Some(Immediate::Notice {
                number: number as u8,
                notice,
            }),
        );
        self.signal(index);
        self.ring(index);
        None
    }

    /// Returns whether it was a WRITE.
    #[inline(always)]
    fn push_work(&mut self, index: usize, work: Work, immediate: Option<Immediate>) -> bool {
        let rail = &mut self.rails[index];
        let board = rail.at_peer(0);
        let Some(queue) = &mut rail.queue else {
            return false;
        };
        self.counters.work_requests += 1;
        match work {
            Work::Chunk {
                job,
                piece: Piece { local, remote, len },
            } => {
                let job = self.jobs.get(job);
                let local = Segment::new(
                    job.transfer.local.at(local) as u64,
                    len as u32,
                    job.lkeys[index],
                );
                let remote = RemoteAddress {
                    address: job.address.wrapping_add(remote),
                    rkey: job.rkeys[index],
                };
                // SAFETY: the caller of `Connection::start` vouches for the memory until the job
                // finishes, which is after this work comes back. The job holds its registration.
                unsafe {
                    queue.push(work, |id| match (job.transfer.direction, immediate) {
                        (Direction::Read, _) => SendRequest::read(id, local, remote),
                        (Direction::Write, None) => SendRequest::write(id, local, remote),
                        (Direction::Write, Some(it)) => {
                            SendRequest::write_with_immediate(id, local, remote, it.encode())
                        }
                    });
                }
                job.transfer.direction == Direction::Write
            }
            Work::Check { job } => {
                let offset =
                    u64::from(self.jobs.get(job).transfer.lease.slot) * size_of::<u32>() as u64;
                queue.peek(
                    work,
                    RemoteAddress {
                        address: board.address.wrapping_add(offset),
                        ..board
                    },
                    size_of::<u32>(),
                );
                false
            }
            Work::Frame | Work::Probe => false,
        }
    }

    fn signal(&mut self, index: usize) {
        if let Some(queue) = &mut self.rails[index].queue {
            queue.signal();
        }
    }

    #[inline]
    pub(super) fn ring(&mut self, index: usize) {
        if let Some(Err(trouble)) = self.rails[index].queue.as_mut().map(|queue| queue.ring()) {
            self.retire_rail(index, &trouble);
        }
    }
}
