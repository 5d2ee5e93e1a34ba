//! A pair of ports, and the life of the queue pairs between them.
//!
//! Each queue pair is one epoch of its rail. The dialer offers a new epoch when the rail is down,
//! the acceptor answers, and each end calls the rail up once its own READ has come back.

use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use verbs_core::{CompletionChannel, RemoteAddress};

use super::Address;
use super::jobs::Work;
use super::memory::{Noticeboard, Status};
use super::nic::{LocalEnd, Nic, Terms, Trouble};
use super::queue::Queue;
use crate::cm;

const FIRST_REST: Duration = Duration::from_millis(500);
const LONGEST_REST: Duration = Duration::from_secs(30);

#[derive(Clone, Copy)]
pub(super) enum State {
    /// The dialer tries again at this time.
    Down(Option<Instant>),
    Connecting(LocalEnd),
    Probing,
    Up,
    /// Its WRITEs could still land, until the peer has destroyed its queue pair too.
    Retiring,
}

/// A step in bringing a rail up, sent as a frame over whatever works.
#[derive(Serialize, Deserialize)]
pub(super) struct Talk {
    pub rail: usize,
    pub epoch: u32,
    pub step: Step,
}

#[derive(Serialize, Deserialize)]
pub(super) enum Step {
    Offer(Address),
    Answer(Address),
    Ready,
}

pub(super) struct Rail {
    pub queue: Option<Queue>,
    /// Keeps a connection made by rdma_cm alive.
    pub cm_id: Option<cm::CmId>,
    pub channel: CompletionChannel,
    pub nic: Nic,
    pub outbox_lkey: u32,
    pub peers_noticeboard: RemoteAddress,
    pub state: State,
    pub epoch: u32,
    pub wants_probe: bool,
    probes: usize,
    rest: Duration,
}

impl Rail {
    pub fn new(nic: Nic, outbox_lkey: u32) -> Result<Self, Trouble> {
        Ok(Self {
            queue: None,
            cm_id: None,
            channel: nic.context().create_completion_channel()?,
            nic,
            outbox_lkey,
            peers_noticeboard: RemoteAddress {
                address: 0,
                rkey: 0,
            },
            state: State::Down(None),
            epoch: 0,
            wants_probe: false,
            probes: 0,
            rest: FIRST_REST,
        })
    }

    pub fn is_up(&self) -> bool {
        matches!(self.state, State::Up)
    }

    /// Makes a queue pair that is ready to be connected by hand.
    pub fn open(&mut self, terms: Terms) -> Result<Address, Trouble> {
        let mut queue = Queue::new(&self.nic, &self.channel, terms)?;
        let local = self.nic.prepare(&queue.pair)?;
        queue.fill()?;
        (self.queue, self.state) = (Some(queue), State::Connecting(local));
        Ok(local.address())
    }

    pub fn connect(&mut self, remote: Address, terms: Terms) -> Result<(), Trouble> {
        let (State::Connecting(local), Some(queue)) = (self.state, &self.queue) else {
            return Err("the peer answered out of turn".into());
        };
        self.nic.connect(&queue.pair, local, remote, terms)
    }

    /// Both queue pairs are ready.
    pub fn start_probing(&mut self) {
        (self.state, self.wants_probe) = (State::Probing, true);
        // A path with too small an MTU would pass the probe alone.
        let board = self.at_peer(0);
        if let Some(queue) = self.queue.as_mut().filter(|queue| queue.slots().free() > 1) {
            queue.sound(board);
        }
    }

    pub fn at_peer(&self, offset: u64) -> RemoteAddress {
        let RemoteAddress { address, rkey } = self.peers_noticeboard;
        RemoteAddress {
            address: address.wrapping_add(offset),
            rkey,
        }
    }

    /// Adds a READ of the peer's status, if one is wanted and none is on its way.
    pub fn probe_if_wanted(&mut self) {
        if self.wants_probe && self.probes == 0 && matches!(self.state, State::Probing | State::Up)
        {
            self.probe();
        }
    }

    pub fn probe(&mut self) {
        let status = self.at_peer(Noticeboard::STATUS_OFFSET);
        if let Some(queue) = self.queue.as_mut().filter(|queue| queue.slots().free() > 0) {
            queue.peek(Work::Probe, status, size_of::<Status>());
            queue.signal();
            (self.wants_probe, self.probes) = (false, self.probes + 1);
        }
    }

    pub fn probes_returned(&mut self, count: usize) {
        self.probes -= count;
        if count > 0 && matches!(self.state, State::Probing) {
            tracing::info!(nic = %self.nic, "a rail is up");
            (self.state, self.rest) = (State::Up, FIRST_REST);
        }
    }

    /// Destroys the queue pair, and returns the work that it may have left undone.
    pub fn retire(&mut self) -> impl Iterator<Item = Work> + use<> {
        let unfinished = self.queue.take().map(Queue::into_unfinished);
        (self.cm_id, self.probes) = (None, 0);
        if self.is_up() {
            self.state = State::Retiring
        } else {
            self.rest()
        }
        unfinished.into_iter().flatten()
    }

    pub fn rest(&mut self) {
        self.state = State::Down(Some(Instant::now() + self.rest));
        self.rest = (2 * self.rest).min(LONGEST_REST);
    }
}
