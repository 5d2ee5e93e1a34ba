//! Giving an array back to Python from the library's threads, which never take the GIL.
//!
//! PyO3 puts off a drop without the GIL until some thread next takes that through it. The program
//! may make no such call for long, so a thread is started that does nothing else.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::thread::{self, ThreadId};
use std::time::Duration;

use pyo3::prelude::*;

/// Limits how often a busy program is asked for the GIL.
const DELAY: Duration = Duration::from_millis(20);

/// The drops that may still be put off. The thread runs while there are any.
static WAITING: AtomicUsize = AtomicUsize::new(0);
static IS_EXITING: AtomicBool = AtomicBool::new(false);

/// Keeps an array's memory, and lets go of it soon after it is dropped on any thread.
pub struct Owner {
    object: Option<Py<PyAny>>,
    made_on: ThreadId,
}

impl Owner {
    pub fn new(object: Py<PyAny>) -> Self {
        Self {
            object: Some(object),
            made_on: thread::current().id(),
        }
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        drop(self.object.take());
        // Python's own thread has the GIL, or takes it when its call returns.
        if thread::current().id() == self.made_on || IS_EXITING.load(SeqCst) {
            return;
        }
        let builder = || thread::Builder::new().name("tensorverbs-free".into());
        // Without a thread, the array waits for the next call or the next drop.
        if WAITING.fetch_add(1, SeqCst) == 0 && builder().spawn(finish_drops).is_err() {
            WAITING.store(0, SeqCst);
        }
    }
}

fn finish_drops() {
    loop {
        thread::sleep(DELAY);
        let seen = WAITING.load(SeqCst);
        if !IS_EXITING.load(SeqCst) {
            Python::try_attach(|_| ());
        }
        if WAITING.fetch_sub(seen, SeqCst) == seen {
            return;
        }
    }
}

/// Must come before the interpreter ends, since that kills or hangs a thread that wants the GIL.
pub fn stop(py: Python<'_>) {
    IS_EXITING.store(true, SeqCst);
    py.detach(|| {
        while WAITING.load(SeqCst) > 0 {
            thread::sleep(Duration::from_millis(1));
        }
    });
}

/// A forked child does not have the thread.
pub fn forget() {
    WAITING.store(0, SeqCst);
}
