//! The driver's calls on streams and events. Each needs its context to be current.

use std::ptr;

use mr_registry::device::CopyKind;

use super::{Handle, address, call, cuda, sys};
use crate::Result;

/// Makes a stream independent of the default stream.
pub(crate) const NON_BLOCKING: u32 = sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32;

/// An event that is recycled and never destroyed.
#[derive(Clone, Copy)]
pub(crate) struct RawEvent(Handle<sys::CUevent_st>);

impl RawEvent {
    pub fn new() -> Result<Self> {
        let (mut event, flags) = (ptr::null_mut(), sys::CUevent_flags::CU_EVENT_DISABLE_TIMING);
        // SAFETY: the call only stores its answer.
        unsafe { cuda!(cuEventCreate(&mut event, flags as u32)) }?;
        Ok(Self(Handle(event)))
    }

    /// # Safety
    /// The stream is valid.
    pub unsafe fn record(self, stream: sys::CUstream) -> Result<()> {
        // SAFETY: the event is never destroyed, and the caller vouches for the stream.
        unsafe { cuda!(cuEventRecord(self.0.0, stream)) }
    }

    /// # Safety
    /// The stream is valid.
    pub unsafe fn record_with(self, stream: sys::CUstream, flags: u32) -> Result<()> {
        // SAFETY: as for `record`.
        unsafe { cuda!(cuEventRecordWithFlags(self.0.0, stream, flags)) }
    }

    /// Has the stream's later work wait for the event.
    ///
    /// # Safety
    /// The stream is valid.
    pub unsafe fn hold_back(self, stream: sys::CUstream, flags: u32) -> Result<()> {
        // SAFETY: the event is never destroyed, and the caller vouches for the stream.
        unsafe { cuda!(cuStreamWaitEvent(stream, self.0.0, flags)) }
    }

    pub fn is_passed(self) -> Result<bool> {
        // SAFETY: the event is never destroyed.
        is_ready("cuEventQuery", unsafe {
            cuda!(code of cuEventQuery(self.0.0))
        })
    }
}

/// Whether the work of a stream of the current context is over.
///
/// # Safety
/// The stream is valid.
pub(crate) unsafe fn is_idle(stream: sys::CUstream) -> Result<bool> {
    // SAFETY: the caller vouches for the stream.
    is_ready("cuStreamQuery", unsafe {
        cuda!(code of cuStreamQuery(stream))
    })
}

/// Whether work that is put in a stream goes to a graph. So it does in the default stream, as an
/// error, while a stream that waits for that one is being captured.
///
/// # Safety
/// The stream is valid.
pub(crate) unsafe fn is_capturing(stream: sys::CUstream) -> Result<bool> {
    const IMPLICIT: u32 = sys::CUresult::CUDA_ERROR_STREAM_CAPTURE_IMPLICIT as u32;
    const NONE: u32 = sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE as u32;
    let mut status = NONE;
    // SAFETY: the caller vouches for the stream, and the number has the layout of its enum.
    match unsafe { cuda!(code of cuStreamIsCapturing(stream, (&raw mut status).cast())) } {
        IMPLICIT => Ok(true),
        code => call::check("cuStreamIsCapturing", code).map(|()| status != NONE),
    }
}

fn is_ready(query: &'static str, code: u32) -> Result<bool> {
    const NOT_READY: u32 = sys::CUresult::CUDA_ERROR_NOT_READY as u32;
    match code {
        NOT_READY => Ok(false),
        code => call::check(query, code).map(|()| true),
    }
}

/// Adds a copy to a stream of the current context.
///
/// # Safety
/// As for [`Device::start_copies`](mr_registry::device::Device::start_copies), and the stream is valid.
pub(crate) unsafe fn enqueue_copy(
    stream: sys::CUstream,
    kind: CopyKind,
    from: *const u8,
    to: *mut u8,
    len: usize,
) -> Result<()> {
    // SAFETY: the caller vouches for the ranges and the stream.
    unsafe {
        match kind {
            _ if len == 0 => Ok(()),
            CopyKind::HostToDevice => {
                cuda!(cuMemcpyHtoDAsync_v2(address(to), from.cast(), len, stream))
            }
            CopyKind::DeviceToHost => {
                cuda!(cuMemcpyDtoHAsync_v2(to.cast(), address(from), len, stream))
            }
            // This call finds each end's device from its address.
            CopyKind::DeviceToDevice => {
                cuda!(cuMemcpyAsync(address(to), address(from), len, stream))
            }
        }
    }
}
