//! The device's state and behaviour, apart from the C interface.

mod completions;
mod execute;
mod memory;
mod queue_pair;

use std::sync::LazyLock;

use parking_lot::{Mutex, MutexGuard};
use slab::Slab;

pub use self::completions::{Channel, CompletionQueue};
pub use self::execute::Request;
pub use self::memory::Memory;
pub use self::queue_pair::QueuePair;
use crate::Counts;

pub const INLINE_BYTES: u32 = 256;
/// That of ConnectX NICs.
pub const READ_DEPTH: u8 = 16;

/// Each object's key in its table is the handle or number in its C struct.
#[derive(Default)]
pub struct Nic {
    pub memory: Memory,
    pub channels: Slab<Channel>,
    pub completion_queues: Slab<CompletionQueue>,
    pub queue_pairs: Slab<QueuePair>,
    pub counts: Counts,
}

/// The one device of the process. Real providers also take a lock to post and to poll.
pub fn lock() -> MutexGuard<'static, Nic> {
    static NIC: LazyLock<Mutex<Nic>> = LazyLock::new(Mutex::default);
    NIC.lock()
}
