//! A queue pair's making, failing and destruction.

use std::collections::VecDeque;

use super::instant::ShortCut;
use super::request::{Posted, Receive};
use super::schedule::Temper;
use super::states::{Path, Settings};
use super::timers::Retries;
use super::{Answer, Kind, MAX_SEGMENTS, Model, Request, Subject, require};
use crate::raw::*;
use crate::simulated::{Call, Counts};

/// Numbers have 24 bits, and the lowest are special.
const NUMBERS: std::ops::Range<u32> = 16..1 << 24;

pub struct QueuePair {
    pub number: u32,
    /// That of its C struct, by which events name it.
    pub address: usize,
    pub state: ibv_qp_state,
    pub(super) device: usize,
    pub(super) domain: usize,
    pub(super) send_queue: usize,
    pub(super) receive_queue: usize,
    pub(super) capacity: ibv_qp_cap,
    pub(super) signals_all: bool,
    pub(super) settings: Settings,
    pub(super) path: Option<Path>,
    /// Requests that have not completed.
    pub(super) sends: VecDeque<Posted>,
    pub(super) receives: VecDeque<Receive>,
    pub(super) taken_send_slots: u32,
    pub(super) taken_receive_slots: u32,
    /// Requests posted since the last signalled one.
    pub(super) unsignalled: u32,
    /// Requests completed since the last that gave a completion.
    pub(super) unreported: u32,
    pub(super) retries: Retries,
    pub(super) temper: Temper,
    pub(super) short_cut: Option<ShortCut>,
    pub(super) is_busy: bool,
}

impl QueuePair {
    pub(super) fn reports_to(&self, queue: usize) -> bool {
        self.send_queue == queue || self.receive_queue == queue
    }

    /// Whether the device may yet use this local key.
    pub(super) fn uses(&self, key: u32) -> bool {
        let sends = (self.sends.iter()).filter(|it| !it.request.has(IBV_SEND_INLINE));
        let receives = self.receives.iter().map(|it| &it.room);
        let mut lists = sends.map(|it| &it.local).chain(receives);
        self.state != IBV_QPS_ERR && lists.any(|list| list.iter().any(|it| it.lkey == key))
    }

    #[inline(always)]
    pub(super) fn take_send_slot(&mut self, request: &Request, counts: &mut Counts) {
        let is_signalled = self.signals_all || request.has(IBV_SEND_SIGNALED);
        self.taken_send_slots += 1;
        self.unsignalled = if is_signalled {
            0
        } else {
            self.unsignalled + 1
        };
        counts.requests += 1;
        counts.inline += u64::from(request.has(IBV_SEND_INLINE));
        counts.signalled += u64::from(is_signalled);
        *match request.kind {
            Kind::Send => &mut counts.sent_bytes,
            Kind::Write => &mut counts.written_bytes,
            Kind::Read => &mut counts.read_bytes,
        } += u64::from(request.len);
    }

    pub(super) fn drop_work(&mut self) {
        self.sends.clear();
        self.receives.clear();
        self.retries = Retries::default();
    }
}

impl Model {
    pub fn create_pair(
        &mut self,
        domain: usize,
        [send_queue, receive_queue]: [usize; 2],
        capacity: ibv_qp_cap,
        signals_all: bool,
    ) -> Answer<usize> {
        let device = self.contexts[self.domains[domain]].device;
        let limits = &self.devices[device].options;
        let fits = capacity.max_send_wr.max(capacity.max_recv_wr) <= limits.max_queue_depth
            && capacity.max_send_sge.max(capacity.max_recv_sge) <= MAX_SEGMENTS as u32
            && capacity.max_inline_data <= limits.max_inline_bytes;
        require(fits, libc::EINVAL)?;
        let count = self.pairs.iter().filter(|(_, it)| it.device == device);
        require(
            count.count() < limits.max_queue_pairs as usize,
            libc::ENOMEM,
        )?;
        self.devices[device].attempt(Call::CreateQueuePair, libc::ENOMEM)?;
        self.pairs_made = (self.pairs_made + 1) % (NUMBERS.end - NUMBERS.start);
        Ok(self.pairs.insert(QueuePair {
            number: NUMBERS.start + self.pairs_made,
            address: 0,
            state: IBV_QPS_RESET,
            device,
            domain,
            send_queue,
            receive_queue,
            capacity,
            signals_all,
            settings: Settings::default(),
            path: None,
            sends: VecDeque::new(),
            receives: VecDeque::with_capacity(capacity.max_recv_wr as usize),
            taken_send_slots: 0,
            taken_receive_slots: 0,
            unsignalled: 0,
            unreported: 0,
            retries: Retries::default(),
            temper: Temper::new(&mut self.random),
            short_cut: None,
            is_busy: false,
        }))
    }

    pub fn destroy_pair(&mut self, key: usize) -> Answer {
        let device = self.pairs[key].device;
        self.devices[device].attempt(Call::DestroyQueuePair, libc::EBUSY)?;
        self.land_writes(device);
        self.discard_completions(key);
        self.busy.retain(|&it| it != key);
        self.stalled.retain(|&it| it != key);
        let pair = self.pairs.remove(key);
        let events = &mut self.contexts[self.domains[pair.domain]].events;
        events.forget(|event| event.1 == Subject::QueuePair(pair.address));
        Ok(())
    }

    /// Enters the error state. Later steps flush the work.
    pub(super) fn fail(&mut self, key: usize, event: Option<ibv_event_type>) {
        let pair = &mut self.pairs[key];
        let was_working = std::mem::replace(&mut pair.state, IBV_QPS_ERR) != IBV_QPS_ERR;
        pair.retries = Retries::default();
        if let (true, Some(event)) = (was_working, event) {
            let events = &mut self.contexts[self.domains[pair.domain]].events;
            events.raise((event, Subject::QueuePair(pair.address)));
        }
        self.wake(key);
    }

    pub(super) fn fail_each(&mut self, is_chosen: impl Fn(&QueuePair) -> bool) {
        let chosen = self.pairs.iter().filter(|(_, pair)| is_chosen(pair));
        for key in Vec::from_iter(chosen.map(|(key, _)| key)) {
            self.fail(key, Some(IBV_EVENT_QP_FATAL));
        }
    }

    pub fn fail_queue_pairs(&mut self, device: usize) {
        if self.devices[device].is_powered {
            self.fail_each(|pair| pair.device == device);
        }
    }
}
