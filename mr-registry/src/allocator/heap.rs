//! The allocator's state, behind one lock that survives re-entry and `fork`.
//!
//! The pool's own tables come from the global allocator too. A thread that holds the lock is
//! refused here and so gets system memory, and nothing else is allocated or freed under the lock.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::mem::ManuallyDrop;
use std::sync::{Mutex, MutexGuard, Once};

use crate::pool::{Contents, PoolRole};
use crate::util::lock;
use crate::{Buffer, Pool, Region};

struct Heap {
    pool: Option<Pool>,
    live: BTreeMap<usize, Buffer>,
}

static HEAP: Mutex<Heap> = Mutex::new(Heap {
    pool: None,
    live: BTreeMap::new(),
});

/// Runs at the allocator's first use.
static WATCH_FORKS: Once = Once::new();

// Neither has a destructor, so both still work while a thread is exiting.
thread_local! {
    static HOLDS_LOCK: Cell<bool> = const { Cell::new(false) };
    static HELD_ACROSS_FORK: Cell<Option<ManuallyDrop<MutexGuard<'static, Heap>>>> =
        const { Cell::new(None) };
}

impl Heap {
    fn pool(&mut self) -> &Pool {
        self.pool
            .get_or_insert_with(|| Pool::with_role(Pool::builder(), PoolRole::Allocator))
    }
}

pub(super) fn allocate(len: usize) -> Option<(*mut u8, Contents)> {
    let (block, outgrown) = with_heap(|heap| {
        let block = heap.pool().take(len).ok().map(|(mut buffer, contents)| {
            let ptr = buffer.as_mut_ptr();
            heap.live.insert(ptr.addr(), buffer);
            (ptr, contents)
        });
        let outgrown = (heap.pool()).take_retired(Region::is_unshared_and_unregistered);
        (block, outgrown)
    })?;
    // Unmapping is slow, so it comes after the lock.
    drop(outgrown);
    block
}

/// Deregisters and unmaps the slabs that the allocator has outgrown, which it may not do itself.
/// Every registration calls this, so registered slabs cannot pile up.
pub(crate) fn release_outgrown() {
    if WATCH_FORKS.is_completed() {
        drop(with_pool(|pool| pool.take_retired(|_| true)));
    }
}

/// Frees `ptr` if it came from [`allocate`], and returns whether it did.
pub(super) fn free(ptr: *mut u8) -> bool {
    with_heap(|heap| heap.live.remove(&ptr.addr()).is_some()).unwrap_or(false)
}

pub(super) fn with_pool<T>(action: impl FnOnce(&Pool) -> T) -> Option<T> {
    with_heap(|heap| action(heap.pool()))
}

/// `None` if this thread is already inside.
fn with_heap<T>(action: impl FnOnce(&mut Heap) -> T) -> Option<T> {
    if HOLDS_LOCK.replace(true) {
        return None;
    }
    WATCH_FORKS.call_once(|| {
        // SAFETY: the handlers only take and release a futex lock, which a forked child may do.
        unsafe { libc::pthread_atfork(Some(before_fork), Some(after_fork), Some(after_fork)) };
    });
    let result = action(&mut lock(&HEAP));
    HOLDS_LOCK.set(false);
    Some(result)
}

/// Keeps other threads out during `fork`, or the child could inherit a lock that nobody will release.
extern "C" fn before_fork() {
    HELD_ACROSS_FORK.set(Some(ManuallyDrop::new(lock(&HEAP))));
}

extern "C" fn after_fork() {
    drop(HELD_ACROSS_FORK.take().map(ManuallyDrop::into_inner));
}
