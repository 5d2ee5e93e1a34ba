//! A global allocator whose large allocations can be sent without a copy.

mod heap;

use std::alloc::{GlobalAlloc, Layout, System};
use std::ptr;

pub(crate) use self::heap::release_outgrown;
use crate::os::page_size;
use crate::pool::Contents;
use crate::{Pool, PoolStats};

const LEAST_THRESHOLD: usize = 64 << 10;

/// A `#[global_allocator]` that serves large allocations from slabs in
/// [`Registry::global`](crate::Registry::global), and the rest from [`System`].
///
/// Any large `Vec` is then inside a region that peers may read, which is registered when its keys
/// are first asked for. The slabs are private memory, so a forked child gets its own copy. The
/// allocator never logs, panics or calls verbs; what it cannot serve goes to [`System`].
///
/// ```
/// use mr_registry::{PoolAllocator, Registry};
///
/// #[global_allocator]
/// static ALLOCATOR: PoolAllocator = PoolAllocator::new();
///
/// fn main() {
///     let weights = vec![0.5f32; 1 << 20];
///     assert!(Registry::global().find(weights.as_ptr().cast(), 4 << 20).is_some());
/// }
/// ```
#[derive(Debug)]
pub struct PoolAllocator {
    threshold: usize,
}

impl PoolAllocator {
    /// Serves allocations of 256 KiB and more.
    pub const fn new() -> Self {
        Self::with_threshold(256 << 10)
    }

    /// Serves allocations of `bytes` and more. A threshold under 64 KiB counts as 64 KiB.
    pub const fn with_threshold(bytes: usize) -> Self {
        Self {
            threshold: if bytes < LEAST_THRESHOLD {
                LEAST_THRESHOLD
            } else {
                bytes
            },
        }
    }

    /// The use of the slabs, which all `PoolAllocator`s share.
    pub fn stats(&self) -> PoolStats {
        heap::with_pool(Pool::stats).unwrap_or_default()
    }

    /// Deregisters and unmaps the slabs that hold no allocation, and returns their size in bytes.
    pub fn trim(&self) -> usize {
        heap::with_pool(Pool::remove_idle).map_or(0, |released| released.bytes())
    }

    #[inline]
    fn serves(&self, size: usize, align: usize) -> bool {
        size >= self.threshold && align <= page_size()
    }

    #[inline]
    fn pooled(&self, layout: Layout) -> Option<(*mut u8, Contents)> {
        self.serves(layout.size(), layout.align())
            .then(|| heap::allocate(layout.size()))?
    }
}

impl Default for PoolAllocator {
    fn default() -> Self {
        Self::new()
    }
}

// SAFETY: a pooled allocation is a page-aligned `Buffer` of the layout's size, which the heap keeps
// until it is freed. Every other pointer comes from `System` and goes back there.
unsafe impl GlobalAlloc for PoolAllocator {
    #[inline]
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        match self.pooled(layout) {
            Some((ptr, _)) => ptr,
            // SAFETY: the caller's conditions are `System`'s.
            None => unsafe { System.alloc(layout) },
        }
    }

    #[inline]
    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        let Some((ptr, contents)) = self.pooled(layout) else {
            // SAFETY: the caller's conditions are `System`'s.
            return unsafe { System.alloc_zeroed(layout) };
        };
        if contents == Contents::Reused {
            // SAFETY: the block has just been allocated with this size.
            unsafe { ptr.write_bytes(0, layout.size()) };
        }
        ptr
    }

    #[inline]
    unsafe fn dealloc(&self, ptr: *mut u8, layout: Layout) {
        if !(self.serves(layout.size(), layout.align()) && heap::free(ptr)) {
            // SAFETY: the heap does not know the pointer, so it came from `System`.
            unsafe { System.dealloc(ptr, layout) }
        }
    }

    #[inline]
    unsafe fn realloc(&self, ptr: *mut u8, layout: Layout, new_size: usize) -> *mut u8 {
        if !self.serves(layout.size().max(new_size), layout.align()) {
            // SAFETY: an allocation that the pool does not serve came from `System`.
            return unsafe { System.realloc(ptr, layout, new_size) };
        }
        // SAFETY: the caller promises a valid new size. The copy fits both blocks, which are
        // distinct, and the old one is freed only once the new one exists.
        unsafe {
            let moved = self.alloc(Layout::from_size_align_unchecked(new_size, layout.align()));
            if !moved.is_null() {
                ptr::copy_nonoverlapping(ptr, moved, layout.size().min(new_size));
                self.dealloc(ptr, layout);
            }
            moved
        }
    }
}
