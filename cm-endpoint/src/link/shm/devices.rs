//! A peer's memory as a device of this process addresses it.

use std::sync::Arc;

use mr_registry::device::late::DeferredDrop;
use mr_registry::device::{Device, IpcHandle};
use mr_registry::{DeviceId, Worker};

use super::mapping::Presence;
use crate::Lease;

/// One of the peer's regions on a device.
pub(super) struct PeersRegion {
    ipc_handle: IpcHandle,
    pub len: usize,
    /// The devices here that have tried to open it.
    opened: Vec<(DeviceId, Option<Arc<Opened>>)>,
    receipt: Arc<Receipt>,
}

/// Tells the peer, when it is dropped, that no device here has the region open.
pub(super) struct Receipt {
    pub id: u64,
    pub presence: Arc<Presence>,
}

impl Drop for Receipt {
    fn drop(&mut self) {
        // A forked child must not speak for its parent.
        if !self.presence.made_in.is_inherited() {
            self.presence.closed.lock().push(self.id);
            self.presence.report_closed();
        }
    }
}

/// A peer's region, open on one device. The worker closes it, since that waits for the device.
pub(super) struct Opened {
    pub start: usize,
    /// In the order in which they must end.
    parts: Option<(Box<dyn mr_registry::device::IpcMapping>, Arc<Receipt>)>,
    worker: Worker,
}

impl Drop for Opened {
    fn drop(&mut self) {
        self.worker.discard(self.parts.take());
    }
}

impl PeersRegion {
    pub fn new(ipc_handle: IpcHandle, len: usize, receipt: Receipt) -> Self {
        Self {
            ipc_handle,
            len,
            opened: Vec::new(),
            receipt: Arc::new(receipt),
        }
    }

    pub fn open(&mut self, device: &dyn Device, worker: &Worker) -> Option<Arc<Opened>> {
        if let Some((_, opened)) = self.opened.iter().find(|(id, _)| *id == device.id()) {
            return opened.clone();
        }
        let opened = device.open(&self.ipc_handle, self.len).inspect_err(|error| {
            tracing::warn!(%error, "cannot open a peer's device memory; staging it, which is slower");
        });
        let opened = opened.ok().map(|opened| {
            Arc::new(Opened {
                start: opened.as_ptr().expose_provenance(),
                parts: Some((opened, self.receipt.clone())),
                worker: worker.clone(),
            })
        });
        self.opened.push((device.id(), opened.clone()));
        opened
    }
}

/// A lease that one device can copy to or from.
pub(crate) struct Reach {
    pub start: *mut u8,
    pub(super) lease: Lease,
    /// A late copy keeps the memory mapped, and keeps the peer from reusing it.
    pub(super) _memory: DeferredDrop<(Arc<dyn Send + Sync>, Arc<Presence>)>,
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
