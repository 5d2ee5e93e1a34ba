//! Groups of some of a group's ranks.

use std::collections::HashSet;
use std::sync::atomic::Ordering;

use tensor_transport::Peer;

use crate::collective::{Call, hash};
use crate::{Error, Group, ReduceOp, Result};

impl Group {
    /// Makes a new group of the ranks that give the same `color`, in their present order. Every rank
    /// must call it, and one that gives `None` joins no group.
    ///
    /// The new group shares this one's node and connections, and nothing else. The two can be used
    /// from different threads at once, and a disagreement in one does not end the other.
    ///
    /// # Errors
    /// As [`barrier`](Self::barrier).
    pub fn split(&self, color: Option<u32>) -> Result<Option<Self>> {
        let mut guard = self.guard()?;
        let own = color.map_or(0, |color| u64::from(color) + 1);
        let number = self.0.splits.fetch_add(1, Ordering::Relaxed);
        let id = hash([self.0.id, number, own].map(|part| part as usize));
        let mut colors = vec![0u64; self.size()];
        colors[self.rank()] = own;
        if let Err(error) = guard.combine(Call::SPLIT, &mut colors, ReduceOp::Max) {
            // Other ranks may have got further, and be waiting for this one in the new group.
            if let Ok(communicator) = self.transport().communicator(id, self.members(|_| true)) {
                communicator.abort(Call::SPLIT.name(), &error.to_string());
            }
            return Err(error);
        }
        let members = self.members(|rank| colors[rank] == own);
        let group = color.map(|_| self.child(id, members));
        // Those of another colour may have succeeded, and be waiting in this group's next call.
        (group.transpose()).inspect_err(|error| guard.abort(Call::SPLIT, error))
    }

    /// Makes a new group of `ranks`, in that order. Only they call it, with the same list, and it
    /// needs no order with this group's calls. The new group is like one from [`split`](Self::split).
    ///
    /// # Errors
    /// [`Error::NoSuchRank`], or [`Error::Setting`] if the list has a rank twice or lacks this one.
    /// Otherwise as [`barrier`](Self::barrier), but this group survives.
    pub fn subgroup(&self, ranks: &[usize]) -> Result<Self> {
        let members = ranks
            .iter()
            .map(|&rank| self.peer(rank))
            .collect::<Result<_>>()?;
        let set = HashSet::<_>::from_iter(ranks);
        if set.len() != ranks.len() || !set.contains(&self.rank()) {
            return Err(Error::Setting {
                name: "the ranks of a subgroup",
                value: format!("{ranks:?}"),
                expected: format!("different ranks, with this one, {}", self.rank()),
            });
        }
        let list = hash(ranks.iter().copied());
        let mut made = self.0.subgroups.lock();
        let number = *made.entry(list).and_modify(|it| *it += 1).or_default();
        drop(made);
        self.child(
            hash([self.0.id as usize, list as usize, ranks.len(), number]),
            members,
        )
    }

    fn child(&self, id: u64, members: Vec<Peer>) -> Result<Self> {
        let node = self.transport().with_idle_timeout(self.timeout());
        Self::over(&node, id, members, self.0.host_of[self.rank()])
    }
}
