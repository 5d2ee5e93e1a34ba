//! The leases that this end has given out.

use std::sync::Arc;

use mr_registry::device::Device;
use slab::Slab;
use verbs_core::ForkEpoch;

use super::generations::{GenerationTable, Words};
use super::{AccessPath, Lease};
use crate::span::SharedAddress;
use crate::{Error, Result, Span};

/// Who hears of a lease's release, and by which token or chunk.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Lender {
    User(u64),
    StagedWrite(usize),
    ChunkServer(usize),
}

/// A lease as its owner keeps it. A revoked one stays until it is released, so that its
/// registration outlives the peer's last READ: a READ that is refused kills the queue pair.
pub(crate) struct LeaseEntry {
    pub lender: Lender,
    pub span: Span,
    writable: bool,
    /// Whether the peer's NIC may write it.
    is_written_by_nic: bool,
    generation: u32,
    revoked: bool,
}

pub(crate) struct LeaseTable<W = SharedAddress> {
    /// Those with a word in the generation table, and those beyond it. One slab would go on handing
    /// out the high slots of a burst, since the last to be freed is the first to be used.
    tables: [Slab<LeaseEntry>; 2],
    generations: Option<GenerationTable<W>>,
    last_generation: u32,
    /// The devices whose memory the peer's NIC may write, each with its number of such leases.
    written_devices: Vec<(Arc<dyn Device>, usize)>,
    made_in: ForkEpoch,
}

impl<W: Words> LeaseTable<W> {
    pub fn new(generations: Option<GenerationTable<W>>) -> Self {
        Self {
            tables: Default::default(),
            generations,
            last_generation: 0,
            written_devices: Vec::new(),
            made_in: ForkEpoch::now(),
        }
    }

    pub fn count(&self) -> usize {
        self.tables.iter().map(Slab::len).sum()
    }

    pub fn has_direct_slot(&self) -> bool {
        self.tables[0].len() < GenerationTable::SLOTS
    }

    pub fn open(&mut self, lender: Lender, span: Span, writable: bool, path: AccessPath) -> Lease {
        self.last_generation = self.last_generation.checked_add(1).unwrap_or(1);
        let (generation, len) = (self.last_generation, span.len() as u64);
        let on_device = span.device().is_some();
        let table = usize::from(!self.has_direct_slot());
        let entry = LeaseEntry {
            is_written_by_nic: writable && matches!(path, AccessPath::Registered(_)),
            lender,
            span,
            writable,
            generation,
            revoked: false,
        };
        self.count_written(&entry, true);
        let slot = table * GenerationTable::SLOTS + self.tables[table].insert(entry);
        self.publish(slot, generation);
        Lease {
            slot: slot as u32,
            generation,
            len,
            writable,
            on_device,
            path,
        }
    }

    /// The table that holds an entry, and its key there.
    fn place(&self, id: u64) -> Option<(usize, usize)> {
        let slot = id as u32 as usize;
        let (table, key) = slot
            .checked_sub(GenerationTable::SLOTS)
            .map_or((0, slot), |key| (1, key));
        (self.tables[table].get(key)?.generation == (id >> 32) as u32).then_some((table, key))
    }

    fn publish(&self, slot: usize, generation: u32) {
        if let Some(generations) = &self.generations {
            generations.set(slot as u32, generation);
        }
    }

    pub fn live(&self, id: u64) -> Option<&LeaseEntry> {
        let (table, key) = self.place(id)?;
        Some(&self.tables[table][key]).filter(|entry| !entry.revoked)
    }

    /// The memory that the peer wants to write, unless its lease has ended.
    pub fn writable(&self, id: u64) -> Result<Option<&Span>> {
        match self.live(id) {
            Some(entry) if !entry.writable => Err(Error::Protocol("it wrote to a read-only lease")),
            entry => Ok(entry.map(|entry| &entry.span)),
        }
    }

    pub fn revoke(&mut self, id: u64) {
        if let Some((table, key)) = self.place(id) {
            self.tables[table][key].revoked = true;
            self.publish(id as u32 as usize, 0);
        }
    }

    pub fn remove(&mut self, id: u64) -> Option<LeaseEntry> {
        let (table, key) = self.place(id)?;
        self.publish(id as u32 as usize, 0);
        let entry = self.tables[table].remove(key);
        self.count_written(&entry, false);
        Some(entry)
    }

    /// Counts a lease as it starts or ends.
    #[inline]
    fn count_written(&mut self, entry: &LeaseEntry, starts: bool) {
        let Some(device) = entry.span.device().filter(|_| entry.is_written_by_nic) else {
            return;
        };
        let counts = &mut self.written_devices;
        match counts.iter().position(|it| it.0.id() == device.id()) {
            None => counts.extend(starts.then(|| (device.clone(), 1))),
            Some(index) if starts => counts[index].1 += 1,
            Some(index) if counts[index].1 > 1 => counts[index].1 -= 1,
            Some(index) => drop(counts.swap_remove(index)),
        }
    }

    /// Any frame from the peer may mean that its writes are over, so they must be visible by then.
    pub fn flush_nic_writes(&self) -> Result<()> {
        Ok((self.written_devices.iter()).try_for_each(|(device, _)| device.flush())?)
    }

    pub fn revoke_all(&mut self) {
        // A forked child shares the generation table, and must not end its parent's leases.
        if !self.made_in.is_inherited() {
            for (slot, _) in &self.tables[0] {
                self.publish(slot, 0);
            }
        }
        self.tables.iter_mut().for_each(Slab::clear);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn leases_are_direct_again_after_a_burst_beyond_the_generation_table() {
        let (mut table, span) = (<LeaseTable>::new(None), Span::foreign(std::ptr::null(), 0));
        let open = |token| table.open(Lender::User(token), span.clone(), false, AccessPath::Served);
        let leases = Vec::from_iter((0..2 * GenerationTable::SLOTS as u64).map(open));
        assert!(!table.has_direct_slot());
        for (token, lease) in (0..).zip(leases) {
            assert_eq!(
                table.remove(lease.id()).map(|it| it.lender),
                Some(Lender::User(token))
            );
            assert!(table.has_direct_slot());
        }
        let lease = table.open(Lender::User(0), span, false, AccessPath::Served);
        assert!((lease.slot as usize) < GenerationTable::SLOTS);
    }
}
