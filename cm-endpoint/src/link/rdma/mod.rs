//! The RDMA link: numbered frames on one rail, and READs and WRITEs striped over all of them.

mod address;
mod bootstrap;
mod by_cm;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzz;
mod jobs;
mod keys;
mod memory;
mod nic;
mod pairing;
mod queue;
mod rail;
mod receive;
mod repair;
pub(crate) mod setup;
#[cfg(test)]
mod simulated_tests;
mod slots;
mod transmit;
mod window;

use std::collections::VecDeque;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Instant;

use rustix::event::epoll::{self, EventData, EventFlags};

pub(crate) use self::address::Address;
pub(crate) use self::bootstrap::Bootstrap;
use self::jobs::{Job, Jobs};
use self::memory::{Noticeboard, Outbox};
pub(crate) use self::nic::Nics;
use self::nic::{Nic, Terms, Trouble};
use self::rail::{Rail, State, Talk};
use self::window::Window;
use super::{DirectLink, MESSAGE_LIMIT, Sink};
use crate::frame::{Body, Header, Kind};
use crate::lease::{Board, Route};
use crate::setup::Role;
use crate::transfer::Direction;
use crate::{ConnectionStats, Error, Purpose, Registration, Result, Span, Straggler, Transfer};

pub(crate) const MAX_RAILS: usize = 8;
const FRAME_BYTES: usize = Header::LEN + MESSAGE_LIMIT;

/// What frames travel on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Carrier {
    Rail(usize),
    Socket,
    /// Nothing is posted until both ends have retired a failed rail.
    Nothing,
}

struct RdmaLink {
    // Dropped first, so that no queue pair outlives the memory below.
    rails: Vec<Rail>,
    jobs: Jobs,
    outbox: Outbox,
    noticeboard: Noticeboard,
    window: Window,
    carrier: Carrier,
    /// The rail that last carried frames.
    last_carrier: usize,
    may_tunnel: bool,
    /// The rail that last took a chain.
    turn: usize,
    role: Role,
    terms: Terms,
    to_say: VecDeque<Talk>,
    to_hear: Vec<Talk>,
    status_is_news: bool,
    peers_beats: u32,
    heard: bool,
    last_service: Instant,
    last_trouble: String,
    has_warned_of_staging: bool,
    counters: ConnectionStats,
    epoll: OwnedFd,
}

impl RdmaLink {
    /// A link whose rails are all down.
    fn new(nics: &[Nic], role: Role, terms: Terms) -> Result<Self, Trouble> {
        let outbox = Outbox::new(terms.window)?;
        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        let mut rails = Vec::new();
        for nic in nics {
            let rail = Rail::new(nic.clone(), outbox.region.keys(&nic.domain)?.lkey())?;
            epoll::add(&epoll, &rail.channel, EventData::new_u64(0), EventFlags::IN)?;
            rails.push(rail);
        }
        Ok(Self {
            rails,
            jobs: Jobs::default(),
            outbox,
            noticeboard: Noticeboard::new()?,
            window: Window::new(terms.window),
            carrier: Carrier::Nothing,
            last_carrier: 0,
            may_tunnel: false,
            turn: 0,
            role,
            terms,
            to_say: VecDeque::new(),
            to_hear: Vec::new(),
            status_is_news: false,
            peers_beats: 0,
            heard: false,
            last_service: Instant::now(),
            last_trouble: String::new(),
            has_warned_of_staging: false,
            counters: ConnectionStats::default(),
            epoll,
        })
    }

    fn say_what_is_waiting(&mut self) {
        while let Some(talk) = self.to_say.front() {
            let Ok(body) = postcard::to_stdvec(talk) else {
                return;
            };
            if self
                .enqueue(&Header::new(Kind::Rail, 0, 0, body.len()), [&body, &[]])
                .is_none()
            {
                return;
            }
            self.to_say.pop_front();
        }
    }
}

impl DirectLink for RdmaLink {
    fn max_body(&self) -> usize {
        MESSAGE_LIMIT
    }

    fn try_send(&mut self, header: &Header, body: Body<'_>) -> bool {
        let queued = self.enqueue(header, body).is_some();
        self.post_frames();
        queued
    }

    fn poll(&mut self, sink: &mut dyn Sink) -> Result<bool> {
        let mut worked = !self.to_hear.is_empty();
        for index in 0..self.rails.len() {
            worked |= self.poll_rail(index, sink)?;
        }
        for talk in std::mem::take(&mut self.to_hear) {
            self.hear(talk);
        }
        self.say_what_is_waiting();
        for index in 0..self.rails.len() {
            self.rails[index].probe_if_wanted();
            self.ring(index);
        }
        self.post_frames();
        self.post_jobs();
        worked |= self.jobs.report(sink);
        self.check_alive()?;
        if self.status_is_news {
            self.tunnel_status(sink);
        }
        if self.carrier == Carrier::Socket {
            worked |= self.jobs.surrender(sink) | self.tunnel_frames(sink);
        }
        Ok(worked)
    }

    fn fd(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }

    fn arm(&mut self, _wants_room: bool) -> bool {
        for index in 0..self.rails.len() {
            if let Some(Err(trouble)) = self.rails[index].queue.as_ref().map(|queue| queue.arm()) {
                self.retire_rail(index, &trouble);
            }
        }
        true
    }

    fn service(&mut self, now: Instant, beat: bool) -> Result<bool> {
        if beat {
            self.noticeboard
                .update(|status| status.beats = status.beats.wrapping_add(1));
        }
        let awaits_peer = self
            .rails
            .iter()
            .any(|rail| matches!(rail.state, State::Retiring));
        let is_due = self.next_repair().is_some_and(|due| due <= now);
        for rail in &mut self.rails {
            while rail
                .channel
                .try_next_event()
                .map_err(Error::lost)?
                .is_some()
            {}
            rail.wants_probe |= beat || (awaits_peer && is_due);
        }
        if is_due {
            self.last_service = now;
            self.offer_rested_rails(now);
        }
        Ok(std::mem::take(&mut self.heard))
    }

    fn next_service(&self) -> Option<Instant> {
        self.next_repair()
    }

    fn board(&self) -> Board {
        self.noticeboard.board()
    }

    fn export(&mut self, span: &mut Span, writable: bool) -> Route {
        match self.register(span, Purpose::Lease(writable)) {
            Some(keys) => Route::Registered {
                address: span.as_ptr() as u64,
                keys,
            },
            None => Route::Served,
        }
    }

    fn start(&mut self, mut transfer: Transfer) -> Option<Transfer> {
        let Route::Registered {
            address,
            keys: rkeys,
        } = transfer.lease.route
        else {
            return Some(transfer);
        };
        if self.carrier == Carrier::Socket || transfer.lease.slot as usize >= Board::SLOTS {
            return Some(transfer);
        }
        let bytes = transfer.plan.bytes() as usize;
        let purpose = match transfer.direction {
            Direction::Read => Purpose::Read(bytes),
            Direction::Write => Purpose::Write(bytes),
        };
        let Some(lkeys) = self.register(&mut transfer.local, purpose) else {
            return Some(transfer);
        };
        if let Some(job) = self.post_with_notice(Job::new(transfer, lkeys, address, rkeys)) {
            self.jobs.add(job);
            self.post_jobs();
        }
        None
    }

    fn cancel(&mut self, token: u64) {
        self.jobs.cancel(token);
    }

    fn socket_frame(&mut self, header: &Header, body: &[u8], sink: &mut dyn Sink) -> Result<()> {
        self.take_from_socket(header, body, sink)
    }

    fn is_proven(&self) -> bool {
        // The test message must have been posted too, as nothing polls while verdicts are traded.
        matches!(self.carrier, Carrier::Rail(_)) && self.window.unsent().is_none()
    }

    fn held_control_frames(&self) -> u64 {
        let is_control = |&number: &u64| {
            let frame = Header::split(self.outbox.frame(self.window.place(number)));
            !frame.is_ok_and(|(header, _)| header.carries_bulk())
        };
        self.window.all_unsent().filter(is_control).count() as u64
    }

    fn is_transferring(&self) -> bool {
        !self.jobs.is_empty()
    }

    fn is_slow_to_register(&self, span: &Span, purpose: Purpose) -> bool {
        self.lacks_long_registration(span, purpose)
    }

    fn registration(&mut self, span: &Span, purpose: Purpose) -> Option<Registration> {
        self.plan_registration(span, purpose)
    }

    fn is_tunnelling(&self) -> bool {
        !matches!(self.carrier, Carrier::Rail(_))
    }

    fn count(&self, counters: &mut ConnectionStats) {
        let ConnectionStats {
            registrations,
            work_requests,
            retries,
            ..
        } = self.counters;
        let rails = self.rails.iter().filter(|rail| rail.is_up()).count() as u64;
        *counters = ConnectionStats {
            registrations,
            work_requests,
            retries,
            rails,
            moved_bytes: counters.moved_bytes + self.jobs.moved_bytes,
            ..*counters
        };
    }

    fn retire(self: Box<Self>) -> Option<Straggler> {
        None
    }
}
