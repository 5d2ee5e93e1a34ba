//! Hooks a framework's own allocator, so that all it carves from a chunk shares one registration,
//! and no chunk is given back while a transfer still uses it.

use std::alloc::{self, Layout};
use std::sync::atomic::{AtomicBool, AtomicPtr, Ordering};

use mr_registry::{Access, Registry, Result};

const CHUNK: Layout = Layout::new::<[u64; 1 << 17]>();

static WAS_RELEASED: AtomicBool = AtomicBool::new(false);

/// Stands in for the framework's allocator: one chunk, handed out from front to back.
struct Arena {
    chunk: *mut u8,
    used: usize,
}

impl Arena {
    fn new() -> Result<Self> {
        // SAFETY: the layout is not empty.
        let chunk = unsafe { alloc::alloc_zeroed(CHUNK) };
        if chunk.is_null() {
            alloc::handle_alloc_error(CHUNK);
        }
        let arena = Self { chunk, used: 0 };
        // SAFETY: the chunk is freed only once its region has ended, and peers may only read it.
        unsafe { Registry::global().on_alloc(chunk, CHUNK.size(), Access::RemoteRead) }?;
        Ok(arena)
    }

    fn allocate(&mut self, len: usize) -> *mut u8 {
        assert!(len <= CHUNK.size() - self.used, "the arena is full");
        self.used += len;
        self.chunk.wrapping_add(self.used - len)
    }
}

impl Drop for Arena {
    fn drop(&mut self) {
        // Unlike a plain pointer, this may go to the thread that ends the last transfer.
        let chunk = AtomicPtr::new(self.chunk);
        // It fails only for a chunk that was never listed, which it releases all the same.
        _ = Registry::global().on_free_then(self.chunk, move || {
            // SAFETY: it was allocated with this layout, and nothing uses it any more.
            unsafe { alloc::dealloc(chunk.into_inner(), CHUNK) };
            WAS_RELEASED.store(true, Ordering::Relaxed);
        });
    }
}

fn main() -> Result<()> {
    let mut arena = Arena::new()?;
    let (weights, biases) = (arena.allocate(4096), arena.allocate(256));

    // A transport looks up the memory that it is given, and asks the region for a NIC's keys.
    let find = |start, len| Registry::global().find(start, len);
    let in_transfer = find(weights, 4096).expect("the chunk is listed");
    assert_eq!(find(biases, 256).map(|it| it.id()), Some(in_transfer.id()));
    println!("both allocations are in {in_transfer:?}");

    drop(arena);
    assert!(find(weights, 4096).is_none());
    assert!(!WAS_RELEASED.load(Ordering::Relaxed));
    println!("the allocator has freed the chunk, which stays for the transfer");

    drop(in_transfer);
    assert!(WAS_RELEASED.load(Ordering::Relaxed));
    println!("the transfer has ended, and the chunk is back with the system");
    Ok(())
}

#[test]
fn the_chunk_outlasts_its_transfer() -> Result<()> {
    main()
}
