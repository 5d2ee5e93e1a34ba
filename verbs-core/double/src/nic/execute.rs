//! Carrying out a SEND, READ or WRITE.

use std::ffi::c_int;
use std::ptr;

use verbs_core::raw::*;

use super::Nic;

/// A request on a send queue.
pub struct Request {
    pub id: u64,
    pub opcode: ibv_wr_opcode,
    pub is_signalled: bool,
    pub is_inline: bool,
    pub local: ibv_sge,
    /// For a READ or WRITE, with the rkey.
    pub remote: ibv_sge,
    /// In network byte order.
    pub immediate: u32,
}

impl Nic {
    /// # Safety
    /// An inline request's bytes are readable, and all registered memory is still mapped.
    pub unsafe fn post_send(&mut self, number: usize, request: &Request) -> Result<(), c_int> {
        let pair = &mut self.queue_pairs[number];
        let len = request.local.length;
        let (opcode, bytes) = match request.opcode {
            IBV_WR_SEND | IBV_WR_SEND_WITH_IMM => (IBV_WC_SEND, &mut self.counts.sent_bytes),
            IBV_WR_RDMA_READ if !request.is_inline => {
                (IBV_WC_RDMA_READ, &mut self.counts.read_bytes)
            }
            IBV_WR_RDMA_WRITE | IBV_WR_RDMA_WRITE_WITH_IMM => {
                (IBV_WC_RDMA_WRITE, &mut self.counts.written_bytes)
            }
            _ => return Err(libc::EINVAL),
        };
        if !matches!(pair.state, IBV_QPS_RTS | IBV_QPS_ERR)
            || (request.is_inline && len > pair.capacity.max_inline_data)
        {
            return Err(libc::EINVAL);
        }
        pair.free_send_slots = pair.free_send_slots.checked_sub(1).ok_or(libc::ENOMEM)?;
        pair.unreported += 1;
        *bytes += u64::from(len);
        self.counts.requests += 1;
        self.counts.inline += u64::from(request.is_inline);
        self.counts.signalled += u64::from(request.is_signalled);

        // SAFETY: the same contract.
        let outcome = unsafe { self.execute(number, request) };
        let pair = &mut self.queue_pairs[number];
        if outcome.is_err() {
            pair.state = IBV_QPS_ERR;
        }
        if request.is_signalled || outcome.is_err() {
            let entry = ibv_wc {
                wr_id: request.id,
                status: outcome.err().unwrap_or(IBV_WC_SUCCESS),
                opcode,
                byte_len: len,
                qp_num: number as u32,
                ..Default::default()
            };
            let (queue, slots) = (pair.send_completions, std::mem::take(&mut pair.unreported));
            self.complete(queue, entry, slots);
        }
        Ok(())
    }

    /// # Safety
    /// As for `post_send`.
    unsafe fn execute(&mut self, number: usize, request: &Request) -> Result<(), ibv_wc_status> {
        let pair = &self.queue_pairs[number];
        require(pair.state == IBV_QPS_RTS, IBV_WC_WR_FLUSH_ERR)?;
        let is_ready = |peer: &usize| {
            let state = self.queue_pairs.get(*peer).map(|peer| peer.state);
            matches!(state, Some(IBV_QPS_RTR | IBV_QPS_RTS))
        };
        let peer = pair.peer.filter(is_ready).ok_or(IBV_WC_RETRY_EXC_ERR)?;
        let Request { local, remote, .. } = *request;
        let (local_right, remote_right) = match request.opcode {
            IBV_WR_RDMA_READ => (IBV_ACCESS_LOCAL_WRITE, IBV_ACCESS_REMOTE_READ),
            _ => (0, IBV_ACCESS_REMOTE_WRITE),
        };
        let is_registered = request.is_inline || self.memory.allows(local, local_right);
        require(is_registered, IBV_WC_LOC_PROT_ERR)?;

        let (from, to) = if matches!(request.opcode, IBV_WR_SEND | IBV_WR_SEND_WITH_IMM) {
            (local, self.receive(peer, request, IBV_WC_RECV)?)
        } else {
            let is_allowed = self.memory.allows(remote, remote_right);
            require(is_allowed, IBV_WC_REM_ACCESS_ERR)?;
            if request.opcode == IBV_WR_RDMA_WRITE_WITH_IMM {
                self.receive(peer, request, IBV_WC_RECV_RDMA_WITH_IMM)?;
            }
            match request.opcode {
                IBV_WR_RDMA_READ => (remote, local),
                _ => (local, remote),
            }
        };
        // SAFETY: each range is registered or inline, and at least this long. The lock keeps the
        // receive's completion from being polled before the copy.
        unsafe { ptr::copy(from.addr as _, to.addr as *mut u8, local.length as usize) };
        Ok(())
    }

    /// Completes the next receive of queue pair `number`, and returns its room.
    fn receive(
        &mut self,
        number: usize,
        request: &Request,
        opcode: ibv_wc_opcode,
    ) -> Result<ibv_sge, ibv_wc_status> {
        let pair = &mut self.queue_pairs[number];
        let (id, room) = pair.receives.pop_front().ok_or(IBV_WC_RNR_RETRY_EXC_ERR)?;
        if opcode == IBV_WC_RECV {
            require(request.local.length <= room.length, IBV_WC_REM_INV_REQ_ERR)?;
            let is_writable = self.memory.allows(room, IBV_ACCESS_LOCAL_WRITE);
            require(is_writable, IBV_WC_REM_OP_ERR)?;
        }
        let mut entry = ibv_wc {
            wr_id: id,
            opcode,
            byte_len: request.local.length,
            qp_num: number as u32,
            ..Default::default()
        };
        if request.opcode != IBV_WR_SEND {
            entry.wc_flags = IBV_WC_WITH_IMM;
            entry.__bindgen_anon_1.imm_data = request.immediate;
        }
        let queue = pair.receive_completions;
        self.complete(queue, entry, 0);
        Ok(room)
    }
}

fn require(holds: bool, otherwise: ibv_wc_status) -> Result<(), ibv_wc_status> {
    if holds { Ok(()) } else { Err(otherwise) }
}
