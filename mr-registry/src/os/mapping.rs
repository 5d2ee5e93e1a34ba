//! An owned, aligned, read-write mapping.

use std::os::fd::BorrowedFd;
use std::ptr;

use rustix::io::{Errno, Result};
use rustix::mm::{self, MapFlags, ProtFlags};

use super::{HUGE_PAGE, page_size};

const READ_WRITE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

/// `memmap2` cannot choose a mapping's alignment, and huge pages need one.
pub(super) struct Mapping {
    ptr: *mut u8,
    len: usize,
}

// SAFETY: a mapping belongs to the process, not to a thread, and only hands out raw pointers.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    /// Maps `len` bytes, a whole number of pages, of `file` or else of private zeroed memory.
    pub(super) fn new(len: usize, file: Option<BorrowedFd<'_>>) -> Result<Self> {
        let mapping = Self::reserve(len)?;
        let at = mapping.ptr.cast();
        // SAFETY: the fixed mapping replaces only the reservation, which nothing refers to.
        unsafe {
            match file {
                Some(file) => mm::mmap(
                    at,
                    len,
                    READ_WRITE,
                    MapFlags::SHARED | MapFlags::FIXED,
                    file,
                    0,
                ),
                None => {
                    mm::mmap_anonymous(at, len, READ_WRITE, MapFlags::PRIVATE | MapFlags::FIXED)
                }
            }
        }?;
        Ok(mapping)
    }

    /// Claims inaccessible address space, on a huge-page boundary if a huge page would fit.
    fn reserve(len: usize) -> Result<Self> {
        let align = if len >= HUGE_PAGE {
            HUGE_PAGE
        } else {
            page_size()
        };
        let padded = len.checked_add(align - page_size()).ok_or(Errno::NOMEM)?;
        // SAFETY: the kernel chooses an unused address.
        let base = unsafe {
            mm::mmap_anonymous(
                ptr::null_mut(),
                padded,
                ProtFlags::empty(),
                MapFlags::PRIVATE,
            )
        }?
        .cast::<u8>();
        let head = base.addr().next_multiple_of(align) - base.addr();
        let ptr = base.wrapping_add(head);
        drop(Self {
            ptr: base,
            len: head,
        });
        drop(Self {
            ptr: ptr.wrapping_add(len),
            len: padded - head - len,
        });
        Ok(Self { ptr, len })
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

impl Drop for Mapping {
    fn drop(&mut self) {
        if self.len > 0 {
            // SAFETY: the range is ours alone. If the call fails, it merely stays mapped.
            let _ = unsafe { mm::munmap(self.ptr.cast(), self.len) };
        }
    }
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
