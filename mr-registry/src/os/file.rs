//! Mapping a file so that a device can pin it.

use std::fs::File;
use std::io;

use memmap2::{Mmap, MmapOptions};

/// # Safety
///
/// The file must not change while it is mapped.
pub(crate) unsafe fn map_read_only(file: &File) -> io::Result<Mmap> {
    let options = MmapOptions::new();
    // SAFETY: the caller promises that the file does not change.
    unsafe {
        if pins_read_only_pages(&rustix::system::uname().release().to_string_lossy()) {
            options.map(file)
        } else {
            options.map_copy_read_only(file)
        }
    }
}

/// Before 6.2, Linux pins even read-only registrations as if for writing, which fails with EFAULT
/// on a shared mapping. A private one works everywhere, but pinning it copies its pages.
fn pins_read_only_pages(release: &str) -> bool {
    let mut numbers = release
        .split(['.', '-'])
        .map(|part| part.parse().unwrap_or(0u32));
    (numbers.next(), numbers.next()) >= (Some(6), Some(2))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn releases_compare_as_numbers_and_unknown_ones_count_as_old() {
        for release in ["6.2.0", "6.12.9+deb13-amd64", "7.0-rc1"] {
            assert!(pins_read_only_pages(release), "{release}");
        }
        for release in ["6.1.0-59-amd64", "5.15.0", "6", ""] {
            assert!(!pins_read_only_pages(release), "{release}");
        }
    }
}
