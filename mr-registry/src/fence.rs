//! Ordering after the user's own work on a device.

use crate::Result;

/// A point in a queue of the user's work on a device, such as an event in a CUDA stream.
pub trait Fence: Send + Sync + 'static {
    /// Whether the work before it is over.
    ///
    /// # Errors
    /// [`Error::Device`](crate::Error::Device) if that work has failed.
    fn is_passed(&self) -> Result<bool>;

    /// Blocks until it is.
    ///
    /// # Errors
    /// As [`is_passed`](Self::is_passed).
    fn wait(&self) -> Result<()>;
}
