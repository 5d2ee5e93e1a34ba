//! The keys by which every rail reaches local memory.

use mr_registry::{Access, MemoryKeys, Region};

use super::RdmaLink;
use crate::lease::{MAX_RAILS, RailAddress};
use crate::{Purpose, Registration, Span};

/// Foreign memory of this size is registered for the one call. Less is staged through frames.
const WORTH_REGISTERING: usize = 256 * 1024;
/// Pinning this much takes about a millisecond.
const SLOW_TO_REGISTER: usize = 8 << 20;

/// What a region must allow.
#[derive(Clone, Copy)]
struct AccessNeed {
    access: Access,
    writable: bool,
    bytes: usize,
}

impl AccessNeed {
    fn of(span: &Span, purpose: Purpose) -> Self {
        let (access, writable, bytes) = match purpose {
            Purpose::Lease(true) => (Access::RemoteReadWrite, true, span.len()),
            Purpose::Lease(false) => (Access::RemoteRead, false, span.len()),
            Purpose::Read(bytes) => (Access::Local, true, bytes),
            Purpose::Write(bytes) => (Access::Local, false, bytes),
        };
        Self {
            access,
            writable,
            bytes,
        }
    }

    fn is_met_by(self, region: &Region) -> bool {
        let access = region.access();
        (!self.writable || region.is_writable())
            && (self.access == Access::Local
                || self.access == access
                || access == Access::RemoteReadWrite)
    }

    fn is_worth_a_region(self, span: &Span) -> bool {
        self.bytes >= WORTH_REGISTERING.max(span.len() / 4) && span.device().is_none()
    }

    /// A region for this one use of memory that lacks a suitable one, if the bytes are worth it.
    fn new_region(self, span: &Span) -> Option<Region> {
        // SAFETY: whoever lent the span or started the transfer vouches for the memory. After a
        // revocation the registration may outlast it, but it only pins pages that the peer may
        // read, and whose bytes the peer then discards.
        self.is_worth_a_region(span).then(|| unsafe {
            Region::from_raw(span.as_ptr(), span.len(), self.access, self.writable)
        })
    }
}

impl RdmaLink {
    fn keys(
        &self,
        region: &Region,
        pick: fn(MemoryKeys) -> u32,
    ) -> mr_registry::Result<[u32; MAX_RAILS]> {
        let mut keys = [0; MAX_RAILS];
        for (key, rail) in keys.iter_mut().zip(&self.rails) {
            *key = pick(region.keys(&rail.nic.domain)?);
        }
        Ok(keys)
    }

    /// Where the peer reads this end's status page.
    pub(super) fn status_page_address(&self) -> mr_registry::Result<RailAddress> {
        let region = &self.status_page.region;
        let (address, keys) = (region.as_ptr() as u64, self.keys(region, MemoryKeys::rkey)?);
        Ok(RailAddress { address, keys })
    }

    /// The keys for `span` on every rail, or `None` if it must be staged.
    pub(super) fn register(
        &mut self,
        span: &mut Span,
        purpose: Purpose,
    ) -> Option<[u32; MAX_RAILS]> {
        let need = AccessNeed::of(span, purpose);
        let pick = match need.access {
            Access::Local => MemoryKeys::lkey,
            _ => MemoryKeys::rkey,
        };
        let keys = match span.region().filter(|region| need.is_met_by(region)) {
            Some(region) => self.keys(region, pick),
            None => {
                let region = need.new_region(span)?;
                self.stats.registrations += 1;
                (self.keys(&region, pick)).inspect(|_| span.set_region(region))
            }
        };
        keys.inspect_err(|error| {
            if !std::mem::replace(&mut self.has_warned_of_staging, true) {
                tracing::warn!(%error, "cannot register memory; staging it, which is slower");
            }
        })
        .ok()
    }

    /// Once registering has failed, it is likely to fail again, and that takes no time.
    pub(super) fn lacks_long_registration(&self, span: &Span, purpose: Purpose) -> bool {
        let need = AccessNeed::of(span, purpose);
        let lacks =
            |region: &Region| (self.rails.iter()).any(|it| !region.is_registered(&it.nic.domain));
        match span.region().filter(|region| need.is_met_by(region)) {
            _ if self.has_warned_of_staging => false,
            Some(region) => region.len() >= SLOW_TO_REGISTER && lacks(region),
            None => span.len() >= SLOW_TO_REGISTER && need.is_worth_a_region(span),
        }
    }

    pub(super) fn plan_registration(
        &mut self,
        span: &Span,
        purpose: Purpose,
    ) -> Option<Registration> {
        let need = AccessNeed::of(span, purpose);
        let region = match span.region().filter(|region| need.is_met_by(region)) {
            Some(region) => region.clone(),
            None => need
                .new_region(span)
                .inspect(|_| self.stats.registrations += 1)?,
        };
        Some(Registration {
            span: span.clone(),
            region,
            domains: Vec::from_iter(self.rails.iter().map(|rail| rail.nic.domain.clone())),
        })
    }
}
