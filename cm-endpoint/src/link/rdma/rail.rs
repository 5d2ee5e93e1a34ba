//! A pair of ports, and the life of the queue pairs between them.
//!
//! Each queue pair is one epoch of its rail. The dialer offers a new epoch when the rail is down,
//! the acceptor answers, and each end calls the rail up once its own READ has come back.

use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use verbs_core::CompletionChannel;

use super::Address;
use super::memory::{LinkStatus, StatusPage};
use super::nic::{LocalEnd, NicPort, RailError, RailParams};
use super::ops::Work;
use super::queue::RailQueue;
use crate::cm;
use crate::lease::RailAddress;

const FIRST_BACKOFF: Duration = Duration::from_millis(500);
const LONGEST_BACKOFF: Duration = Duration::from_secs(30);

#[derive(Clone, Copy)]
pub(super) enum RailState {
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
pub(super) struct RailMessage {
    pub rail: usize,
    pub epoch: u32,
    pub step: RailStep,
}

#[derive(Serialize, Deserialize)]
pub(super) enum RailStep {
    Offer(Address),
    Answer(Address),
    Ready,
}

pub(super) struct Rail {
    index: usize,
    pub queue: Option<RailQueue>,
    /// Keeps a connection made by rdma_cm alive.
    pub cm_id: Option<cm::CmId>,
    pub channel: CompletionChannel,
    pub nic: NicPort,
    pub outbox_lkey: u32,
    pub peers_status_page: RailAddress,
    pub state: RailState,
    pub epoch: u32,
    pub wants_probe: bool,
    probes: usize,
    backoff: Duration,
}

impl Rail {
    pub fn new(index: usize, nic: NicPort, outbox_lkey: u32) -> Result<Self, RailError> {
        Ok(Self {
            index,
            queue: None,
            cm_id: None,
            channel: nic.context().create_completion_channel()?,
            nic,
            outbox_lkey,
            peers_status_page: RailAddress::default(),
            state: RailState::Down(None),
            epoch: 0,
            wants_probe: false,
            probes: 0,
            backoff: FIRST_BACKOFF,
        })
    }

    pub fn is_up(&self) -> bool {
        matches!(self.state, RailState::Up)
    }

    /// Makes a queue pair that is ready to be connected by hand.
    pub fn open(&mut self, params: RailParams) -> Result<Address, RailError> {
        let mut queue = RailQueue::new(&self.nic, &self.channel, params)?;
        let local = self.nic.prepare(&queue.pair)?;
        queue.fill()?;
        (self.queue, self.state) = (Some(queue), RailState::Connecting(local));
        Ok(local.address())
    }

    pub fn connect(&mut self, remote: Address, params: RailParams) -> Result<(), RailError> {
        let (RailState::Connecting(local), Some(queue)) = (self.state, &self.queue) else {
            return Err("the peer answered out of turn".into());
        };
        self.nic.connect(&queue.pair, local, remote, params)
    }

    /// Both queue pairs are ready.
    pub fn start_probing(&mut self) {
        (self.state, self.wants_probe) = (RailState::Probing, true);
        // A path with too small an MTU would pass the probe alone.
        let page = self.peers_status_page.on(self.index, 0);
        if let Some(queue) = self.queue.as_mut().filter(|queue| queue.slots().free() > 1) {
            queue.probe_mtu(page);
        }
    }

    pub fn is_retiring(&self) -> bool {
        matches!(self.state, RailState::Retiring)
    }

    /// Adds a READ of the peer's status, if one is wanted and none is on its way.
    pub fn probe_if_wanted(&mut self) {
        if self.wants_probe
            && self.probes == 0
            && matches!(self.state, RailState::Probing | RailState::Up)
        {
            self.probe();
        }
    }

    pub fn probe(&mut self) {
        let status = self
            .peers_status_page
            .on(self.index, StatusPage::STATUS_OFFSET);
        if let Some(queue) = self.queue.as_mut().filter(|queue| queue.slots().free() > 0) {
            queue.read_small(Work::Probe, status, size_of::<LinkStatus>());
            queue.signal();
            (self.wants_probe, self.probes) = (false, self.probes + 1);
        }
    }

    pub fn probes_returned(&mut self, count: usize) {
        self.probes -= count;
        if count > 0 && matches!(self.state, RailState::Probing) {
            tracing::info!(nic = %self.nic, "a rail is up");
            (self.state, self.backoff) = (RailState::Up, FIRST_BACKOFF);
        }
    }

    /// Destroys the queue pair, and returns the work that it may have left undone.
    pub fn retire(&mut self) -> impl Iterator<Item = Work> + use<> {
        let unfinished = self.queue.take().map(RailQueue::into_unfinished);
        (self.cm_id, self.probes) = (None, 0);
        if self.is_up() {
            self.state = RailState::Retiring
        } else {
            self.back_off()
        }
        unfinished.into_iter().flatten()
    }

    pub fn back_off(&mut self) {
        self.state = RailState::Down(Some(Instant::now() + self.backoff));
        self.backoff = (2 * self.backoff).min(LONGEST_BACKOFF);
    }
}
