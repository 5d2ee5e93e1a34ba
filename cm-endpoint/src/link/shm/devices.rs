//! A peer's memory as a device of this process addresses it.

use std::sync::Arc;

use mr_registry::device::{Device, IpcHandle, IpcMapping};
use mr_registry::{DeviceId, Worker};

use super::imports::MappingGuard;
use crate::span::SharedAddress;

/// One of the peer's regions on a device.
pub(super) struct PeerDeviceRegion {
    ipc_handle: IpcHandle,
    pub len: usize,
    /// The devices here that have tried to open it.
    opened: Vec<(DeviceId, Option<SharedAddress>)>,
    notifier: Arc<CloseNotifier>,
}

/// Tells the peer, when it is dropped, that no device here has the region open.
pub(super) struct CloseNotifier {
    pub id: u64,
    pub guard: Arc<MappingGuard>,
}

impl Drop for CloseNotifier {
    fn drop(&mut self) {
        // A forked child must not speak for its parent.
        if !self.guard.made_in.is_inherited() {
            self.guard.closed.lock().push(self.id);
            self.guard.report_closed();
        }
    }
}

/// A peer's region, open on one device. The worker closes it, since that waits for the device.
struct OpenRegion {
    /// In the order in which they must end.
    parts: Option<(Box<dyn IpcMapping>, Arc<CloseNotifier>)>,
    worker: Worker,
}

impl Drop for OpenRegion {
    fn drop(&mut self) {
        self.worker.discard(self.parts.take());
    }
}

impl PeerDeviceRegion {
    pub fn new(ipc_handle: IpcHandle, len: usize, notifier: CloseNotifier) -> Self {
        Self {
            ipc_handle,
            len,
            opened: Vec::new(),
            notifier: Arc::new(notifier),
        }
    }

    pub fn open(&mut self, device: &dyn Device, worker: &Worker) -> Option<SharedAddress> {
        if let Some((_, opened)) = self.opened.iter().find(|(id, _)| *id == device.id()) {
            return opened.clone();
        }
        let opened = device.open(&self.ipc_handle, self.len).inspect_err(|error| {
            tracing::warn!(%error, "cannot open a peer's device memory; staging it, which is slower");
        });
        let opened = opened.ok().map(|opened| {
            let (start, worker) = (opened.as_ptr(), worker.clone());
            let parts = Some((opened, self.notifier.clone()));
            SharedAddress::new(start, Arc::new(OpenRegion { parts, worker }))
        });
        self.opened.push((device.id(), opened.clone()));
        opened
    }
}
