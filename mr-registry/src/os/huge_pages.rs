//! Backing memory with 2 MiB pages.

use super::mapping::{Advice, AlignedMapping};
use super::page_size;

pub(crate) const HUGE_PAGE: usize = 2 << 20;

/// Which pages back a pool's slabs. A slab gets ordinary pages where the choice is not on offer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum HugePages {
    /// Ordinary pages only.
    Off,
    /// Transparent huge pages, which need no set-up.
    #[default]
    Transparent,
    /// The 2 MiB pages that the administrator set aside (`vm.nr_hugepages`), then transparent ones.
    Reserved,
}

/// Gathers a fresh shared mapping into huge pages, and returns the bytes that got them.
///
/// Most systems leave huge pages off for faults on shared memory but grant an explicit collapse,
/// which is also quicker than faulting 512 pages in.
pub(super) fn collapse(mapping: &AlignedMapping) -> usize {
    let collapse_one = |offset| {
        // The kernel will not collapse a range that is wholly absent.
        mapping.advise(offset, page_size(), Advice::PopulateWrite)?;
        mapping.advise(offset, HUGE_PAGE, Advice::Collapse)
    };
    (0..mapping.len() / HUGE_PAGE)
        .take_while(|page| collapse_one(page * HUGE_PAGE).is_ok())
        .count()
        * HUGE_PAGE
}
