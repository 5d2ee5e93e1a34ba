//! A region's registrations, one per protection domain.

use std::sync::{Mutex, OnceLock};
use std::{fmt, iter};

use verbs_core::{AccessFlags, MemoryRegion, ProtectionDomain};

use crate::util::lock;
use crate::{Region, Result};

/// A region's keys in one protection domain. They are valid for as long as the region lives.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct MemoryKeys {
    lkey: u32,
    rkey: u32,
}

impl MemoryKeys {
    /// The key for local work requests.
    #[inline]
    pub fn lkey(self) -> u32 {
        self.lkey
    }

    /// The key that gives a peer the region's [`Access`](crate::Access) to all of it.
    #[inline]
    pub fn rkey(self) -> u32 {
        self.rkey
    }

    #[inline]
    fn of(memory: &MemoryRegion) -> Self {
        Self {
            lkey: memory.lkey(),
            rkey: memory.rkey(),
        }
    }
}

// The rkey is a capability, so it stays out of logs.
impl fmt::Debug for MemoryKeys {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("MemoryKeys").finish_non_exhaustive()
    }
}

/// A list that only grows, so that readers need no lock. It is as long as the host has NICs.
#[derive(Default)]
pub(super) struct Registrations {
    first: NextNode,
    registering: Mutex<()>,
}

type NextNode = OnceLock<Box<RegistrationNode>>;

struct RegistrationNode {
    memory: MemoryRegion,
    next: NextNode,
}

impl Registrations {
    #[inline]
    fn iter(&self) -> impl Iterator<Item = &RegistrationNode> {
        iter::successors(self.first.get(), |entry| entry.next.get()).map(Box::as_ref)
    }

    pub(super) fn is_empty(&self) -> bool {
        self.first.get().is_none()
    }

    #[inline]
    pub(super) fn get(&self, pd: &ProtectionDomain) -> Option<MemoryKeys> {
        let entry = self
            .iter()
            .find(|entry| entry.memory.protection_domain() == pd)?;
        Some(MemoryKeys::of(&entry.memory))
    }

    /// `region` must be the one that holds this list.
    #[cold]
    pub(super) fn register(&self, region: &Region, pd: &ProtectionDomain) -> Result<MemoryKeys> {
        if region.is_empty() {
            return Ok(MemoryKeys { lkey: 0, rkey: 0 });
        }
        crate::allocator::release_outgrown();
        let _registering = lock(&self.registering);
        if let Some(keys) = self.get(pd) {
            return Ok(keys);
        }
        let mut flags = AccessFlags::RELAXED_ORDERING;
        flags.set(AccessFlags::LOCAL_WRITE, region.is_writable());
        flags.set(
            AccessFlags::REMOTE_READ,
            region.access().allows_remote_read(),
        );
        flags.set(
            AccessFlags::REMOTE_WRITE,
            region.access().allows_remote_write(),
        );
        // SAFETY: the region deregisters before it releases its memory, and leaks it if that fails.
        // For memory that it does not own, the caller of `from_raw` answers for that case.
        // The device writes only for a work request that carries these keys, and whoever posts one
        // or gives a peer the rkey answers for the references to the bytes that it covers.
        let on_host = || unsafe { pd.register_raw(region.as_ptr(), region.len(), flags) };
        let memory = match region.device_memory() {
            Some(memory) => memory.register(pd, flags)?,
            None => on_host()?,
        };
        tracing::debug!(region = region.id(), len = region.len(), ?pd, "registered");

        let end = self.iter().last().map_or(&self.first, |last| &last.next);
        let entry = end.get_or_init(|| {
            Box::new(RegistrationNode {
                memory,
                next: NextNode::new(),
            })
        });
        Ok(MemoryKeys::of(&entry.memory))
    }

    /// Returns whether every registration has ended.
    pub(super) fn deregister_all(&mut self) -> bool {
        let mut all_ended = true;
        while let Some(entry) = self.first.take() {
            self.first = entry.next;
            all_ended &= entry.memory.deregister();
        }
        all_ended
    }
}
