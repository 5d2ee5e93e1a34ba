//! The crate's error type.

use std::io;

/// A result whose error is this crate's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why memory could not be allocated, registered, found or accessed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The request does not fit under the pool's cap.
    #[error(
        "cannot allocate {requested} bytes: the pool is capped at {max_bytes} bytes and its buffers \
         hold {allocated}; drop buffers or raise max_bytes"
    )]
    #[non_exhaustive]
    PoolFull {
        /// The bytes asked for.
        requested: usize,
        /// The bytes that live buffers hold.
        allocated: usize,
        /// The pool's cap.
        max_bytes: usize,
    },

    /// The machine, or the process's control group, does not have that much memory left.
    #[error("cannot allocate {requested} bytes: only {available} bytes of memory are available")]
    #[non_exhaustive]
    OutOfMemory {
        /// The bytes asked for.
        requested: usize,
        /// The bytes that the process could still get.
        available: usize,
    },

    /// The kernel refused to create or map memory.
    #[error("cannot map {len} bytes: {call} failed: {source}")]
    #[non_exhaustive]
    Map {
        /// The system call that failed.
        call: &'static str,
        /// The size of the mapping.
        len: usize,
        /// The kernel's answer.
        source: io::Error,
    },

    /// The device refused to register a region, most often because of the locked-memory limit.
    #[error(transparent)]
    Register(#[from] verbs_core::Error),

    /// A forked child used its parent's pool, whose slabs the two processes share.
    #[error("this pool belongs to the parent process; make a new pool after fork")]
    Forked,

    /// Mutable access to a read-only buffer was asked for.
    #[error("the buffer of {len} bytes is read-only; copy it into a writable one")]
    #[non_exhaustive]
    ReadOnly {
        /// The buffer's length.
        len: usize,
    },
}

impl Error {
    /// Adapts a system call's error, for `map_err`.
    pub(crate) fn mapping<E: Into<io::Error>>(
        call: &'static str,
        len: usize,
    ) -> impl FnOnce(E) -> Self {
        move |source| Self::Map {
            call,
            len,
            source: source.into(),
        }
    }
}
