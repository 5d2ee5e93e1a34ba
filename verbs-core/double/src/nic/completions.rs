//! Completion queues, and the channels that tell of them.

use std::collections::VecDeque;
use std::io;
use std::os::fd::OwnedFd;

use rustix::event::{EventfdFlags, eventfd};
use verbs_core::raw::ibv_wc;

use super::Nic;

pub struct Channel {
    /// Counts the events.
    pub bell: OwnedFd,
    /// The addresses of the C structs of the queues that have an event.
    events: VecDeque<usize>,
}

impl Channel {
    pub fn new() -> io::Result<Self> {
        let flags = EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK | EventfdFlags::SEMAPHORE;
        Ok(Self {
            bell: eventfd(0, flags)?,
            events: VecDeque::new(),
        })
    }

    fn raise(&mut self, queue: usize) {
        self.events.push_back(queue);
        rustix::io::write(&self.bell, &1_u64.to_ne_bytes()).expect("the count is far from full");
    }

    pub fn take_event(&mut self) -> Option<usize> {
        rustix::io::read(&self.bell, &mut [0; 8]).ok()?;
        self.events.pop_front()
    }

    fn forget(&mut self, queue: usize) {
        for _ in 0..self.events.len() {
            if let Some(other) = self.take_event().filter(|&event| event != queue) {
                self.raise(other);
            }
        }
    }
}

pub struct CompletionQueue {
    address: usize,
    channel: Option<usize>,
    capacity: usize,
    /// Each with the number of send slots that polling it frees.
    entries: VecDeque<(ibv_wc, u32)>,
    pub is_armed: bool,
}

impl CompletionQueue {
    /// `address` is that of its C struct, by which events name it.
    pub fn new(address: usize, channel: Option<usize>, capacity: usize) -> Self {
        Self {
            address,
            channel,
            capacity,
            entries: VecDeque::with_capacity(capacity),
            is_armed: false,
        }
    }
}

impl Nic {
    pub(super) fn complete(&mut self, queue: usize, entry: ibv_wc, send_slots: u32) {
        let queue = &mut self.completion_queues[queue];
        assert!(
            queue.entries.len() < queue.capacity,
            "a completion queue has overrun"
        );
        queue.entries.push_back((entry, send_slots));
        if let (true, Some(channel)) = (std::mem::take(&mut queue.is_armed), queue.channel) {
            self.channels[channel].raise(queue.address);
        }
    }

    pub fn poll(&mut self, queue: usize) -> Option<ibv_wc> {
        let (entry, send_slots) = self.completion_queues[queue].entries.pop_front()?;
        self.queue_pairs[entry.qp_num as usize].free_send_slots += send_slots;
        Some(entry)
    }

    pub(super) fn discard_completions(&mut self, queue: usize, pair: usize) {
        let entries = &mut self.completion_queues[queue].entries;
        entries.retain(|(entry, _)| entry.qp_num as usize != pair);
    }

    pub fn destroy_completion_queue(&mut self, queue: usize) {
        let queue = self.completion_queues.remove(queue);
        if let Some(channel) = queue.channel {
            self.channels[channel].forget(queue.address);
        }
    }
}
