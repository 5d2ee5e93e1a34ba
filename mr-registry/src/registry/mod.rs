//! Finding regions.

mod index;
mod intervals;

use std::fmt;
use std::sync::{Arc, LazyLock};

use index::Index;
pub(crate) use index::Listing;

use crate::Region;

/// An index of regions by address. Clones share one index.
///
/// A registry does not keep a region alive: the entry goes when the region does.
#[derive(Clone, Default)]
pub struct Registry {
    index: Arc<Index>,
}

impl Registry {
    /// An empty registry.
    pub fn new() -> Self {
        Self::default()
    }

    /// The registry of the whole process, which pools use unless they are given another.
    pub fn global() -> &'static Self {
        static GLOBAL: LazyLock<Registry> = LazyLock::new(Registry::new);
        &GLOBAL
    }

    /// The region that contains all of the `len` bytes at `ptr`. Takes no lock.
    ///
    /// Where several do, this is the one that starts last, and of those the newest.
    pub fn find(&self, ptr: *const u8, len: usize) -> Option<Region> {
        self.index.find(ptr.addr(), len)
    }

    pub(crate) fn enter(&self, region: &Region) {
        region.listing().get_or_init(|| self.index.insert(region));
    }
}

impl fmt::Debug for Registry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Registry").finish_non_exhaustive()
    }
}
