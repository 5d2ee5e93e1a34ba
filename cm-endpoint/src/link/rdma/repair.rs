//! Giving up failed rails, choosing the one that carries frames, and bringing rails back.

use std::time::{Duration, Instant};

use super::memory::Status;
use super::nic::Trouble;
use super::rail::{Rail, State, Step, Talk};
use super::{Carrier, RdmaLink};
use crate::setup::Role;
use crate::{Error, Result};

/// How often to ask the peer whether it has retired a rail.
const RETIREMENT_POLL: Duration = Duration::from_millis(10);

impl RdmaLink {
    pub(super) fn retire_rail(&mut self, index: usize, cause: &dyn std::fmt::Display) {
        let rail = &mut self.rails[index];
        self.last_trouble = format!("{}: {cause}", rail.nic);
        if rail.is_up() {
            tracing::warn!(cause = self.last_trouble, "a rail has failed");
        } else {
            tracing::debug!(cause = self.last_trouble, "a rail did not come up");
        }
        for work in rail.retire() {
            self.counters.retries += u64::from(self.jobs.redo(work));
        }
        self.noticeboard.update(|status| {
            status.retired[index] = rail.epoch;
            status.received = self.window.received() as u32;
        });
        self.status_is_news = true;
        self.choose_carrier();
    }

    /// Takes the peer's status, from a probe or from the socket.
    pub(super) fn absorb(&mut self, status: Status) {
        self.heard |= std::mem::replace(&mut self.peers_beats, status.beats) != status.beats;
        for index in 0..self.rails.len() {
            let rail = &self.rails[index];
            if status.retired[index] >= rail.epoch && !matches!(rail.state, State::Down(_)) {
                // Only now is the count fresh. An old one comes round again after 2^32 frames.
                self.window.acknowledge_low_bits(status.received, u32::MAX);
                self.follow_peer_in_retiring(index);
            }
        }
        self.choose_carrier();
    }

    fn follow_peer_in_retiring(&mut self, index: usize) {
        if self.rails[index].queue.is_some() {
            self.retire_rail(index, &"the peer gave the rail up");
        }
        if matches!(self.rails[index].state, State::Retiring) {
            self.rails[index].rest();
        }
    }

    pub(super) fn choose_carrier(&mut self) {
        let is_retiring = |rail: &Rail| matches!(rail.state, State::Retiring);
        // Frames never leave a rail that works: those still on it could be overtaken.
        let up = Some(self.last_carrier)
            .filter(|&index| self.rails[index].is_up())
            .or_else(|| self.rails.iter().position(Rail::is_up));
        let carrier = match up {
            _ if self.rails.iter().any(is_retiring) => Carrier::Nothing,
            Some(index) => Carrier::Rail(index),
            None if self.may_tunnel => Carrier::Socket,
            None => Carrier::Nothing,
        };
        if let Carrier::Rail(index) = carrier {
            self.last_carrier = index;
        }
        if carrier != self.carrier {
            if carrier == Carrier::Socket {
                tracing::warn!(
                    cause = self.last_trouble,
                    "no rail is up: using TCP until one is"
                );
            }
            if carrier != Carrier::Nothing {
                self.jobs
                    .settle_notices(|number| !self.window.holds(number));
            }
            self.carrier = carrier;
            self.counters.retries += self.window.rewind();
        }
    }

    /// Fails a link that was asked for by name once it has nothing left to run on.
    pub(super) fn check_alive(&self) -> Result<()> {
        let usable = |state| matches!(state, State::Up | State::Probing);
        if self.may_tunnel || self.rails.iter().any(|rail| usable(rail.state)) {
            return Ok(());
        }
        Err(Error::lost(format_args!(
            "no RDMA rail is left; {}",
            self.last_trouble
        )))
    }

    pub(super) fn next_repair(&self) -> Option<Instant> {
        let due = |state| match state {
            State::Down(due) if self.role == Role::Dialer => due,
            State::Retiring => Some(self.last_service + RETIREMENT_POLL),
            _ => None,
        };
        self.rails.iter().filter_map(|rail| due(rail.state)).min()
    }

    pub(super) fn offer_rested_rails(&mut self, now: Instant) {
        for index in 0..self.rails.len() {
            let rail = &mut self.rails[index];
            if self.role == Role::Dialer
                && matches!(rail.state, State::Down(Some(due)) if due <= now)
            {
                rail.epoch += 1;
                let offer = rail
                    .open(self.terms)
                    .map(|address| Some(Step::Offer(address)));
                self.reply(index, offer);
            }
        }
    }

    pub(super) fn hear(
        &mut self,
        Talk {
            rail: index,
            epoch,
            step,
        }: Talk,
    ) {
        let is_offer = matches!(step, Step::Offer(_));
        if index >= self.rails.len() || (is_offer && self.role == Role::Dialer) {
            return;
        }
        if is_offer && epoch > self.rails[index].epoch {
            self.follow_peer_in_retiring(index);
            self.choose_carrier();
            self.rails[index].epoch = epoch;
        } else if epoch != self.rails[index].epoch
            || !matches!(self.rails[index].state, State::Connecting(_))
        {
            return;
        }
        let (rail, terms) = (&mut self.rails[index], self.terms);
        let reply = match step {
            Step::Offer(remote) => rail.open(terms).and_then(|own| {
                rail.connect(remote, terms)
                    .map(|()| Some(Step::Answer(own)))
            }),
            Step::Answer(remote) => rail.connect(remote, terms).map(|()| {
                rail.start_probing();
                Some(Step::Ready)
            }),
            Step::Ready => {
                rail.start_probing();
                Ok(None)
            }
        };
        self.reply(index, reply);
    }

    fn reply(&mut self, rail: usize, step: Result<Option<Step>, Trouble>) {
        match step {
            Ok(step) => self.to_say.extend(step.map(|step| Talk {
                rail,
                epoch: self.rails[rail].epoch,
                step,
            })),
            Err(trouble) => self.retire_rail(rail, &trouble),
        }
    }
}
