//! Finding regions, by address and by name.

mod adopt;
mod hooks;
mod index;
mod intervals;
mod names;
mod seal;

use std::collections::{BTreeMap, HashMap};
use std::fmt;
use std::sync::{Arc, LazyLock, Mutex};

use verbs_core::ProtectionDomain;

use index::Index;
pub(crate) use index::Listing;

use crate::util::lock;
use crate::{Error, MemoryKeys, Region, Result, Subregion};

/// An index of regions by address and by name. Clones share one registry.
///
/// It lists the slabs of its [pools](crate::PoolBuilder::registry), the values that it has
/// [adopted](Self::adopt), and the chunks that an allocator has [announced](Self::on_alloc).
#[derive(Clone, Default)]
pub struct Registry(Arc<Inner>);

#[derive(Default)]
struct Inner {
    index: Arc<Index>,
    names: Mutex<HashMap<String, Subregion>>,
    chunks: Mutex<BTreeMap<usize, Region>>,
    domain: Option<ProtectionDomain>,
}

/// A snapshot of what a [`Registry`] lists.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct RegistryStats {
    /// The regions that can be found by address.
    pub regions: usize,
    /// Their total size.
    pub bytes: usize,
    /// The total size of those that are registered with a device, and so pinned.
    pub registered_bytes: usize,
    /// The names.
    pub names: usize,
}

impl Registry {
    /// An empty registry, whose regions register with any protection domain on demand.
    pub fn new() -> Self {
        Self::default()
    }

    /// An empty registry that gives out [keys](Self::keys) in `pd`. It registers memory there as
    /// soon as it is named or announced, so that a failure shows at that call.
    pub fn with_domain(pd: &ProtectionDomain) -> Self {
        Self(Arc::new(Inner {
            domain: Some(pd.clone()),
            ..Inner::default()
        }))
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
        self.0.index.find(ptr.addr(), len)
    }

    /// Finds a range's region, and returns its keys in the registry's [own](Self::with_domain)
    /// protection domain. They are valid for as long as the region is.
    ///
    /// # Errors
    /// [`Error::NoDomain`] if the registry has none, and [`Error::UnknownRange`] if no one region
    /// holds the range. Otherwise as [`Region::keys`].
    pub fn keys(&self, ptr: *const u8, len: usize) -> Result<MemoryKeys> {
        let pd = self.0.domain.as_ref().ok_or(Error::NoDomain)?;
        self.find(ptr, len)
            .ok_or(Error::UnknownRange {
                address: ptr.addr(),
                len,
            })?
            .keys(pd)
    }

    /// Counts what the registry lists, in time proportional to that.
    pub fn stats(&self) -> RegistryStats {
        let mut stats = RegistryStats {
            names: lock(&self.0.names).len(),
            ..Default::default()
        };
        self.0.index.for_each(|region| {
            stats.regions += 1;
            stats.bytes += region.len();
            stats.registered_bytes += if region.is_pinned() { region.len() } else { 0 };
        });
        stats
    }

    pub(crate) fn enter(&self, region: &Region) {
        region.listing().get_or_init(|| self.0.index.insert(region));
    }

    fn register_in_own_domain(&self, region: &Region) -> Result<()> {
        self.0
            .domain
            .as_ref()
            .map_or(Ok(()), |pd| region.keys(pd).map(drop))
    }
}

impl fmt::Debug for Registry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Registry").finish_non_exhaustive()
    }
}
