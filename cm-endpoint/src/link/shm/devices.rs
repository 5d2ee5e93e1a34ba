//! A peer's memory as a device of this process addresses it.

use std::sync::Arc;

use mr_registry::DeviceId;
use mr_registry::device::{Device, Opened, Passport};

use super::mapping::Presence;
use crate::Lease;

/// One of the peer's regions on a device.
pub(super) struct PeersRegion {
    passport: Passport,
    pub len: usize,
    /// The devices here that have tried to open it.
    opened: Vec<(DeviceId, Option<Arc<dyn Opened>>)>,
}

impl PeersRegion {
    pub fn new(passport: Passport, len: usize) -> Self {
        Self {
            passport,
            len,
            opened: Vec::new(),
        }
    }

    pub fn open(&mut self, device: &dyn Device) -> Option<Arc<dyn Opened>> {
        if let Some((_, opened)) = self.opened.iter().find(|(id, _)| *id == device.id()) {
            return opened.clone();
        }
        let opened = device.open(&self.passport, self.len).inspect_err(|error| {
            tracing::warn!(%error, "cannot open a peer's device memory; staging it, which is slower");
        });
        let opened = opened.ok().map(Arc::from);
        self.opened.push((device.id(), opened.clone()));
        opened
    }
}

/// A lease that one device can copy to or from.
pub(crate) struct Reach {
    pub start: *mut u8,
    pub(super) lease: Lease,
    pub(super) _memory: Arc<dyn Send + Sync>,
    pub(super) presence: Arc<Presence>,
}

// SAFETY: the address is only handed to a device, and what it points into is shared safely.
unsafe impl Send for Reach {}

impl Reach {
    /// As [`Mapping::is_live`](crate::Mapping::is_live).
    pub fn is_live(&self) -> bool {
        self.presence.board.is_live(&self.lease)
    }
}
