//! A rank that runs out of something says which limit it met, and works again once there is more.

mod descriptors;
mod memory;
pub mod release;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

pub use self::memory::assert_survives;

/// `None` stands for all that this process may have.
fn set_limit(resource: Resource, limit: Option<u64>) {
    let maximum = getrlimit(resource).maximum;
    let current = limit.or(maximum);
    setrlimit(resource, Rlimit { current, maximum }).unwrap();
}
