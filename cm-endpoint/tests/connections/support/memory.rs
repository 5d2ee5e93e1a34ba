//! Memory of either kind, with contents that vary by position.

use std::sync::LazyLock;

use cm_endpoint::Span;
use mr_registry::{Buffer, Pool};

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
