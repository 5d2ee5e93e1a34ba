//! The instant pace's short cut for the usual request, which benchmarks of the host pay for.
//!
//! It takes only what would surely succeed. All else is queued and stepped, as at any pace.

use std::ptr;

use super::{Kind, Model, Request};
use crate::raw::*;

/// What stays true of a queue pair while the fabric sees nothing but short cuts.
#[derive(Clone, Copy)]
pub struct ShortCut {
    /// The model's count of changes when it was made.
    changes: u64,
    peer: usize,
    peers_domain: usize,
    longest: u32,
    /// The kinds of remote access that both queue pairs allow.
    rights: u32,
}

impl Model {
    /// Makes every short cut stale.
    #[inline]
    pub fn note_change(&mut self) {
        self.changes += 1;
    }

    pub(super) fn short_cut(&self, key: usize, peer: usize) -> Option<ShortCut> {
        let (near, far) = (&self.pairs[key], &self.pairs[peer]);
        let limit = |device: usize| self.devices[device].options.max_message_size;
        let mut rights = far.settings.access;
        if near.settings.reads_out.min(far.settings.reads_in) == 0 {
            rights &= !IBV_ACCESS_REMOTE_READ;
        }
        let is_usual = self.is_instant
            && near.state == IBV_QPS_RTS
            && near.sends.is_empty()
            && near.capacity.max_send_sge > 0
            && near.settings.mtu == far.settings.mtu;
        is_usual.then_some(ShortCut {
            changes: self.changes,
            peer,
            peers_domain: far.domain,
            longest: limit(near.device).min(limit(far.device)),
            rights,
        })
    }

    #[inline(always)]
    pub(super) fn is_fresh(&self, cut: &ShortCut) -> bool {
        cut.changes == self.changes
    }

    /// Carries out a request of one segment or none, or changes nothing and returns `false`.
    ///
    /// # Safety
    /// As for `post_send`.
    #[inline(always)]
    pub unsafe fn post_at_once(
        &mut self,
        key: usize,
        cut: &ShortCut,
        request: &Request,
        local: Option<&ibv_sge>,
    ) -> bool {
        let local = match local {
            None => &ibv_sge::default(),
            Some(segment) if segment.length > 0 => segment,
            Some(_) => return false,
        };
        let Some(far) = self.far_end(cut, request) else {
            return false;
        };
        let (pair, is_read) = (&mut self.pairs[key], request.kind == Kind::Read);
        let is_usable = match request.has(IBV_SEND_INLINE) {
            true => !is_read && request.len <= pair.capacity.max_inline_data,
            false => self
                .regions
                .allow(pair.domain, local, request.local_right()),
        };
        // The last slot is left to the path that audits it.
        let has_room = pair.taken_send_slots + 1 < pair.capacity.max_send_wr;
        if !is_usable || !has_room || request.len > cut.longest {
            return false;
        }
        pair.take_send_slot(request, &mut self.devices[pair.device].counts);
        let (from, to) = if is_read {
            (far, local.addr)
        } else {
            (local.addr, far)
        };
        // SAFETY: the caller vouches for the near end. The far one has just been checked against a
        // writable registration, which its memory must outlast.
        unsafe { ptr::copy(from as *const u8, to as *mut u8, request.len as usize) };
        self.deliver(cut.peer, request);
        self.report_send(key, request, IBV_WC_SUCCESS);
        true
    }

    /// The address in the peer's memory, if the request may use it.
    #[inline(always)]
    fn far_end(&self, cut: &ShortCut, request: &Request) -> Option<u64> {
        let (mut far, mut right) = (request.remote(), request.remote_right());
        if !self.is_fresh(cut) || cut.rights & right != right {
            return None;
        }
        // The owner of read-only memory may revoke it and unmap it under a reader, as pinning makes
        // that harmless on hardware. Only the slow way survives it.
        right |= IBV_ACCESS_LOCAL_WRITE;
        if request.uses_a_receive() {
            let receive = self.pairs[cut.peer].receives.front()?;
            match (request.kind, &*receive.room) {
                (Kind::Send, &[room]) => far = room,
                (Kind::Send, _) => return None,
                _ => {}
            }
        }
        (request.len <= far.length && self.regions.allow(cut.peers_domain, &far, right))
            .then_some(far.addr)
    }
}
