//! A pool's settings.

use std::sync::Arc;

use super::{Pool, PoolRole};
use crate::device::{Device, DeviceHeap};
use crate::os::{HUGE_PAGE, Placement};
use crate::{HugePages, Registry};

/// The settings of a new [`Pool`].
#[derive(Clone, Debug)]
#[must_use]
pub struct PoolBuilder {
    pub(super) max_bytes: usize,
    pub(super) first_slab_size: usize,
    pub(super) slab_size: usize,
    pub(super) placement: Placement,
    pub(super) registry: Registry,
    pub(super) source: SlabKind,
}

/// What slabs are made of.
#[derive(Clone, Debug)]
pub(super) enum SlabKind {
    Host,
    Pinned(Arc<dyn Device>),
    Device(Arc<dyn DeviceHeap>),
}

impl Default for PoolBuilder {
    fn default() -> Self {
        Self {
            max_bytes: usize::MAX,
            first_slab_size: HUGE_PAGE,
            slab_size: 128 << 20,
            placement: Placement::default(),
            registry: Registry::global().clone(),
            source: SlabKind::Host,
        }
    }
}

impl PoolBuilder {
    /// Caps the total size of the slabs. By default only the available memory does.
    pub fn max_bytes(mut self, bytes: usize) -> Self {
        self.max_bytes = bytes;
        self
    }

    /// The size that slabs start at: 2 MiB by default, so that a small job fits the usual
    /// locked-memory limit of 8 MiB.
    pub fn first_slab_size(mut self, bytes: usize) -> Self {
        self.first_slab_size = bytes;
        self
    }

    /// The size that slabs grow to: 128 MiB by default. A larger request gets a slab of its own.
    pub fn slab_size(mut self, bytes: usize) -> Self {
        self.slab_size = bytes;
        self
    }

    /// The registry that lists the slabs: [`Registry::global`] by default.
    pub fn registry(mut self, registry: Registry) -> Self {
        self.registry = registry;
        self
    }

    /// Which pages back the slabs: transparent huge pages by default.
    pub fn huge_pages(mut self, huge_pages: HugePages) -> Self {
        self.placement.huge_pages = huge_pages;
        self
    }

    /// Prefers this node's memory, usually [the NIC's](verbs_core::Device::numa_node). With none, or
    /// with a warning if the kernel refuses, a slab is on the node of the thread that needed it.
    pub fn numa_node(mut self, node: impl Into<Option<u32>>) -> Self {
        self.placement.numa_node = node.into();
        self
    }

    /// Has `device` [pin](Device::pin) each slab once, so that it can copy to and from any buffer.
    pub fn pinned_for(mut self, device: Arc<dyn Device>) -> Self {
        self.source = SlabKind::Pinned(device);
        self
    }

    /// Takes the slabs from a device's memory, to which huge pages and NUMA nodes do not apply.
    pub fn on_device(mut self, heap: Arc<dyn DeviceHeap>) -> Self {
        self.source = SlabKind::Device(heap);
        self
    }

    /// Makes the pool, which has no slab until its first allocation.
    pub fn build(self) -> Pool {
        Pool::with_role(self, PoolRole::Buffers)
    }
}
