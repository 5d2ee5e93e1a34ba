//! Moving bytes between lists of segments: the only place where the model touches memory.

use std::ffi::c_void;
use std::ops::Range;
use std::{io, ptr};

use crate::raw::ibv_sge;

/// Bytes that are contiguous at both ends.
pub struct Run {
    from: u64,
    to: u64,
    len: usize,
}

/// The runs that carry `part` of a message from one list to the other. Both must cover it.
pub fn runs(from: &[ibv_sge], to: &[ibv_sge], mut part: Range<u32>) -> impl Iterator<Item = Run> {
    std::iter::from_fn(move || {
        if part.is_empty() {
            return None;
        }
        let ((from, left), (to, room)) = (locate(from, part.start)?, locate(to, part.start)?);
        let len = left.min(room).min(part.end - part.start);
        part.start += len;
        let len = len as usize;
        Some(Run { from, to, len })
    })
}

/// The address of a message's byte, and how many bytes of its segment start there.
fn locate(list: &[ibv_sge], mut offset: u32) -> Option<(u64, u32)> {
    for segment in list {
        if offset < segment.length {
            let address = segment.addr.wrapping_add(offset.into());
            return Some((address, segment.length - offset));
        }
        offset -= segment.length;
    }
    None
}

impl Run {
    /// # Safety
    /// The source is readable, and the destination is the device's to write.
    pub unsafe fn copy(&self) {
        // SAFETY: the caller's promise.
        unsafe { ptr::copy(self.from as *const u8, self.to as *mut u8, self.len) };
    }

    /// Copies through the kernel, and says whether both ends were there. A real registration pins
    /// its pages, so a real device does not crash on memory that has been unmapped.
    ///
    /// # Safety
    /// Whatever is mapped at the destination is the device's to write.
    pub unsafe fn copy_if_mapped(&self) -> bool {
        let [from, to] = [self.from, self.to].map(|address| libc::iovec {
            iov_base: address as *mut c_void,
            iov_len: self.len,
        });
        // SAFETY: the kernel checks both ranges, and the caller vouches for the destination. The
        // id comes straight from the kernel, as a test may have replaced `getpid`.
        let copied = unsafe {
            let process = libc::syscall(libc::SYS_getpid) as libc::pid_t;
            libc::process_vm_readv(process, &to, 1, &from, 1, 0)
        };
        if copied >= 0 || io::Error::last_os_error().raw_os_error() == Some(libc::EFAULT) {
            return copied == self.len as isize;
        }
        // Some sandboxes forbid the call.
        let is_there = is_mapped(self.from, self.len as u64) && self.has_destination();
        if is_there {
            // SAFETY: both ends are mapped, and the caller vouches for the destination.
            unsafe { self.copy() };
        }
        is_there
    }

    pub fn has_destination(&self) -> bool {
        is_mapped(self.to, self.len as u64)
    }
}

pub fn is_mapped(start: u64, len: u64) -> bool {
    // SAFETY: the first call has no preconditions, and the second only looks the range up.
    unsafe {
        let lead = start % libc::sysconf(libc::_SC_PAGESIZE) as u64;
        libc::msync((start - lead) as _, (lead + len) as usize, libc::MS_ASYNC) == 0
    }
}
