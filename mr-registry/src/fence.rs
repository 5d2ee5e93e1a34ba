//! Waiting for work on a device.

use std::sync::LazyLock;
use std::time::{Duration, Instant};
use std::{env, thread};

use crate::{Error, Result};

/// What `TENSORVERBS_TIMEOUT` is where it is not set.
pub const DEFAULT_TIMEOUT: Duration = Duration::from_secs(300);

/// A point in a queue of the user's work on a device, such as an event in a CUDA stream.
pub trait Fence: Send + Sync + 'static {
    /// Whether the work before it is over. It must not block.
    ///
    /// # Errors
    /// [`Error::Device`] if that work has failed.
    fn is_passed(&self) -> Result<bool>;

    /// Blocks until it is.
    ///
    /// # Errors
    /// [`Error::Late`] after `TENSORVERBS_TIMEOUT`. Otherwise as [`is_passed`](Self::is_passed).
    fn wait(&self) -> Result<()> {
        match poll(timeout(), || self.is_passed())? {
            true => Ok(()),
            false => Err(Error::Late(timeout())),
        }
    }
}

/// How long to wait for a device where no node says: `TENSORVERBS_TIMEOUT`, or its default. It is
/// for a node to complain of a bad value.
pub fn timeout() -> Duration {
    static TIMEOUT: LazyLock<Option<Duration>> = LazyLock::new(|| {
        let seconds = env::var("TENSORVERBS_TIMEOUT").ok()?.trim().parse().ok()?;
        (Duration::try_from_secs_f64(seconds).ok()).filter(|time| !time.is_zero())
    });
    TIMEOUT.unwrap_or(DEFAULT_TIMEOUT)
}

/// Asks until the answer is yes or `timeout` has passed, and returns the last answer.
///
/// A driver's own waits have no deadline. This spins as they do, then offers its core between
/// questions, and sleeps only once a sleep adds little to the wait.
///
/// # Errors
/// The first that `is_over` gives.
pub fn poll<E>(timeout: Duration, mut is_over: impl FnMut() -> Result<bool, E>) -> Result<bool, E> {
    const SPIN: Duration = Duration::from_micros(50);
    const STAY_AWAKE: Duration = Duration::from_millis(10);
    const NAP: Duration = Duration::from_micros(100);
    let (mut start, mut waited) = (None, Duration::ZERO);
    // The time is taken before each question, so a process that was suspended asks once more.
    while !is_over()? {
        if waited >= timeout {
            return Ok(false);
        } else if waited >= STAY_AWAKE {
            thread::sleep(NAP);
        } else if waited >= SPIN {
            thread::yield_now();
        }
        waited = start.get_or_insert_with(Instant::now).elapsed();
    }
    Ok(true)
}
