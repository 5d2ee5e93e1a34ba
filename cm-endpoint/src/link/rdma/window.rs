//! Numbering, credits and acknowledgements for frames, apart from any rail. It does no I/O.
//!
//! A frame keeps its place in the window until the peer acknowledges it, which the peer does only
//! after posting that receive again. So the window is both the credit count and the list of what
//! to send again when a rail fails.

use crate::Transfer;

/// Receives beyond the window, for bare acknowledgements. Each of those covers half a window of
/// new frames, so two can be on their way, and a change of rail adds one.
pub(super) const SPARE_RECEIVES: u32 = 4;

const LOW_BITS: u32 = Transfer::NOTICE_BITS;
const LOW_MASK: u32 = (1 << LOW_BITS) - 1;

/// The immediate value that goes with everything that uses up a receive. Keeping the numbers out
/// of the frame lets it be sent again untouched.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Immediate {
    /// The low bits of a frame's number, and an acknowledgement.
    Frame(u8, u32),
    Ack(u32),
    /// On a WRITE, which is numbered like a frame: that number, and the notice.
    Notice(u8, u32),
}

impl Immediate {
    pub fn encode(self) -> u32 {
        let (tag, number, low) = match self {
            Self::Frame(number, ack) => (0, number, ack),
            Self::Ack(ack) => (1, 0, ack),
            Self::Notice(number, notice) => (2, number, notice),
        };
        tag << 30 | u32::from(number) << LOW_BITS | low & LOW_MASK
    }

    pub fn decode(bits: u32) -> Self {
        let (number, low) = ((bits >> LOW_BITS) as u8, bits & LOW_MASK);
        match bits >> 30 {
            0 => Self::Frame(number, low),
            2 => Self::Notice(number, low),
            _ => Self::Ack(low),
        }
    }
}

#[derive(Debug)]
pub(super) struct CreditWindow {
    depth: u64,
    /// Frames below `acked` have arrived, below `sent` are on their way, and below `queued` exist.
    acked: u64,
    sent: u64,
    queued: u64,
    received: u64,
    /// The last `received` that the peer was told. `None` if that may have been lost.
    reported: Option<u64>,
}

impl CreditWindow {
    pub fn new(depth: u32) -> Self {
        Self {
            depth: depth.into(),
            acked: 0,
            sent: 0,
            queued: 0,
            received: 0,
            reported: Some(0),
        }
    }

    /// Which of the `depth` places holds this frame.
    pub fn place(&self, number: u64) -> usize {
        (number % self.depth) as usize
    }

    /// Numbers a new frame, if there is a credit for it.
    pub fn reserve(&mut self) -> Option<u64> {
        (self.queued - self.acked < self.depth).then(|| {
            self.queued += 1;
            self.queued - 1
        })
    }

    pub fn unsent(&self) -> Option<u64> {
        (self.sent < self.queued).then_some(self.sent)
    }

    pub fn all_unsent(&self) -> std::ops::Range<u64> {
        self.sent..self.queued
    }

    pub fn mark_sent(&mut self) {
        self.sent += 1;
    }

    pub fn holds(&self, number: u64) -> bool {
        number >= self.acked
    }

    /// How many frames have arrived, for telling the peer.
    pub fn received(&self) -> u64 {
        self.received
    }

    pub fn mark_reported(&mut self) {
        self.reported = Some(self.received);
    }

    pub fn is_ack_due(&self) -> bool {
        self.reported
            .is_none_or(|reported| self.received - reported >= self.depth.div_ceil(2))
    }

    /// Starts again from the oldest frame not known to have arrived. Returns how many that adds.
    pub fn rewind(&mut self) -> u64 {
        self.reported = None;
        std::mem::replace(&mut self.sent, self.acked) - self.acked
    }

    /// Takes an acknowledgement. One that another path has overtaken is ignored.
    pub fn acknowledge(&mut self, count: u64) {
        if (self.acked..=self.queued).contains(&count) {
            self.acked = count;
            self.sent = self.sent.max(count);
        }
    }

    pub fn acknowledge_low_bits(&mut self, bits: u32, mask: u32) {
        self.acknowledge(self.acked + u64::from(bits.wrapping_sub(self.acked as u32) & mask));
    }

    /// Whether a frame is the next one, rather than a repeat.
    pub fn accept(&mut self, number: u64) -> bool {
        let is_next = number == self.received;
        self.received += u64::from(is_next);
        is_next
    }

    /// Takes what came with an immediate value, and says whether it is the next frame or notice.
    /// Short numbers are enough, as a rail is never more than two windows behind.
    pub fn accept_immediate(&mut self, immediate: Immediate) -> bool {
        if let Immediate::Frame(_, ack) | Immediate::Ack(ack) = immediate {
            self.acknowledge_low_bits(ack, LOW_MASK);
        }
        match immediate {
            Immediate::Frame(number, _) | Immediate::Notice(number, _) => {
                number == self.received as u8 && self.accept(self.received)
            }
            Immediate::Ack(_) => false,
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use proptest::prelude::*;

    use super::*;

    const FRAMES: u64 = 600;

    struct End {
        window: CreditWindow,
        /// What this end has sent and the other has not yet polled, each using up a receive.
        wire: VecDeque<(u32, u64)>,
        delivered: Vec<u64>,
    }

    impl End {
        fn send(&mut self) {
            if self.window.queued < FRAMES {
                self.window.reserve();
            }
            let ack = self.window.received() as u32;
            if let Some(number) = self.window.unsent() {
                self.wire
                    .push_back((Immediate::Frame(number as u8, ack).encode(), number));
                self.window.mark_sent();
                self.window.mark_reported();
            } else if self.window.is_ack_due() {
                self.wire.push_back((Immediate::Ack(ack).encode(), 0));
                self.window.mark_reported();
            }
        }

        fn receive(&mut self, from: &mut Self) {
            if let Some((bits, number)) = from.wire.pop_front()
                && self.window.accept_immediate(Immediate::decode(bits))
            {
                self.delivered.push(number);
            }
        }
    }

    proptest! {
        #[test]
        fn frames_arrive_once_and_in_order_within_the_credits(
            depth in 1..=32_u32,
            rails_fail: bool,
            moves in prop::collection::vec(0..41_u8, 0..4000),
        ) {
            let end = || End { window: CreditWindow::new(depth), wire: VecDeque::new(), delivered: Vec::new() };
            let (mut a, mut b) = (end(), end());
            let fair_ending = (0..4).cycle().take(16 * FRAMES as usize);
            for choice in moves.into_iter().chain(fair_ending) {
                match choice % 4 {
                    _ if choice == 40 && rails_fail => {
                        for end in [&mut a, &mut b] {
                            end.wire.clear();
                            end.window.rewind();
                        }
                    }
                    0 => a.send(),
                    1 => b.receive(&mut a),
                    2 => b.send(),
                    _ => a.receive(&mut b),
                }
                // Repeats after a failure may briefly find no receive, and are retried by the NIC.
                let receives = if rails_fail { 2 * depth } else { depth } + SPARE_RECEIVES;
                prop_assert!(a.wire.len().max(b.wire.len()) <= receives as usize);
            }
            let all: Vec<u64> = (0..FRAMES).collect();
            prop_assert_eq!(&a.delivered, &all);
            prop_assert_eq!(&b.delivered, &all);
        }
    }
}
