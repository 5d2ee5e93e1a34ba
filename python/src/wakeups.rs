//! Waking an event loop from the node's threads, which never take the GIL.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::Arc;
use std::task::{Wake, Waker};

use parking_lot::Mutex;
use pyo3::prelude::*;
use rustix::event::{EventfdFlags, eventfd};

struct Shared {
    event: OwnedFd,
    tokens: Mutex<Vec<u64>>,
}

/// A descriptor that is readable while there are tokens to take.
#[pyclass(frozen, module = "tensorverbs._native")]
pub struct Wakeups(Arc<Shared>);

struct Token(Arc<Shared>, u64);

impl Wake for Token {
    fn wake(self: Arc<Self>) {
        self.0.tokens.lock().push(self.1);
        // It fails only if the count is full, and so readable already.
        let _ = rustix::io::write(&self.0.event, &1u64.to_ne_bytes());
    }
}

impl Wakeups {
    pub fn waker(&self, token: u64) -> Waker {
        Arc::new(Token(self.0.clone(), token)).into()
    }
}

#[pymethods]
impl Wakeups {
    #[new]
    fn new() -> io::Result<Self> {
        let event = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        Ok(Self(Arc::new(Shared {
            event,
            tokens: Mutex::default(),
        })))
    }

    fn fileno(&self) -> i32 {
        self.0.event.as_raw_fd()
    }

    fn take(&self) -> Vec<u64> {
        // It fails only if there was nothing to read.
        let _ = rustix::io::read(&self.0.event, &mut [0; 8]);
        std::mem::take(&mut self.0.tokens.lock())
    }
}
