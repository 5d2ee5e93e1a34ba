//! Taking requests onto a queue pair.

use super::copy::runs;
use super::instant::ShortCut;
use super::request::{Phase, Posted, Receive, Segments, total_len};
use super::{Answer, Kind, Model, Request, require};
use crate::raw::*;
use crate::simulated::Misuse;

impl Model {
    /// Starts a chain of sends.
    #[inline(always)]
    pub fn ring_doorbell(&mut self, key: usize) -> Option<ShortCut> {
        self.devices[self.pairs[key].device].counts.doorbells += 1;
        if !matches!(&self.pairs[key].short_cut, Some(cut) if self.is_fresh(cut)) {
            self.look_for_peer(key);
        }
        self.pairs[key].short_cut
    }

    #[inline(never)]
    fn look_for_peer(&mut self, key: usize) {
        if let Some(peer) = self.answering_peer(key) {
            // The peer answers a packet out of sequence by asking for those that it missed.
            self.pairs[key].retries.stop_awaiting_answer();
            self.pairs[key].short_cut = self.short_cut(key, peer);
        }
    }

    /// # Safety
    /// The segments meet the terms of [`QueuePair::post_send`](crate::QueuePair::post_send).
    #[inline(never)]
    pub unsafe fn post_send(&mut self, key: usize, request: Request, local: &[ibv_sge]) -> Answer {
        let pair = &mut self.pairs[key];
        let may_be_inline =
            request.kind != Kind::Read && request.len <= pair.capacity.max_inline_data;
        let is_valid = matches!(pair.state, IBV_QPS_RTS | IBV_QPS_ERR)
            && local.len() <= pair.capacity.max_send_sge as usize
            && (may_be_inline || !request.has(IBV_SEND_INLINE));
        require(is_valid, libc::EINVAL)?;
        let device = pair.device;
        if !self.devices[device].is_powered {
            return Ok(());
        }
        if pair.taken_send_slots == pair.capacity.max_send_wr {
            self.record(device, Misuse::QueueOverflow);
            return Err(libc::ENOMEM);
        }
        pair.take_send_slot(&request, &mut self.devices[device].counts);
        if pair.unsignalled == pair.capacity.max_send_wr && pair.state == IBV_QPS_RTS {
            self.record(device, Misuse::NothingSignalled);
        }
        self.audit_segments(device, local);
        // SAFETY: the same contract.
        unsafe { self.enqueue(key, request, local) };
        Ok(())
    }

    /// # Safety
    /// An inline request's segments are readable.
    unsafe fn enqueue(&mut self, key: usize, request: Request, local: &[ibv_sge]) {
        let (mut inline, mut kept) = (Vec::new(), Segments::new(local));
        if request.has(IBV_SEND_INLINE) {
            inline = vec![0; request.len as usize];
            kept = Segments::new(&[ibv_sge {
                addr: inline.as_mut_ptr() as u64,
                length: request.len,
                lkey: 0,
            }]);
            // SAFETY: the caller's promise, and the copy is as long as the request.
            runs(local, &kept, 0..request.len).for_each(|run| unsafe { run.copy() });
        }
        let pair = &mut self.pairs[key];
        pair.sends.push_back(Posted {
            request,
            local: kept,
            _inline: inline,
            phase: Phase::Queued,
        });
        if request.kind == Kind::Read && pair.settings.reads_out == 0 {
            let device = pair.device;
            self.record(device, Misuse::NoReadDepth);
        }
        self.wake(key);
    }

    /// # Safety
    /// The segments meet the terms of [`QueuePair::post_receive`](crate::QueuePair::post_receive).
    #[inline(always)]
    pub unsafe fn post_receive(&mut self, key: usize, id: u64, room: &[ibv_sge]) -> Answer {
        let pair = &mut self.pairs[key];
        let is_valid = pair.state != IBV_QPS_RESET
            && room.len() <= pair.capacity.max_recv_sge as usize
            && total_len(room) <= u32::MAX.into();
        require(is_valid, libc::EINVAL)?;
        let device = pair.device;
        if !self.devices[device].is_powered {
            return Ok(());
        }
        if pair.taken_receive_slots == pair.capacity.max_recv_wr {
            self.record(device, Misuse::QueueOverflow);
            return Err(libc::ENOMEM);
        }
        pair.taken_receive_slots += 1;
        pair.receives.push_back(Receive {
            id,
            room: Segments::new(room),
        });
        if pair.state == IBV_QPS_ERR {
            self.wake(key);
        }
        self.audit_segments(device, room);
        Ok(())
    }

    #[inline(always)]
    fn audit_segments(&mut self, device: usize, list: &[ibv_sge]) {
        if list.iter().any(|segment| segment.length == 0) {
            self.record(device, Misuse::EmptySegment);
        }
    }
}
