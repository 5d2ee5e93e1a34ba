//! The library's log, on its way to `logging`.
//!
//! The queue is a pipe. Writing to it takes neither the GIL nor a lock that a fork could strand, and
//! the thread that reads it runs no Rust, so the interpreter can end that thread at any point.

use std::io::{self, Write};
use std::os::fd::{AsRawFd, BorrowedFd, IntoRawFd};
use std::process;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use pyo3::prelude::*;
use rustix::pipe::{PIPE_BUF, PipeFlags, fcntl_setpipe_size, pipe_with};

use crate::error::Result;

/// The id of the process that made the pipe, above the descriptor to write to, which is never closed.
static PIPE: AtomicU64 = AtomicU64::new(0);
static DROPPED: AtomicU64 = AtomicU64::new(0);

/// Comes before a node is made.
pub fn start(py: Python<'_>) -> PyResult<()> {
    py.import("tensorverbs._log")?
        .call_method0("start")
        .map(drop)
}

/// Has the log written to a new pipe, and returns the end to read. Each event is a level, a space, a text and a NUL.
#[pyfunction]
pub fn _open_log(capacity: usize) -> Result<i32> {
    let ends = pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK);
    let (reader, writer) = ends.map_err(|error| PyErr::from(io::Error::from(error)))?;
    // Where the system allows less, the default will do.
    let _ = fcntl_setpipe_size(&writer, capacity);
    DROPPED.store(0, Relaxed);
    // The pipe comes first, since starting the log may give its first events.
    let pipe = u64::from(process::id()) << 32 | writer.as_raw_fd() as u64;
    PIPE.store(pipe, Release);
    tensorverbs::cli::forward_log(enqueue).inspect_err(|_| PIPE.store(0, Release))?;
    std::mem::forget(writer);
    Ok(reader.into_raw_fd())
}

/// How many events have found the pipe full since the last call.
#[pyfunction]
pub fn _dropped_events() -> u64 {
    DROPPED.swap(0, Relaxed)
}

fn enqueue(level: &str, text: &str) {
    let pipe = PIPE.load(Acquire);
    if pipe >> 32 != u64::from(process::id()) {
        return;
    }
    // A write of this size is whole or fails. A longer text is cut, and the NUL stays.
    let mut event = [0; PIPE_BUF];
    let mut room = &mut event[..PIPE_BUF - 1];
    let _ = write!(room, "{level} {}", text.replace('\0', " "));
    let len = PIPE_BUF - room.len();
    // SAFETY: this process made the descriptor, and never closes it once the log has started.
    let writer = unsafe { BorrowedFd::borrow_raw(pipe as i32) };
    if rustix::io::write(writer, &event[..len]).is_err() {
        DROPPED.fetch_add(1, Relaxed);
    }
}
