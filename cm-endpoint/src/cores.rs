//! The cores that a process may run on.

use rustix::thread::{CpuSet, sched_getaffinity};
use serde::{Deserialize, Serialize};

/// A set of a host's cores. Those whose numbers differ by a multiple of 128 count as one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cores(u128);

impl Cores {
    /// This thread's affinity, or all cores if the system does not tell.
    pub fn allowed() -> Self {
        let Ok(set) = sched_getaffinity(None) else {
            return Self(u128::MAX);
        };
        let cores = (0..CpuSet::MAX_CPU).filter(|&core| set.is_set(core));
        Self(cores.fold(0, |bits, core| bits | 1 << (core % u128::BITS as usize)))
    }

    /// How many there are.
    pub fn count(self) -> usize {
        self.0.count_ones() as usize
    }

    /// Those in either set.
    #[must_use]
    pub fn union(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}
