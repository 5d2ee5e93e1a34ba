//! A range of memory that registers itself with protection domains on demand.

mod access;
mod backing;
mod registrations;

use std::fmt;
use std::mem;
use std::os::fd::BorrowedFd;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, OnceLock, PoisonError, Weak};

use verbs_core::ProtectionDomain;

pub use access::{Access, Location};
pub(crate) use backing::{Backing, Owner, Release};
pub use registrations::MemoryKeys;
use registrations::Registrations;

use crate::device::late::{self, DeferredDrop};
use crate::device::{Device, DeviceMemory};
use crate::os::{self, Pages, Placement, Sharing};
use crate::registry::Listing;
use crate::util::lock;
use crate::{Error, Result};

/// A range of memory, and its registration with each protection domain that has asked for it.
///
/// Clones share one region. When the last one drops, the memory is deregistered and then released.
/// A device or a peer may be writing to a region, so it gives out raw pointers and never slices.
#[derive(Clone)]
pub struct Region(Arc<Inner>);

struct Inner {
    id: u64,
    ptr: *mut u8,
    len: usize,
    access: Access,
    writable: bool,
    registrations: Registrations,
    listing: OnceLock<Listing>,
    is_chunk: AtomicBool,
    watchers: Mutex<Vec<Weak<dyn Watcher>>>,
    backing: Backing,
}

/// Hears of the end of the regions that it [watches](Region::watch).
pub trait Watcher: Send + Sync {
    /// Runs on the thread that dropped the region, and must not block. The region's memory stays
    /// allocated for as long as a clone of `memory` lives.
    fn ended(&self, id: u64, memory: &Arc<dyn Send + Sync>);
}

// SAFETY: the pointer is only handed out, never dereferenced, and the other fields are thread-safe.
unsafe impl Send for Inner {}
// SAFETY: as above.
unsafe impl Sync for Inner {}

/// Refuses a request that would otherwise call in the out-of-memory killer.
pub(crate) fn check_available(requested: usize) -> Result<()> {
    // The check reads several files, which would dwarf the cost of a small mapping.
    match (requested > os::HUGE_PAGE).then(os::available_memory) {
        Some(available) if requested > available => Err(Error::OutOfMemory {
            requested,
            available,
        }),
        _ => Ok(()),
    }
}

impl Region {
    /// Allocates zeroed, page-aligned memory that only this process can map.
    ///
    /// # Errors
    /// [`Error::OutOfMemory`] or [`Error::Map`] if the system cannot supply the memory.
    pub fn private(len: usize, access: Access) -> Result<Self> {
        Self::allocate(len, access, Sharing::Private)
    }

    /// Allocates zeroed, page-aligned memory in a [file](Self::shared_file) that other processes can map.
    ///
    /// # Errors
    /// [`Error::OutOfMemory`] or [`Error::Map`] if the system cannot supply the memory or the file.
    pub fn shared(len: usize, access: Access) -> Result<Self> {
        Self::allocate(len, access, Sharing::Shared)
    }

    fn allocate(len: usize, access: Access, sharing: Sharing) -> Result<Self> {
        check_available(len)?;
        let (pages, _) = Pages::new(len, sharing, Placement::default())?;
        Ok(Self::new(
            pages.as_ptr(),
            len,
            access,
            true,
            Backing::Pages(pages),
        ))
    }

    /// Wraps memory that something else owns. The region is in no [`Registry`](crate::Registry).
    ///
    /// Nobody can write to memory that is not `writable`, so [`Access::RemoteReadWrite`] then
    /// becomes [`Access::RemoteRead`].
    ///
    /// # Safety
    ///
    /// Until the last clone drops, the range must stay allocated and readable, and writable if
    /// `writable` is set. The caller must keep whatever devices and peers do with the region's keys
    /// from conflicting with references to the memory. If a device refuses to deregister it, which
    /// is only logged, those keys outlive the region: a caller that must know uses
    /// [`Registry::on_alloc`](crate::Registry::on_alloc) instead.
    pub unsafe fn from_raw(ptr: *mut u8, len: usize, access: Access, writable: bool) -> Self {
        Self::new(ptr, len, access, writable, Backing::default())
    }

    /// Wraps writable memory on a device. The region is in no [`Registry`](crate::Registry).
    ///
    /// # Safety
    ///
    /// The range is that of `memory`, and stays allocated until that is dropped.
    pub unsafe fn on_device(
        ptr: *mut u8,
        len: usize,
        access: Access,
        memory: Box<dyn DeviceMemory>,
    ) -> Self {
        Self::new(
            ptr,
            len,
            access,
            true,
            Backing::Device(memory, Default::default()),
        )
    }

    /// `backing`, or else the caller, keeps the range valid.
    pub(crate) fn new(
        ptr: *mut u8,
        len: usize,
        access: Access,
        writable: bool,
        backing: Backing,
    ) -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(1);
        Self(Arc::new(Inner {
            id: NEXT_ID.fetch_add(1, Ordering::Relaxed),
            ptr,
            len,
            access: if writable {
                access
            } else {
                access.without_writes()
            },
            writable,
            registrations: Registrations::default(),
            listing: OnceLock::new(),
            is_chunk: AtomicBool::new(false),
            watchers: Mutex::default(),
            backing,
        }))
    }

    /// A number that is never 0 and that no other region of this process ever has.
    #[inline]
    pub fn id(&self) -> u64 {
        self.0.id
    }

    /// The first byte's address, which is also its address for remote access.
    #[inline]
    pub fn as_ptr(&self) -> *mut u8 {
        self.0.ptr
    }

    /// The length in bytes.
    #[inline]
    pub fn len(&self) -> usize {
        self.0.len
    }

    /// Whether the length is 0.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.len == 0
    }

    /// Whether all of the `len` bytes at `ptr` are inside the region.
    #[inline]
    pub fn contains(&self, ptr: *const u8, len: usize) -> bool {
        let offset = ptr.addr().checked_sub(self.0.ptr.addr());
        offset
            .and_then(|offset| offset.checked_add(len))
            .is_some_and(|end| end <= self.0.len)
    }

    /// Where the memory is.
    #[inline]
    pub fn location(&self) -> Location {
        self.device()
            .map_or(Location::Host, |device| Location::Device(device.id()))
    }

    /// The device whose memory this is, unless it is the host's.
    #[inline]
    pub fn device(&self) -> Option<&Arc<dyn Device>> {
        self.device_memory().map(DeviceMemory::device)
    }

    /// The allocation under a region on a device.
    #[inline]
    pub fn device_memory(&self) -> Option<&dyn DeviceMemory> {
        match &self.0.backing {
            Backing::Device(memory, _) => Some(&**memory),
            _ => None,
        }
    }

    /// What a peer that holds the rkey may do.
    #[inline]
    pub fn access(&self) -> Access {
        self.0.access
    }

    /// Whether this process and its devices may write to the memory.
    #[inline]
    pub fn is_writable(&self) -> bool {
        self.0.writable
    }

    /// Whether this process may make slices of the memory.
    ///
    /// # Errors
    /// [`Error::Forked`] in a forked child, if its parent can still write the same pages.
    /// [`Error::OnDevice`] for a device's memory, and [`Error::Late`] for pinned memory while work
    /// that has timed out may still write it.
    #[inline]
    pub fn check_host_access(&self) -> Result<()> {
        match &self.0.backing {
            Backing::Pages(pages) | Backing::Pinned(_, pages) if pages.is_inherited() => {
                Err(Error::Forked)
            }
            Backing::Pinned(..) => late::check(),
            Backing::Device(memory, _) => Err(Error::OnDevice(memory.device().id())),
            _ => Ok(()),
        }
    }

    /// The memfd that holds the memory, if there is one. Its size is sealed, and its offset 0 is
    /// [`as_ptr`](Self::as_ptr).
    ///
    /// Like a remote key, it reaches the bytes whoever has borrowed them. It is for passing to a
    /// trusted peer: writing to it here is as unsound as writing to `/proc/self/mem`.
    pub fn shared_file(&self) -> Option<BorrowedFd<'_>> {
        self.0.backing.file()
    }

    /// The region's keys in `pd`.
    ///
    /// The first call for a domain registers the memory, once however many threads race, and keeps
    /// the domain alive for as long as the region. Later calls take no lock and do not allocate.
    /// After a failure, the next call tries again. An empty region is never registered, since
    /// nothing can be accessed through it: both its keys are 0.
    ///
    /// # Errors
    /// [`Error::Register`] if the device refuses, as when `ulimit -l` is too low, and
    /// [`Error::Unreachable`] for a GPU's memory that this NIC cannot reach.
    #[inline]
    pub fn keys(&self, pd: &ProtectionDomain) -> Result<MemoryKeys> {
        match self.0.registrations.get(pd) {
            Some(keys) => Ok(keys),
            None => self.0.registrations.register(self, pd),
        }
    }

    /// Whether [`keys`](Self::keys) has already registered the memory in `pd`.
    #[inline]
    pub fn is_registered(&self, pd: &ProtectionDomain) -> bool {
        self.0.registrations.get(pd).is_some()
    }

    /// A handle that tells whether the region still exists, and does not keep it alive.
    pub fn downgrade(&self) -> WeakRegion {
        WeakRegion(Arc::downgrade(&self.0))
    }

    /// Tells `watcher` when the region ends, unless the watcher ends first.
    pub fn watch(&self, watcher: Weak<dyn Watcher>) {
        let mut watchers = lock(&self.0.watchers);
        watchers.retain(|watcher| watcher.strong_count() > 0);
        watchers.push(watcher);
    }

    /// Whether it is a whole allocation that an allocator has announced, and not a part of one.
    pub fn is_chunk(&self) -> bool {
        self.0.is_chunk.load(Ordering::Relaxed)
    }

    /// Whether it is a pool's slab or an announced chunk, and so serves many buffers in turn.
    pub fn is_pooled(&self) -> bool {
        self.is_chunk() || matches!(self.0.backing, Backing::Pages(_) | Backing::Pinned(..))
    }

    pub(crate) fn mark_as_chunk(&self) {
        self.0.is_chunk.store(true, Ordering::Relaxed);
    }

    /// Where the region's entry in an index is kept, so that the two end together.
    pub(crate) fn listing(&self) -> &OnceLock<Listing> {
        &self.0.listing
    }

    pub(crate) fn backing(&self) -> &Backing {
        &self.0.backing
    }

    /// Whether the memory is registered in any protection domain.
    pub(crate) fn is_pinned(&self) -> bool {
        !self.0.registrations.is_empty()
    }

    /// Ends the region and returns the `T` that backs it, or else a region over the same memory.
    pub(crate) fn into_owner<T: Send + 'static>(self) -> Result<T, Self> {
        if !self.0.backing.holds::<T>() {
            return Err(self);
        }
        let mut inner = Arc::try_unwrap(self.0).map_err(Self)?;
        // If deregistration failed, the memory has been leaked and so stays valid.
        inner.retire().and_then(Backing::into_owner).ok_or_else(|| {
            Self::new(
                inner.ptr,
                inner.len,
                inner.access,
                inner.writable,
                Backing::default(),
            )
        })
    }

    #[inline]
    pub(crate) fn is_within_reach_of_device(&self) -> bool {
        matches!(self.0.backing, Backing::Device(..) | Backing::Pinned(..))
    }

    /// Whether dropping this handle would release the memory without a call to verbs.
    pub(crate) fn is_unshared_and_unregistered(&self) -> bool {
        Arc::strong_count(&self.0) == 1 && !self.is_pinned()
    }
}

impl Inner {
    fn watchers(&mut self) -> &mut Vec<Weak<dyn Watcher>> {
        (self.watchers.get_mut()).unwrap_or_else(PoisonError::into_inner)
    }

    /// Ends every way to reach the memory, and returns what keeps it allocated.
    fn retire(&mut self) -> Option<Backing> {
        self.listing.take();
        // Not even a panic frees it while it is registered.
        let backing = mem::ManuallyDrop::new(mem::take(&mut self.backing));
        if self.registrations.deregister_all() {
            return Some(mem::ManuallyDrop::into_inner(backing));
        }
        tracing::warn!(
            region = self.id,
            len = self.len,
            "leaking memory that is still registered"
        );
        None
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        let Some(backing) = self.retire() else { return };
        let memory: Arc<dyn Send + Sync> = match backing {
            Backing::Device(..) => Arc::new(DeferredDrop::new(backing)),
            _ if self.watchers().is_empty() => return,
            _ => Arc::new(backing),
        };
        for watcher in mem::take(self.watchers()).iter().filter_map(Weak::upgrade) {
            watcher.ended(self.id, &memory);
        }
    }
}

impl fmt::Debug for Region {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Region")
            .field("id", &self.0.id)
            .field("ptr", &self.0.ptr)
            .field("len", &self.0.len)
            .field("access", &self.0.access)
            .field("writable", &self.0.writable)
            .finish_non_exhaustive()
    }
}

/// Watches a [`Region`] without keeping it alive.
#[derive(Clone, Debug)]
pub struct WeakRegion(Weak<Inner>);

impl WeakRegion {
    /// Whether any clone of the region is left. Once false, it stays false.
    pub fn is_alive(&self) -> bool {
        self.0.strong_count() > 0
    }

    pub(crate) fn upgrade(&self) -> Option<Region> {
        self.0.upgrade().map(Region)
    }
}
