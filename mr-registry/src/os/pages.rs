//! Fresh zeroed pages, private or in a sealed memfd.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::fs::{self, FallocateFlags, MemfdFlags, SealFlags};
use rustix::io::Errno;
use verbs_core::ForkEpoch;

use super::mapping::{Advice, AlignedMapping, STEP};
use super::{HUGE_PAGE, HugePages, huge_pages, numa, page_size};
use crate::{Error, Result, limits};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Sharing {
    /// Anonymous memory, committed as it is touched. A forked child gets a copy.
    Private,
    /// A memfd that other processes can map, committed at once so that no access raises SIGBUS.
    Shared,
}

/// Wishes about physical memory. One that cannot be met is not an error.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Placement {
    pub(crate) huge_pages: HugePages,
    pub(crate) numa_node: Option<u32>,
}

/// What became of a [`Placement`].
#[derive(Debug, Default)]
pub(crate) struct Placed {
    /// The bytes known to be on huge pages.
    pub(crate) huge_bytes: usize,
    /// The kernel's answer, if a node was asked for.
    pub(crate) numa: Option<io::Result<()>>,
}

pub(crate) struct Pages {
    mapping: AlignedMapping,
    file: Option<OwnedFd>,
    shared_since: Option<ForkEpoch>,
}

impl Pages {
    /// Maps at least `len` bytes, and at least one page.
    pub(crate) fn new(
        len: usize,
        sharing: Sharing,
        placement: Placement,
    ) -> Result<(Self, Placed)> {
        let len = len
            .max(1)
            .checked_next_multiple_of(page_size())
            .unwrap_or(usize::MAX);
        let wants_reserved = placement.huge_pages == HugePages::Reserved
            && sharing == Sharing::Shared
            && len.is_multiple_of(HUGE_PAGE);
        if wants_reserved && let Ok(reserved) = Self::reserved(len, placement) {
            return Ok(reserved);
        }

        let pages = match sharing {
            Sharing::Private => Self::map(len, None)?,
            Sharing::Shared => Self::map(len, Some(sealed_memfd(len, MemfdFlags::empty())?))?,
        };
        let mut placed = pages.place_on(placement.numa_node);
        // A kernel without transparent huge pages refuses either advice, and that is the answer.
        if placement.huge_pages == HugePages::Off {
            let _ = pages.mapping.advise(0, len, Advice::NoHugePage);
        } else if pages.mapping.advise(0, len, Advice::HugePage).is_ok() && pages.file.is_some() {
            placed.huge_bytes = huge_pages::collapse(&pages.mapping);
        }
        pages.commit()?;
        Ok((pages, placed))
    }

    fn reserved(len: usize, placement: Placement) -> Result<(Self, Placed)> {
        let file = sealed_memfd(len, MemfdFlags::HUGETLB | MemfdFlags::HUGE_2MB)?;
        let pages = Self::map(len, Some(file))?;
        let placed = Placed {
            huge_bytes: len,
            ..pages.place_on(placement.numa_node)
        };
        pages.commit()?;
        Ok((pages, placed))
    }

    fn map(len: usize, file: Option<OwnedFd>) -> Result<Self> {
        let mapping = AlignedMapping::new(len, file.as_ref().map(AsFd::as_fd))
            .map_err(Error::mapping("mmap", len))?;
        let shared_since = file.as_ref().map(|_| ForkEpoch::now());
        Ok(Self {
            mapping,
            file,
            shared_since,
        })
    }

    /// Whether this is a forked child, whose parent uses the same pages.
    #[inline]
    pub(crate) fn is_inherited(&self) -> bool {
        self.shared_since.is_some_and(ForkEpoch::is_inherited)
    }

    fn place_on(&self, node: Option<u32>) -> Placed {
        Placed {
            huge_bytes: 0,
            numa: node.map(|node| numa::prefer(&self.mapping, node)),
        }
    }

    /// Gives a memfd all its pages now, while a shortage can still be reported as an error.
    fn commit(&self) -> Result<()> {
        let Some(file) = &self.file else {
            return Ok(());
        };
        let len = self.mapping.len();
        match self.fault_in() {
            Ok(()) => Ok(()),
            // The kernel is too old for the advice, or cannot say what was short.
            Err(_) => allocate_file(file, len).map_err(Error::mapping("fallocate", len)),
        }
    }

    /// Commits private pages, where the kernel can, so that they count as used from now on.
    pub(crate) fn populate(&self) {
        let _ = self.fault_in();
    }

    fn fault_in(&self) -> rustix::io::Result<()> {
        let (mapping, len) = (&self.mapping, self.mapping.len());
        let step = |offset| mapping.advise(offset, STEP.min(len - offset), Advice::PopulateWrite);
        (0..len).step_by(STEP).try_for_each(step)
    }

    pub(crate) fn as_ptr(&self) -> *mut u8 {
        self.mapping.as_ptr()
    }

    pub(crate) fn file(&self) -> Option<BorrowedFd<'_>> {
        self.file.as_ref().map(AsFd::as_fd)
    }
}

fn sealed_memfd(len: usize, flags: MemfdFlags) -> Result<OwnedFd> {
    let flags = flags | MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
    let file =
        fs::memfd_create(c"mr-registry", flags).map_err(Error::mapping("memfd_create", len))?;
    limits::set_file_len(&file, len).map_err(Error::mapping("ftruncate", len))?;
    fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)
        .map_err(Error::mapping("fcntl(F_ADD_SEALS)", len))?;
    Ok(file)
}

/// A signal undoes a whole `fallocate`, so the steps shrink until one fits between two signals.
fn allocate_file(file: &OwnedFd, len: usize) -> rustix::io::Result<()> {
    let (mut done, mut step) = (0, HUGE_PAGE);
    while done < len {
        let part = step.min(len - done);
        match fs::fallocate(file, FallocateFlags::empty(), done as u64, part as u64) {
            Ok(()) => done += part,
            Err(Errno::INTR) => step = (step / 2).max(page_size()),
            Err(error) => return Err(error),
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_fallback_for_old_kernels_commits_the_whole_file() {
        let len = 2 * HUGE_PAGE + page_size();
        let file = sealed_memfd(len, MemfdFlags::empty()).unwrap();
        let committed = || fs::fstat(&file).unwrap().st_blocks as usize * 512;
        assert_eq!(committed(), 0);
        allocate_file(&file, len).unwrap();
        assert!(committed() >= len);
    }
}
