//! Copies that nobody can change.

use std::fs::File;
use std::os::unix::fs::FileExt;

use memmap2::MmapOptions;
use rustix::fs::{MemfdFlags, SealFlags};

use super::Registry;
use crate::region::{Backing, check_available};
use crate::{Access, Buffer, Error, Region, Result, limits};

const ALIGNMENT: usize = 64;

impl Registry {
    /// Copies `parts` into one [memfd](Region::shared_file) that is sealed against writing, and
    /// returns a read-only buffer for each, aligned to 64 bytes.
    ///
    /// The kernel guarantees that the bytes never change, so another process can safely hold a
    /// slice over them, even after this one has gone.
    ///
    /// # Errors
    /// [`Error::OutOfMemory`] or [`Error::Map`] if the system cannot supply, fill or seal the file.
    pub fn seal(&self, parts: &[&[u8]]) -> Result<Vec<Buffer>> {
        let mut len = 0usize;
        let place = |part: &&[u8]| {
            let start = len;
            len = len.saturating_add(part.len().next_multiple_of(ALIGNMENT));
            start..start.saturating_add(part.len())
        };
        let ranges = Vec::from_iter(parts.iter().map(place));
        // An empty file cannot be mapped.
        let len = len.max(ALIGNMENT);
        check_available(len)?;

        let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
        let file = File::from(
            rustix::fs::memfd_create(c"mr-registry", flags)
                .map_err(Error::mapping("memfd_create", len))?,
        );
        limits::set_file_len(&file, len).map_err(Error::mapping("ftruncate", len))?;
        for (part, range) in parts.iter().zip(&ranges) {
            file.write_all_at(part, range.start as u64)
                .map_err(Error::mapping("write", len))?;
        }
        let seals = SealFlags::WRITE | SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL;
        rustix::fs::fcntl_add_seals(&file, seals)
            .map_err(Error::mapping("fcntl(F_ADD_SEALS)", len))?;

        // SAFETY: the seals keep the file from changing. The mapping is private because Linux
        // before 6.7 refuses a shared one of such a file.
        let mapping = unsafe { MmapOptions::new().map_copy_read_only(&file) }
            .map_err(Error::mapping("mmap", len))?;
        let start = mapping.as_ptr().cast_mut();
        let region = Region::new(
            start,
            len,
            Access::RemoteRead,
            false,
            Backing::Sealed(file.into(), mapping),
        );
        self.enter(&region);
        // SAFETY: the bytes are initialised, and nothing can write them.
        let whole = unsafe { Buffer::over(region) };
        ranges.into_iter().map(|range| whole.view(range)).collect()
    }
}
