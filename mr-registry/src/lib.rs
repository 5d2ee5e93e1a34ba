#![doc = include_str!("../README.md")]

mod allocator;
mod buffer;
pub mod device;
mod device_id;
mod error;
mod fence;
mod limits;
mod os;
mod pool;
mod quarantine;
mod region;
mod registry;
mod subregion;
mod util;
mod worker;

pub use allocator::PoolAllocator;
pub use buffer::Buffer;
pub use device_id::DeviceId;
pub use error::{Error, Result};
pub use fence::{DEFAULT_TIMEOUT, Fence};
// The wording of messages is shared with the crates above, and is no promise.
#[doc(hidden)]
pub use limits::remedy;
pub use os::HugePages;
pub use pool::{Pool, PoolBuilder, PoolStats};
pub use quarantine::Quarantine;
pub use region::{Access, Location, MemoryKeys, Region, Watcher, WeakRegion};
pub use registry::{Registry, RegistryStats};
pub use subregion::Subregion;
pub use verbs_core;
pub use worker::Worker;
