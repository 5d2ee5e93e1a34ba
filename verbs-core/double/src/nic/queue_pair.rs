//! A queue pair's state, and its queue of receives.

use std::collections::VecDeque;
use std::ffi::c_int;

use verbs_core::raw::*;

use super::{Nic, READ_DEPTH};

pub struct QueuePair {
    pub state: ibv_qp_state,
    pub(super) peer: Option<usize>,
    pub(super) send_completions: usize,
    pub(super) receive_completions: usize,
    pub(super) capacity: ibv_qp_cap,
    pub(super) free_send_slots: u32,
    /// Requests since the last one that gave a completion.
    pub(super) unreported: u32,
    pub(super) receives: VecDeque<(u64, ibv_sge)>,
}

impl QueuePair {
    pub fn new(send_completions: usize, receive_completions: usize, capacity: ibv_qp_cap) -> Self {
        Self {
            state: IBV_QPS_RESET,
            peer: None,
            send_completions,
            receive_completions,
            capacity,
            free_send_slots: capacity.max_send_wr,
            unreported: 0,
            receives: VecDeque::with_capacity(capacity.max_recv_wr as usize),
        }
    }

    pub fn post_receive(&mut self, id: u64, room: ibv_sge) -> Result<(), c_int> {
        if self.state == IBV_QPS_RESET {
            return Err(libc::EINVAL);
        }
        if self.receives.len() == self.capacity.max_recv_wr as usize {
            return Err(libc::ENOMEM);
        }
        self.receives.push_back((id, room));
        Ok(())
    }
}

impl Nic {
    pub fn change_state(&mut self, number: usize, attr: &ibv_qp_attr) -> Result<(), c_int> {
        let pair = &mut self.queue_pairs[number];
        match (pair.state, attr.qp_state) {
            (IBV_QPS_RESET, IBV_QPS_INIT) | (_, IBV_QPS_ERR) => {}
            (IBV_QPS_INIT, IBV_QPS_RTR) if attr.max_dest_rd_atomic <= READ_DEPTH => {
                pair.peer = Some(attr.dest_qp_num as usize);
            }
            (IBV_QPS_RTR, IBV_QPS_RTS) if attr.max_rd_atomic <= READ_DEPTH => {
                self.counts.connections += 1;
                self.counts.read_depths += u64::from(attr.max_rd_atomic);
            }
            _ => return Err(libc::EINVAL),
        }
        pair.state = attr.qp_state;
        Ok(())
    }

    pub fn destroy_queue_pair(&mut self, number: usize) {
        let pair = self.queue_pairs.remove(number);
        self.discard_completions(pair.send_completions, number);
        self.discard_completions(pair.receive_completions, number);
        // The number may be given out again.
        for (_, other) in &mut self.queue_pairs {
            other.peer.take_if(|peer| *peer == number);
        }
    }
}
