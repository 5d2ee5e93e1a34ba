//! What each end checks before a request's bytes move.

use super::request::{Fault, total_len};
use super::{Kind, Model, Request, require};
use crate::raw::*;

impl Model {
    pub(super) fn check_here(
        &self,
        key: usize,
        request: &Request,
        local: &[ibv_sge],
    ) -> Result<(), Fault> {
        let pair = &self.pairs[key];
        let limit = self.devices[pair.device].options.max_message_size;
        require(request.len <= limit, Fault::TooLong)?;
        let right = request.local_right();
        let is_registered = |segment| self.regions.allow(pair.domain, segment, right);
        require(
            request.has(IBV_SEND_INLINE) || local.iter().all(is_registered),
            Fault::BadSegment,
        )
    }

    /// `reads` is the number of earlier READs that the peer is still serving.
    pub(super) fn check_at_peer(
        &self,
        key: usize,
        peer: usize,
        request: &Request,
        reads: u8,
    ) -> Result<(), Fault> {
        let (mtu, peer) = (self.pairs[key].settings.mtu, &self.pairs[peer]);
        let right = request.remote_right();
        // Unequal MTUs show only in a message that one end takes for several packets.
        let is_valid = (mtu == peer.settings.mtu || request.len <= mtu.min(peer.settings.mtu))
            && request.len <= self.devices[peer.device].options.max_message_size
            && peer.settings.access & right == right
            && (request.kind != Kind::Read || reads < peer.settings.reads_in);
        require(is_valid, Fault::InvalidRequest)?;
        if request.kind != Kind::Send {
            let is_allowed = self.regions.allow(peer.domain, &request.remote(), right);
            require(is_allowed, Fault::BadRemoteRange)?;
        }
        if request.uses_a_receive() {
            let room = &peer.receives.front().ok_or(Fault::NoReceive)?.room;
            if request.kind == Kind::Send {
                let fits = u64::from(request.len) <= total_len(room);
                require(fits, Fault::ShortReceive)?;
                let is_writable = |it| self.regions.allow(peer.domain, it, IBV_ACCESS_LOCAL_WRITE);
                require(room.iter().all(is_writable), Fault::BadReceive)?;
            }
        }
        Ok(())
    }
}
