//! Giving up failed rails, choosing the one that carries frames, and bringing rails back.

use std::time::{Duration, Instant};

use super::memory::LinkStatus;
use super::nic::RailError;
use super::rail::{Rail, RailMessage, RailState, RailStep};
use super::{Carrier, RdmaLink};
use crate::peer::Role;
use crate::{Error, Result};

/// How often to ask the peer whether it has retired a rail.
const RETIREMENT_POLL: Duration = Duration::from_millis(10);

impl RdmaLink {
    pub(super) fn retire_rail(&mut self, index: usize, cause: &dyn std::fmt::Display) {
        let rail = &mut self.rails[index];
        self.last_error = format!("{}: {cause}", rail.nic);
        if rail.is_up() {
            tracing::warn!(cause = self.last_error, "a rail has failed");
        } else {
            tracing::debug!(cause = self.last_error, "a rail did not come up");
        }
        for work in rail.retire() {
            self.stats.retries += u64::from(self.ops.redo(work));
        }
        self.status_page.update(|status| {
            status.retired[index] = rail.epoch;
            status.received = self.window.received() as u32;
        });
        self.status_changed = true;
        self.choose_carrier();
    }

    /// Takes the peer's status, from a probe or from the socket.
    pub(super) fn apply_peer_status(&mut self, status: LinkStatus) {
        self.heard |= std::mem::replace(&mut self.peers_beats, status.beats) != status.beats;
        for index in 0..self.rails.len() {
            let rail = &self.rails[index];
            if status.retired[index] >= rail.epoch && !matches!(rail.state, RailState::Down(_)) {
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
        if self.rails[index].is_retiring() {
            self.rails[index].back_off();
        }
    }

    pub(super) fn choose_carrier(&mut self) {
        // Frames never leave a rail that works: those still on it could be overtaken.
        let up = Some(self.last_carrier)
            .filter(|&index| self.rails[index].is_up())
            .or_else(|| self.rails.iter().position(Rail::is_up));
        let carrier = match up {
            _ if self.rails.iter().any(Rail::is_retiring) => Carrier::Nothing,
            Some(index) => Carrier::Rail(index),
            None if self.may_tunnel => Carrier::Socket,
            None => Carrier::Nothing,
        };
        if let Carrier::Rail(index) = carrier {
            self.last_carrier = index;
        }
        if carrier != self.carrier {
            if carrier == Carrier::Socket {
                let cause = &self.last_error;
                tracing::warn!(cause, "no rail is up: using TCP until one is");
            }
            if carrier != Carrier::Nothing {
                self.ops
                    .resolve_notices(|number| !self.window.holds(number));
            }
            self.carrier = carrier;
            self.stats.retries += self.window.rewind();
        }
    }

    /// Fails a link that was asked for by name once it has nothing left to run on.
    pub(super) fn check_alive(&self) -> Result<()> {
        let usable = |state| matches!(state, RailState::Up | RailState::Probing);
        if self.may_tunnel || self.rails.iter().any(|rail| usable(rail.state)) {
            return Ok(());
        }
        Err(Error::no_rail(&self.last_error))
    }

    pub(super) fn next_repair(&self) -> Option<Instant> {
        let due = |state| match state {
            RailState::Down(due) if self.role == Role::Dialer => due,
            RailState::Retiring => Some(self.last_service + RETIREMENT_POLL),
            _ => None,
        };
        self.rails.iter().filter_map(|rail| due(rail.state)).min()
    }

    pub(super) fn offer_due_rails(&mut self, now: Instant) {
        for index in 0..self.rails.len() {
            let rail = &mut self.rails[index];
            if self.role == Role::Dialer
                && matches!(rail.state, RailState::Down(Some(due)) if due <= now)
            {
                rail.epoch += 1;
                let offer = rail.open(self.params).map(RailStep::Offer);
                self.reply(index, offer.map(Some));
            }
        }
    }

    pub(super) fn handle_message(&mut self, message: RailMessage) {
        let (index, epoch, step) = (message.rail, message.epoch, message.step);
        let is_offer = matches!(step, RailStep::Offer(_));
        if index >= self.rails.len() || (is_offer && self.role == Role::Dialer) {
            return;
        }
        if is_offer && epoch > self.rails[index].epoch {
            self.follow_peer_in_retiring(index);
            self.choose_carrier();
            self.rails[index].epoch = epoch;
        } else if epoch != self.rails[index].epoch
            || !matches!(self.rails[index].state, RailState::Connecting(_))
        {
            return;
        }
        let (rail, params) = (&mut self.rails[index], self.params);
        let reply = match step {
            RailStep::Offer(remote) => rail.open(params).and_then(|own| {
                rail.connect(remote, params)
                    .map(|()| Some(RailStep::Answer(own)))
            }),
            RailStep::Answer(remote) => rail.connect(remote, params).map(|()| {
                rail.start_probing();
                Some(RailStep::Ready)
            }),
            RailStep::Ready => {
                rail.start_probing();
                Ok(None)
            }
        };
        self.reply(index, reply);
    }

    fn reply(&mut self, rail: usize, step: Result<Option<RailStep>, RailError>) {
        match step {
            Ok(step) => self.messages_out.extend(step.map(|step| RailMessage {
                rail,
                epoch: self.rails[rail].epoch,
                step,
            })),
            Err(error) => self.retire_rail(rail, &error),
        }
    }
}
