//! A growing pool of registrable slabs.

mod best_fit;
mod budget;
mod builder;
mod free_tree;
mod growth;
mod memcheck;
mod slabs;
mod stats;

use std::fmt;
use std::sync::{Arc, Condvar, Mutex};

pub use builder::PoolBuilder;
use builder::SlabKind;
use growth::Growth;
pub(crate) use slabs::{BlockHandle, Released};
use slabs::{BlockShape, SlabTable};
pub use stats::PoolStats;
use verbs_core::ForkEpoch;

use crate::util::lock;
use crate::{Buffer, Error, Region, Registry, Result, Worker};

/// Hands out [`Buffer`]s from large slabs, each of which is registered at most once per protection
/// domain. Clones share one pool.
///
/// A slab is a [shared](crate::Region::shared) region, or one [on a device](PoolBuilder::on_device),
/// with [`RemoteReadWrite`](crate::Access::RemoteReadWrite) access. Once the pool has grown to fit a
/// workload, allocating and freeing make no system call and do not touch the heap. As it grows, it
/// releases the idle slabs that would take it past twice its peak.
#[derive(Clone)]
pub struct Pool(Arc<Inner>);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum PoolRole {
    Buffers,
    /// Serves the global allocator: the slabs are private, and growing neither logs nor calls verbs.
    /// So the slabs that it outgrows are only set aside.
    Allocator,
}

struct Inner {
    settings: PoolBuilder,
    role: PoolRole,
    shared_since: Option<ForkEpoch>,
    table: Arc<Mutex<SlabTable>>,
    /// Tells that a thread has finished making a slab, or has failed to.
    grown: Condvar,
    /// Drops the slabs that a device has allocated or pinned.
    worker: Option<Worker>,
}

/// What a block of host memory holds when it is handed out.
#[derive(PartialEq)]
pub(crate) enum Contents {
    Zeroed,
    Reused,
}

impl Pool {
    /// A pool with the default settings.
    pub fn new() -> Self {
        Self::builder().build()
    }

    /// The default settings, to be changed.
    pub fn builder() -> PoolBuilder {
        PoolBuilder::default()
    }

    pub(crate) fn with_role(settings: PoolBuilder, role: PoolRole) -> Self {
        Self(Arc::new(Inner {
            worker: (!matches!(settings.source, SlabKind::Host)).then(Worker::default),
            settings,
            role,
            shared_since: (role == PoolRole::Buffers).then(ForkEpoch::now),
            table: Arc::default(),
            grown: Condvar::new(),
        }))
    }

    /// Allocates `len` bytes, which hold zeros or whatever an earlier buffer left there.
    ///
    /// The buffer is aligned to 64 bytes, and from 64 KiB up to a page; on a device, to 256 bytes.
    ///
    /// # Errors
    /// [`Error::PoolFull`] or [`Error::OutOfMemory`] for any `len` that cannot be served,
    /// [`Error::Map`] if the system refuses a new slab, and [`Error::Forked`] in a forked child.
    pub fn alloc(&self, len: usize) -> Result<Buffer> {
        Ok(self.take(len)?.0)
    }

    /// Like [`alloc`](Self::alloc), but only from the slabs that exist: `None` if none has the room.
    ///
    /// It makes no system call and never waits for a thread that is growing the pool, so it suits a
    /// caller that must not stall.
    ///
    /// # Errors
    /// [`Error::Forked`] in a forked child.
    #[inline]
    pub fn try_alloc(&self, len: usize) -> Result<Option<Buffer>> {
        let shape = self.0.shape_of(len)?;
        let block = lock(&self.0.table).allocate(shape);
        Ok(block.map(|block| buffer_in(block, len)))
    }

    /// Like [`alloc`](Self::alloc), with every byte 0.
    ///
    /// # Errors
    /// As [`alloc`](Self::alloc).
    pub fn alloc_zeroed(&self, len: usize) -> Result<Buffer> {
        self.take_zeroed(len, Growth::Doubling)
    }

    /// A dedicated allocation: like [`alloc_zeroed`](Self::alloc_zeroed), for one of a few large
    /// buffers that last, such as a model's weights. A slab that is made for it has no room to spare,
    /// and makes no later slab larger.
    ///
    /// # Errors
    /// As [`alloc`](Self::alloc).
    #[doc(alias("alloc_dedicated", "dedicated allocation"))]
    pub fn alloc_lasting(&self, len: usize) -> Result<Buffer> {
        self.take_zeroed(len, Growth::Snug)
    }

    fn take_zeroed(&self, len: usize, growth: Growth) -> Result<Buffer> {
        let (mut buffer, contents) = self.take_growing(len, growth)?;
        match &self.0.settings.source {
            // Even a new slab of a device's may hold anything.
            SlabKind::Device(heap) => heap.zero(&mut buffer)?,
            _ if contents == Contents::Reused => buffer.as_mut_slice()?.fill(0),
            _ => {}
        }
        Ok(buffer)
    }

    #[inline]
    pub(crate) fn take(&self, len: usize) -> Result<(Buffer, Contents)> {
        self.take_growing(len, Growth::Doubling)
    }

    #[inline]
    fn take_growing(&self, len: usize, growth: Growth) -> Result<(Buffer, Contents)> {
        let pool = &*self.0;
        let shape = pool.shape_of(len)?;
        let reused = lock(&pool.table).allocate(shape);
        let (block, contents) = match reused {
            Some(block) => (block, Contents::Reused),
            None => pool.grow(len, shape, growth)?,
        };
        Ok((buffer_in(block, len), contents))
    }

    /// Whether this is a forked child's copy of its parent's pool. It makes no system call.
    #[inline]
    pub fn is_inherited(&self) -> bool {
        self.0.is_inherited()
    }

    /// The registry that lists this pool's slabs.
    pub fn registry(&self) -> &Registry {
        &self.0.settings.registry
    }

    /// Gives up the slabs that hold no buffer, and returns their size in bytes. Each is
    /// deregistered and unmapped once no clone of its region is left. A device's slab is freed once the
    /// peers that had it open have closed it.
    pub fn trim(&self) -> usize {
        self.remove_idle().bytes()
    }

    pub(crate) fn remove_idle(&self) -> Released {
        if self.0.is_inherited() {
            return Released::default();
        }
        let mut table = lock(&self.0.table);
        let mut released = table.remove_idle(|_| true);
        released.append(std::mem::take(&mut table.retired));
        released
    }

    /// Takes those that `choose` picks of the slabs that the allocator's pool has outgrown.
    pub(crate) fn take_retired(&self, choose: impl Fn(&Region) -> bool) -> Released {
        lock(&self.0.table).retired.take(choose)
    }

    /// The pool's use of memory at this moment. In a forked child, the parent's pool is empty.
    pub fn stats(&self) -> PoolStats {
        if self.0.is_inherited() {
            PoolStats::default()
        } else {
            lock(&self.0.table).stats()
        }
    }
}

/// The block must have been allocated for `len` bytes.
#[inline]
fn buffer_in((ptr, handle): (*mut u8, BlockHandle), len: usize) -> Buffer {
    memcheck::allow(ptr.addr(), len);
    // SAFETY: the handle is the sole right to at least `len` initialised bytes at `ptr`.
    unsafe { Buffer::in_block(ptr, len, handle) }
}

impl Inner {
    /// The block that serves `len` bytes, unless this process may not allocate here.
    #[inline]
    fn shape_of(&self, len: usize) -> Result<BlockShape> {
        if self.is_inherited() {
            return Err(Error::Forked);
        }
        Ok(match self.settings.source {
            SlabKind::Device(_) => BlockShape::on_device(len),
            _ => BlockShape::of(len),
        })
    }

    fn is_inherited(&self) -> bool {
        self.shared_since.is_some_and(ForkEpoch::is_inherited)
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        if !self.is_inherited() {
            let released = lock(&self.table).remove_all();
            drop(released);
        }
    }
}

impl Default for Pool {
    fn default() -> Self {
        Self::new()
    }
}

impl fmt::Debug for Pool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Pool").field(&self.stats()).finish()
    }
}
