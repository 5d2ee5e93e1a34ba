//! A tensor's memory for a collective, whether it is the host's or a device's.

use std::future::poll_fn;
use std::task::Poll;
use std::time::Instant;

use cm_endpoint::Span;

use super::{DeviceId, NEED};
use crate::driver::Need;
use crate::tensor::{LOOK_INTERVAL, anywhere};
use crate::{Error, Result, Tensor};

/// Describes the tensor's memory. Work on a device may still be using it: see [`fences_passed`].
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

/// Waits for the work that the tensor comes [after](Tensor::after). It makes progress only under
/// [`Communicator::supervise`](super::Communicator::supervise).
///
/// # Errors
/// If the device fails.
pub async fn fences_passed(tensor: &Tensor) -> Result<()> {
    poll_fn(|_| {
        if tensor.storage.fences.are_passed()? {
            return Poll::Ready(Ok(()));
        }
        NEED.set(Need::News(Some(Instant::now() + LOOK_INTERVAL)));
        Poll::Pending
    })
    .await
}
