//! A tensor's memory for a collective, whether it is the host's or a device's.

use std::future::poll_fn;
use std::task::Poll;
use std::time::Instant;

use cm_endpoint::Span;

use super::{Communicator, DeviceId};
use crate::tensor::{LOOK_INTERVAL, anywhere};
use crate::{Error, Result, Tensor};

/// Describes the tensor's memory. Work on a device may still be using it: see
/// [`Communicator::fences_passed`].
pub fn span_of(tensor: &Tensor) -> Span {
    tensor.storage.span()
}

/// Copies all of `from` to the start of `to`, wherever either is, and blocks until that is done.
///
/// # Errors
/// If a device fails.
///
/// # Safety
/// Both are valid and `to` is long enough. Nothing else writes either, or reads `to`.
pub unsafe fn copy(from: &Span, to: &Span) -> Result<()> {
    // SAFETY: passed on to the caller.
    Ok(unsafe { anywhere::copy(from, to) }?)
}

/// The error for a device's failure, as the transport reports its own.
pub fn device_error(
    device: DeviceId,
    cause: impl std::error::Error + Send + Sync + 'static,
) -> Error {
    mr_registry::Error::Device {
        device,
        source: cause.into(),
    }
    .into()
}

impl Communicator {
    /// Waits for the work that the tensor comes [after](Tensor::after).
    ///
    /// # Errors
    /// If the device fails.
    pub async fn fences_passed(&self, tensor: &Tensor) -> Result<()> {
        poll_fn(|context| {
            if tensor.storage.fences.are_passed()? {
                return Poll::Ready(Ok(()));
            }
            self.wake_at(Instant::now() + LOOK_INTERVAL, context.waker());
            Poll::Pending
        })
        .await
    }
}
