//! Trying again when the peer does not answer, or has no receive.

use std::time::{Duration, Instant};

use super::Model;
use super::request::{Fault, Phase};
use crate::simulated::Pace;

/// The delay for each value of `min_rnr_timer`, in units of 10 µs.
const RNR_DELAYS: [u32; 32] = [
    65536, 1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024, 1536,
    2048, 3072, 4096, 6144, 8192, 12288, 16384, 24576, 32768, 49152,
];
const RNR_FOR_EVER: u8 = 7;

pub struct Clock {
    /// `None` if only `advance` moves it.
    start: Option<Instant>,
    advanced: Duration,
}

impl Clock {
    pub fn new(pace: Pace) -> Self {
        Self {
            start: pace.runs_by_itself().then(Instant::now),
            advanced: Duration::ZERO,
        }
    }

    fn now(&self) -> Duration {
        let real = self.start.map(|start| start.elapsed());
        self.advanced.saturating_add(real.unwrap_or_default())
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Awaited {
    Answer,
    Receive,
}

#[derive(Default)]
pub struct Retries {
    /// With the time of the next try, if there will be one.
    wait: Option<(Awaited, Option<Duration>)>,
    unanswered: u8,
    not_ready: u8,
}

impl Retries {
    pub fn awaits_answer(&self) -> bool {
        matches!(self.wait, Some((Awaited::Answer, _)))
    }

    pub fn awaits_receive(&self) -> bool {
        matches!(self.wait, Some((Awaited::Receive, _)))
    }

    #[inline]
    pub fn stop_awaiting_answer(&mut self) {
        self.wait.take_if(|wait| wait.0 == Awaited::Answer);
    }

    pub fn note_answer(&mut self) {
        self.unanswered = 0;
    }

    pub fn note_start(&mut self) {
        self.not_ready = 0;
    }

    fn due(&self) -> Option<Duration> {
        self.wait?.1
    }
}

impl Model {
    pub(super) fn await_answer(&mut self, key: usize) {
        self.wait_from(
            self.clock.now(),
            key,
            Awaited::Answer,
            self.ack_timeout(key),
        );
    }

    /// Returns `false` if the tries have run out.
    pub(super) fn await_receive(&mut self, key: usize) -> bool {
        let peer = self.answering_peer(key).expect("it has just answered");
        let delay = RNR_DELAYS[usize::from(self.pairs[peer].settings.rnr_timer)];
        let pair = &mut self.pairs[key];
        self.devices[pair.device].counts.not_ready += 1;
        if pair.settings.rnr_retry_count != RNR_FOR_EVER {
            if pair.retries.not_ready == pair.settings.rnr_retry_count {
                return false;
            }
            pair.retries.not_ready += 1;
        }
        let delay = Some(Duration::from_micros(10) * delay);
        self.wait_from(self.clock.now(), key, Awaited::Receive, delay);
        true
    }

    fn ack_timeout(&self, key: usize) -> Option<Duration> {
        let exponent = self.pairs[key].settings.ack_timeout;
        (exponent > 0).then(|| Duration::from_nanos(4096 << exponent))
    }

    fn wait_from(&mut self, start: Duration, key: usize, what: Awaited, delay: Option<Duration>) {
        let due = delay.and_then(|delay| start.checked_add(delay));
        self.pairs[key].retries.wait = Some((what, due));
        if !self.stalled.contains(&key) {
            self.stalled.push(key);
        }
    }

    pub fn next_timer(&self) -> Option<Duration> {
        let dues = (self.stalled.iter()).filter_map(|&key| self.pairs[key].retries.due());
        Some(dues.min()?.saturating_sub(self.clock.now()))
    }

    pub fn advance(&mut self, by: Duration) {
        self.clock.advanced = self.clock.advanced.saturating_add(by);
        let now = self.clock.now();
        for place in 0..self.stalled.len() {
            let key = self.stalled[place];
            while let Some(due) = self.pairs[key].retries.due().filter(|&due| due <= now) {
                self.expire(key, due);
            }
        }
        (self.stalled).retain(|&key| self.pairs[key].retries.due().is_some());
    }

    fn expire(&mut self, key: usize, due: Duration) {
        self.wake(key);
        let (is_path_open, peer) = (self.open_path(key).is_some(), self.answering_peer(key));
        let pair = &mut self.pairs[key];
        if !matches!(pair.retries.wait.take(), Some((Awaited::Answer, _))) {
            return;
        }
        if pair.retries.unanswered == pair.settings.retry_count {
            // A request can fail although the peer has carried it out.
            let mut sends = pair.sends.iter_mut();
            if let Some(oldest) = sends.find(|it| it.phase != Phase::Done || !is_path_open) {
                oldest.phase = Phase::Failed(Fault::NoAnswer);
            }
            return;
        }
        pair.retries.unanswered += 1;
        if peer.is_none() {
            self.wait_from(due, key, Awaited::Answer, self.ack_timeout(key));
        }
    }
}
