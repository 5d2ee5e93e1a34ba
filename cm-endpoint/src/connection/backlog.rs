//! Sends control frames in order, and keeps those for which the link has no room.

use std::collections::VecDeque;

use crate::frame::{Body, Header, Kind};
use crate::link::Transport;
use crate::{Lease, VecPool};

/// A sender may run this many frames ahead of the link with no allocation.
const SPARES: usize = 64;

/// Its frames go before any further bulk bytes.
pub(super) struct Backlog {
    frames: VecDeque<(Header, Vec<u8>)>,
    /// How many frames have been sent or are waiting.
    total: u64,
    spares: VecPool<u8>,
}

impl Backlog {
    pub fn new() -> Self {
        Self {
            frames: VecDeque::new(),
            total: 0,
            spares: VecPool::new(SPARES),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.frames.is_empty()
    }

    pub fn total(&self) -> u64 {
        self.total
    }

    /// How many of the frames the link has taken.
    pub fn handed_over(&self) -> u64 {
        self.total - self.frames.len() as u64
    }

    #[inline]
    pub fn send(&mut self, link: &mut dyn Transport, header: Header, body: Body<'_>) {
        if self.is_empty() && link.try_send(&header, body) {
            self.total += 1;
        } else {
            self.queue(header, |bytes| {
                body.iter().for_each(|part| bytes.extend(*part))
            });
        }
    }

    /// Sends a frame with this id and offset, whose body is `lease` and then `message`.
    pub fn send_lease(
        &mut self,
        link: &mut dyn Transport,
        (kind, id, offset): (Kind, u64, u64),
        lease: &Lease,
        message: &[u8],
    ) {
        let mut room = [0; Lease::ENCODED_LIMIT];
        let head = postcard::to_slice(lease, &mut room).expect("a lease has a bounded size");
        let header = Header::new(kind, id, offset, head.len() + message.len());
        self.send(link, header, [head, message]);
    }

    /// Adds a frame for the next flush. `fill` appends its body.
    pub fn queue(&mut self, header: Header, fill: impl FnOnce(&mut Vec<u8>)) {
        let mut body = match header.body_len() {
            0 => Vec::new(),
            len => self.spares.take(len),
        };
        fill(&mut body);
        self.frames.push_back((header, body));
        self.total += 1;
    }

    /// Adds a frame that has only a kind and an id.
    pub fn signal(&mut self, kind: Kind, id: u64) {
        self.queue(Header::new(kind, id, 0, 0), |_| ());
    }

    /// Says whether the link took any frame.
    pub fn flush(&mut self, link: &mut dyn Transport) -> bool {
        let before = self.frames.len();
        while let Some((header, body)) = self.frames.front()
            && link.try_send(header, [body, &[]])
            && let Some((_, body)) = self.frames.pop_front()
        {
            self.spares.put(body);
        }
        self.frames.len() < before
    }

    pub fn clear(&mut self) {
        self.frames.clear();
    }
}
