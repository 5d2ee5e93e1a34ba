//! An owned, aligned, read-write mapping.

use std::os::fd::BorrowedFd;
use std::ptr;

use rustix::io::{Errno, Result};
use rustix::mm::{self, MapFlags, ProtFlags};

use super::{HUGE_PAGE, page_size};

const READ_WRITE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);
/// Another thread may take a place first. After so many, the mapping does without its alignment.
const ATTEMPTS: usize = 16;
/// While a call works on a mapping, no other thread can map memory, and so `malloc` may block. A
/// call therefore takes only so much.
pub(super) const STEP: usize = 4 * HUGE_PAGE;

/// `memmap2` cannot choose a mapping's alignment, and huge pages need one.
pub(super) struct AlignedMapping {
    ptr: *mut u8,
    len: usize,
    /// A mere reservation has no pages to unmap.
    is_accessible: bool,
}

// SAFETY: a mapping belongs to the process, not to a thread, and only hands out raw pointers.
unsafe impl Send for AlignedMapping {}
// SAFETY: as above.
unsafe impl Sync for AlignedMapping {}

impl AlignedMapping {
    /// Maps `len` bytes, a whole number of pages, of `file` or else of private zeroed memory. They
    /// start on a huge-page boundary if a huge page would fit.
    ///
    /// The place is only suggested. `MAP_FIXED` over a reservation would secure it, but when that
    /// fails the reservation may be gone, and its addresses may already be another thread's.
    pub(super) fn new(len: usize, file: Option<BorrowedFd<'_>>) -> Result<Self> {
        if len >= HUGE_PAGE {
            for _ in 0..ATTEMPTS {
                let mapping = Self::near(free_boundary(len)?, len, READ_WRITE, file)?;
                if mapping.ptr.addr().is_multiple_of(HUGE_PAGE) {
                    return Ok(mapping);
                }
            }
        }
        Self::near(0, len, READ_WRITE, file)
    }

    fn near(
        address: usize,
        len: usize,
        access: ProtFlags,
        file: Option<BorrowedFd<'_>>,
    ) -> Result<Self> {
        let hint = ptr::without_provenance_mut(address);
        // SAFETY: without `MAP_FIXED`, the kernel takes only addresses that are unused.
        let start = unsafe {
            match file {
                Some(file) => mm::mmap(hint, len, access, MapFlags::SHARED, file, 0),
                None => mm::mmap_anonymous(hint, len, access, MapFlags::PRIVATE),
            }
        }?;
        Ok(Self {
            ptr: start.cast(),
            len,
            is_accessible: !access.is_empty(),
        })
    }

    pub(super) fn as_ptr(&self) -> *mut u8 {
        self.ptr
    }

    pub(super) fn len(&self) -> usize {
        self.len
    }

    /// Gives `advice` about the `len` bytes at `offset`.
    pub(super) fn advise(&self, offset: usize, len: usize, advice: Advice) -> Result<()> {
        if offset.checked_add(len).is_none_or(|end| end > self.len) {
            return Err(Errno::INVAL);
        }
        // SAFETY: the range is inside this mapping, and no `Advice` changes what it holds.
        let status = unsafe { libc::madvise(self.ptr.add(offset).cast(), len, advice as i32) };
        match status {
            0 => Ok(()),
            _ => Err(Errno::from_io_error(&std::io::Error::last_os_error()).unwrap_or(Errno::IO)),
        }
    }
}

impl Drop for AlignedMapping {
    fn drop(&mut self) {
        let step = if self.is_accessible { STEP } else { self.len };
        for offset in (0..self.len).step_by(step) {
            // SAFETY: the range is ours alone. If the call fails, it merely stays mapped.
            let _ = unsafe { mm::munmap(self.ptr.add(offset).cast(), step.min(self.len - offset)) };
        }
    }
}

/// A huge-page boundary from which `len` bytes were unused a moment ago.
fn free_boundary(len: usize) -> Result<usize> {
    let padded = (len.checked_add(HUGE_PAGE - page_size())).ok_or(Errno::NOMEM)?;
    let room = AlignedMapping::near(0, padded, ProtFlags::empty(), None)?;
    Ok(room.ptr.addr().next_multiple_of(HUGE_PAGE))
}

/// The `madvise` requests in use. Not every C library defines the newer numbers.
#[derive(Clone, Copy)]
pub(super) enum Advice {
    HugePage = 14,
    NoHugePage = 15,
    /// Linux 5.14 and later.
    PopulateWrite = 23,
    /// Linux 6.1 and later.
    Collapse = 25,
}

#[cfg(test)]
mod tests {
    use std::fs::File;
    use std::os::fd::AsFd;
    use std::thread;

    use rustix::fs::{MemfdFlags, memfd_create};

    use super::*;

    #[test]
    fn a_refused_mapping_unmaps_nothing_of_another_threads() {
        // Linux looks for huge pages only after it has cleared the addresses that were asked for.
        let flags = MemfdFlags::CLOEXEC | MemfdFlags::HUGETLB | MemfdFlags::HUGE_2MB;
        let file = memfd_create(c"refused", flags).map(File::from);
        let file = file.unwrap_or_else(|_| File::open("/dev/null").unwrap());
        let is_mapped = |it: &AlignedMapping| {
            // SAFETY: the call fails if the range is not mapped, and otherwise does nothing.
            unsafe { mm::msync(it.ptr.cast(), it.len, mm::MsyncFlags::ASYNC) }.is_ok()
        };
        thread::scope(|scope| {
            let refused = scope.spawn(|| {
                (0..20_000).all(|_| AlignedMapping::new(1 << 40, Some(file.as_fd())).is_err())
            });
            while !refused.is_finished() {
                let mappings = [(); 4].map(|()| AlignedMapping::new(1 << 27, None).unwrap());
                assert!(mappings.iter().all(is_mapped));
            }
            assert!(refused.join().unwrap());
        });
    }
}
