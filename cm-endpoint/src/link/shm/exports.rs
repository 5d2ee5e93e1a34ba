//! This process's regions that the peer has been sent, and how it learns that they are gone.

use std::sync::Arc;
use std::{mem, thread};

use foldhash::HashMap;
use mr_registry::{Region, Watcher, WeakRegion, Worker};
use parking_lot::Mutex;
use verbs_core::ForkEpoch;

use super::post::{Letter, Post};

pub(super) struct Exports {
    /// By id.
    regions: HashMap<u64, WeakRegion>,
    recall: Arc<Recall>,
    worker: Worker,
}

/// Tells the peer of a region's end at once, on whichever thread drops the region.
struct Recall {
    post: Arc<Post>,
    /// A forked child shares the socket, and must not speak for its parent.
    made_in: ForkEpoch,
    /// The chunks of device memory that the peer may have open. A driver must not free one before
    /// the peer has closed it, so the memory waits here from the end of its region.
    open: Mutex<HashMap<u64, Option<Arc<dyn Send + Sync>>>>,
}

impl Recall {
    fn send(&self, id: u64) -> bool {
        self.post.send(&Letter::Forget { id }, None).is_ok()
    }
}

impl Watcher for Recall {
    fn ended(&self, id: u64, memory: &Arc<dyn Send + Sync>) {
        if self.made_in.is_inherited() {
            return;
        }
        if let Some(kept) = self.open.lock().get_mut(&id) {
            *kept = Some(memory.clone());
        }
        // If the socket is full, the next sweep tries again.
        self.send(id);
    }
}

impl Exports {
    pub fn new(post: Arc<Post>, worker: Worker) -> Self {
        let recall = Recall {
            post,
            made_in: ForkEpoch::now(),
            open: Mutex::default(),
        };
        Self {
            regions: HashMap::default(),
            recall: Arc::new(recall),
            worker,
        }
    }

    /// Sends the peer, once, what it needs to reach a region that has a memfd or is on a device.
    #[inline]
    pub fn introduce(&mut self, region: &Region) -> Result<(), Box<dyn std::error::Error>> {
        let (id, len) = (region.id(), region.len() as u64);
        if self.regions.contains_key(&id) {
            return Ok(());
        }
        let letter = match region.device_memory() {
            Some(memory) => Letter::DeviceRegion {
                id,
                len,
                ipc_handle: memory.ipc_handle()?.into(),
            },
            None => Letter::Region { id, len },
        };
        self.recall.post.send(&letter, region.shared_file())?;
        self.regions.insert(id, region.downgrade());
        if region.device().is_some() {
            // The end of a framework's tensor frees nothing. Its allocation stays open until the
            // next sweep, which saves opening it again for the next tensor.
            if !region.is_chunk() {
                return Ok(());
            }
            self.recall.open.lock().insert(id, None);
        }
        region.watch(Arc::<Recall>::downgrade(&self.recall));
        Ok(())
    }

    /// Forgets the regions that have ended. The peer may hear of one twice.
    pub fn sweep(&mut self) {
        (self.regions).retain(|&id, region| region.is_alive() || !self.recall.send(id));
    }

    pub fn closed(&self, id: u64) {
        let kept = self.recall.open.lock().remove(&id);
        if let Some(Some(memory)) = kept {
            self.worker.discard(memory);
        }
    }
}

impl Drop for Exports {
    fn drop(&mut self) {
        if self.recall.made_in.is_inherited() || self.recall.open.lock().is_empty() {
            return;
        }
        // The peer has closed everything once it has finished, which a frozen one may never do.
        let (recall, worker) = (self.recall.clone(), self.worker.clone());
        let thread = thread::Builder::new().name("tensorverbs-ipc".into());
        let waiting = thread.spawn(move || {
            while !recall.post.await_finish(None) {}
            worker.discard(mem::take(&mut *recall.open.lock()));
        });
        if let Err(error) = waiting {
            tracing::warn!(%error, "leaking device memory that a peer may have open");
            mem::forget(self.recall.clone());
        }
    }
}
