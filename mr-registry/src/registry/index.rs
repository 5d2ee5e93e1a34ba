//! The index by address, published as snapshots so that nobody takes a lock.

use std::sync::Arc;

use arc_swap::ArcSwap;

use super::intervals::{Intervals, Key};
use crate::{Region, WeakRegion};

/// The entries are weak so that an old snapshot in a reader's hands delays no deregistration.
#[derive(Default)]
pub(super) struct Index(ArcSwap<Intervals<WeakRegion>>);

impl Index {
    pub(super) fn find(&self, start: usize, len: usize) -> Option<Region> {
        self.0
            .load()
            .find_map(start, start.checked_add(len)?, WeakRegion::upgrade)
    }

    pub(super) fn for_each(&self, mut visit: impl FnMut(&Region)) {
        self.0
            .load_full()
            .for_each(&mut |entry| entry.upgrade().iter().for_each(&mut visit));
    }

    pub(super) fn insert(self: &Arc<Self>, region: &Region) -> Listing {
        let key = Key {
            start: region.as_ptr().addr(),
            id: region.id(),
        };
        let end = key.start.saturating_add(region.len());
        self.0
            .rcu(|intervals| intervals.with(key, end, region.downgrade()));
        Listing {
            index: Arc::clone(self),
            key,
        }
    }
}

/// A region's entry in an index. Dropping it removes the entry.
pub(crate) struct Listing {
    index: Arc<Index>,
    key: Key,
}

impl Listing {
    pub(crate) fn remove(&self) {
        self.index.0.rcu(|intervals| intervals.without(self.key));
    }
}

impl Drop for Listing {
    fn drop(&mut self) {
        self.remove();
    }
}
