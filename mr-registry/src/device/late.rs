//! Work that a device had not finished when the wait for it timed out.
//!
//! Such work cannot be taken back, and nobody keeps a list of what it touches. So until it is over,
//! the process frees no memory that a device can reach, and starts no more work.

use std::ops::Deref;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};

use crate::fence::timeout;
use crate::util::lock;
use crate::{Error, Result, Worker};

struct Late {
    /// Each says whether its work is over.
    work: Vec<Box<dyn FnMut() -> bool + Send>>,
    kept: Vec<Box<dyn Send>>,
}

static LATE: Mutex<Late> = Mutex::new(Late {
    work: Vec::new(),
    kept: Vec::new(),
});
static IS_ANY_LATE: AtomicBool = AtomicBool::new(false);

/// Records late work, and returns the error for its wait.
pub fn report(is_over: impl FnMut() -> bool + Send + 'static) -> Error {
    let mut late = lock(&LATE);
    late.work.push(Box::new(is_over));
    IS_ANY_LATE.store(true, Ordering::Release);
    Error::Late(timeout())
}

/// Says whether more work may be started.
///
/// # Errors
/// [`Error::Late`] while any work is late.
#[inline]
pub fn check() -> Result<()> {
    match IS_ANY_LATE.load(Ordering::Acquire) {
        true => ask_again(),
        false => Ok(()),
    }
}

#[cold]
fn ask_again() -> Result<()> {
    let mut late = lock(&LATE);
    late.work.retain_mut(|is_over| !is_over());
    if !late.work.is_empty() {
        return Err(Error::Late(timeout()));
    }
    IS_ANY_LATE.store(false, Ordering::Release);
    let kept = std::mem::take(&mut late.kept);
    drop(late);
    // The caller may hold locks that the owners' destructors need.
    Worker::default().discard(kept);
    Ok(())
}

/// Holds what keeps memory valid for a device, and drops it only when no work is late.
#[derive(Debug)]
pub struct DeferredDrop<T: Send + 'static>(Option<T>);

impl<T: Send + 'static> DeferredDrop<T> {
    /// Wraps the owner of the memory.
    pub fn new(owner: T) -> Self {
        Self(Some(owner))
    }
}

impl<T: Send + 'static> Deref for DeferredDrop<T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.0.as_ref().expect("only the drop takes it")
    }
}

impl<T: Send + 'static> Drop for DeferredDrop<T> {
    fn drop(&mut self) {
        if check().is_err() {
            let mut late = lock(&LATE);
            if !late.work.is_empty() {
                late.kept.push(Box::new(self.0.take()));
            }
        }
    }
}
