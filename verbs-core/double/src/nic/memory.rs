//! Registered memory, and the check of each access to it.

use std::ops::Range;

use slab::Slab;
use verbs_core::raw::ibv_sge;

/// A key's low bits count registrations, so that a stale key does not open its slot's next region.
const SERIAL_BITS: u32 = 8;

struct Region {
    key: u32,
    addresses: Range<u64>,
    access: u32,
}

#[derive(Default)]
pub struct Memory {
    regions: Slab<Region>,
    serial: u8,
}

impl Memory {
    /// Returns the region's key, which is both local and remote.
    pub fn register(&mut self, addresses: Range<u64>, access: u32) -> u32 {
        self.serial = self.serial.wrapping_add(1);
        let key = (self.regions.vacant_key() as u32) << SERIAL_BITS | u32::from(self.serial);
        self.regions.insert(Region {
            key,
            addresses,
            access,
        });
        key
    }

    pub fn deregister(&mut self, key: u32) {
        self.regions.remove((key >> SERIAL_BITS) as usize);
    }

    /// Whether the segment is empty, or lies in its key's region and that has these rights.
    #[inline]
    pub fn allows(&self, segment: ibv_sge, access: u32) -> bool {
        let region = self.regions.get((segment.lkey >> SERIAL_BITS) as usize);
        segment.length == 0
            || region.is_some_and(|region| {
                region.key == segment.lkey
                    && region.access & access == access
                    && region.addresses.contains(&segment.addr)
                    && u64::from(segment.length) <= region.addresses.end - segment.addr
            })
    }
}
