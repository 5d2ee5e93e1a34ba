//! Protection domains, registered memory, and the check of each access to it.

use std::ops::Range;

use slab::Slab;

use super::{Answer, Model, copy, require};
use crate::raw::*;
use crate::simulated::{Call, Misuse};

/// A key's low bits count registrations, so that a stale key does not open its slot's next region.
const SERIAL_BITS: u32 = 12;
/// The top bit tells a remote key from a local one.
pub const MAX_REGIONS: usize = 1 << (31 - SERIAL_BITS);

/// Turns a local key into the remote one, and back. Some hardware keeps them apart.
pub fn remote_key(key: u32) -> u32 {
    key ^ 1 << 31
}

struct Region {
    key: u32,
    domain: usize,
    addresses: Range<u64>,
    access: u32,
}

#[derive(Default)]
pub struct Regions {
    table: Slab<Region>,
    serial: u32,
}

impl Regions {
    pub fn domains(&self) -> impl Iterator<Item = usize> {
        self.table.iter().map(|(_, region)| region.domain)
    }

    /// Whether the segment is empty, or lies in its key's region and that has these rights.
    #[inline(always)]
    pub fn allow(&self, domain: usize, segment: &ibv_sge, access: u32) -> bool {
        let Some(region) = self.table.get((segment.lkey >> SERIAL_BITS) as usize) else {
            return segment.length == 0;
        };
        let is_allowed = region.key == segment.lkey
            && region.domain == domain
            && region.access & access == access
            && region.addresses.contains(&segment.addr)
            && u64::from(segment.length) <= region.addresses.end - segment.addr;
        is_allowed || segment.length == 0
    }

    pub fn is_relaxed(&self, key: u32) -> bool {
        let region = self.table.get((key >> SERIAL_BITS) as usize);
        region.is_some_and(|region| region.access & IBV_ACCESS_RELAXED_ORDERING != 0)
    }
}

impl Model {
    pub fn create_domain(&mut self, context: usize) -> usize {
        self.domains.insert(context)
    }

    pub fn destroy_domain(&mut self, domain: usize) -> Answer {
        let is_used = self.regions.domains().any(|it| it == domain)
            || self.pairs.iter().any(|(_, it)| it.domain == domain);
        self.refuse_if_used(self.domains[domain], is_used)?;
        self.domains.remove(domain);
        Ok(())
    }

    /// Returns the region's local key.
    pub fn register(&mut self, domain: usize, start: u64, len: u64, access: u32) -> Answer<u32> {
        let device = &mut self.devices[self.contexts[self.domains[domain]].device];
        let has = |right: u32| access & right != 0;
        require(
            has(IBV_ACCESS_LOCAL_WRITE) || !has(IBV_ACCESS_REMOTE_WRITE),
            libc::EINVAL,
        )?;
        let end = start.checked_add(len).ok_or(libc::EINVAL)?;
        device.attempt(Call::Register, libc::ENOMEM)?;
        let room = device.options.max_registered_bytes - device.registered_bytes;
        let regions = &mut self.regions;
        require(
            len <= room && regions.table.len() < MAX_REGIONS,
            libc::ENOMEM,
        )?;
        require(copy::is_mapped(start, len), libc::EFAULT)?;

        device.registered_bytes += len;
        device.counts.registrations += 1;
        device.counts.relaxed_registrations += u64::from(has(IBV_ACCESS_RELAXED_ORDERING));
        // Never zero, which is the likeliest wrong key.
        regions.serial = regions.serial % ((1 << SERIAL_BITS) - 1) + 1;
        let key = (regions.table.vacant_key() as u32) << SERIAL_BITS | regions.serial;
        regions.table.insert(Region {
            key,
            domain,
            addresses: start..end,
            access,
        });
        Ok(key)
    }

    pub fn deregister(&mut self, key: u32) {
        let region = self.regions.table.remove((key >> SERIAL_BITS) as usize);
        let device = self.contexts[self.domains[region.domain]].device;
        self.land_writes(device);
        self.devices[device].registered_bytes -= region.addresses.end - region.addresses.start;
        let mut pairs = self.pairs.iter().map(|(_, pair)| pair);
        if pairs.any(|pair| pair.domain == region.domain && pair.uses(key)) {
            self.record(device, Misuse::DeregisteredInUse);
        }
    }
}
