//! Memory of either kind, with contents that vary by position.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::sync::LazyLock;

use cm_endpoint::Span;
use memmap2::{MmapMut, MmapOptions};
use mr_registry::{Buffer, Pool};
use rustix::fs::MemfdFlags;

static POOL: LazyLock<Pool> = LazyLock::new(Pool::new);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Pool,
    Foreign,
}

pub enum Memory {
    Pool(Buffer),
    Foreign(*mut [u8]),
}

/// Its period is a prime, so that no chunk, page or frame looks like the next.
pub fn pattern(seed: usize, len: usize) -> Vec<u8> {
    let period = Vec::from_iter((0..len.min(65_521)).map(|i| ((i + i / 251 + seed) % 251) as u8));
    let mut bytes = period.repeat(len.div_ceil(65_521));
    bytes.truncate(len);
    bytes
}

impl Memory {
    pub fn holding(kind: Kind, bytes: &[u8]) -> Self {
        match kind {
            Kind::Pool => {
                let mut buffer = POOL.alloc(bytes.len()).unwrap();
                buffer.as_mut_slice().unwrap().copy_from_slice(bytes);
                Self::Pool(buffer)
            }
            Kind::Foreign => Self::Foreign(Box::into_raw(bytes.into())),
        }
    }

    /// Filled with a value that no pattern has.
    pub fn blank(kind: Kind, len: usize) -> Self {
        Self::holding(kind, &vec![0xff; len])
    }

    pub fn span(&self) -> Span {
        match self {
            Self::Pool(buffer) => Span::of(buffer),
            Self::Foreign(bytes) => Span::foreign(bytes.cast(), bytes.len()),
        }
    }

    pub fn bytes(&self) -> &[u8] {
        let span = self.span();
        // SAFETY: `self` owns the bytes, and the tests look only while nothing writes them.
        unsafe { std::slice::from_raw_parts(span.as_ptr(), span.len()) }
    }

    pub fn fill(&mut self, value: u8) {
        let span = self.span();
        // SAFETY: `self` owns the bytes.
        unsafe { span.as_ptr().write_bytes(value, span.len()) };
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        if let Self::Foreign(bytes) = *self {
            // SAFETY: it came from `Box::into_raw`.
            drop(unsafe { Box::from_raw(bytes) });
        }
    }
}

/// Gibibytes of zeroed addresses that cost little memory, even when a NIC pins them: all but the
/// last part show the same pages.
pub struct Vast(MmapMut);

impl Vast {
    pub fn new(len: usize) -> Self {
        const PART: usize = 16 << 20;
        let mut all = MmapOptions::new().len(len).no_reserve_swap().map_anon();
        let file = File::from(rustix::fs::memfd_create("part", MemfdFlags::CLOEXEC).unwrap());
        file.set_len(PART as u64).unwrap();
        for part in all.as_mut().unwrap().chunks_exact_mut(PART) {
            let (start, access) = (part.as_mut_ptr().cast(), libc::PROT_READ | libc::PROT_WRITE);
            let flags = libc::MAP_SHARED | libc::MAP_FIXED;
            // SAFETY: it replaces zeroed pages of a mapping that is ours with other zeroed pages.
            let mapped = unsafe { libc::mmap(start, PART, access, flags, file.as_raw_fd(), 0) };
            assert_eq!(mapped, start);
        }
        Self(all.unwrap())
    }

    pub fn span(&self) -> Span {
        Span::foreign(self.0.as_ptr(), self.0.len())
    }
}
