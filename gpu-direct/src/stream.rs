//! The user's streams, and points in them.

use std::ffi::c_void;
use std::{fmt, ptr};

use mr_registry::Fence;
use mr_registry::device::{CopyKind, late, poll, timeout};

use crate::driver::{
    Handle, NON_BLOCKING, RawEvent, check_not_forked, cuda, enqueue_copy, is_capturing, is_idle,
    log_leak, sys,
};
use crate::{Error, Gpu, Result};

/// A point in a stream. As a [`Fence`], it tells when the work before it is over.
#[must_use]
pub struct Event {
    gpu: Gpu,
    raw: RawEvent,
}

/// A CUDA stream that does not wait for the default stream. Its work goes on if it is dropped.
pub struct Stream {
    gpu: Gpu,
    raw: Handle<sys::CUstream_st>,
}

impl Gpu {
    /// Makes a stream.
    ///
    /// # Errors
    /// [`Error::Driver`] if the driver refuses.
    pub fn stream(&self) -> Result<Stream> {
        let mut raw = ptr::null_mut();
        // SAFETY: the call only stores its answer.
        (self.0.context).run(|| unsafe { cuda!(cuStreamCreate(&mut raw, NON_BLOCKING)) })?;
        Ok(Stream {
            gpu: self.clone(),
            raw: Handle(raw),
        })
    }

    /// Marks the end of the work that a stream holds now.
    ///
    /// # Errors
    /// [`Error::Capturing`] if the stream is being captured into a graph, and
    /// [`Error::Driver`] if the event cannot be made or recorded.
    ///
    /// # Safety
    /// `stream` is a live `CUstream` or `cudaStream_t`, or null for this GPU's default stream. One
    /// of another context is an error.
    pub unsafe fn fence(&self, stream: *mut c_void) -> Result<Event> {
        self.0.context.run(|| {
            // SAFETY: the caller vouches for the stream.
            if unsafe { is_capturing(stream.cast()) }? {
                return Err(Error::Capturing);
            }
            let spare = self.0.events.lock().pop();
            let event = Event {
                gpu: self.clone(),
                raw: spare.map_or_else(RawEvent::new, Ok)?,
            };
            // SAFETY: the caller vouches for the stream.
            unsafe { event.raw.record(stream.cast()) }?;
            Ok(event)
        })
    }

    /// Adds a copy to a stream.
    ///
    /// # Errors
    /// [`Error::Driver`] if the driver refuses the copy.
    ///
    /// # Safety
    /// The stream is as for [`fence`](Self::fence), and the ranges as for
    /// [`Device::start_copies`](mr_registry::device::Device::start_copies).
    pub unsafe fn copy_in_stream(
        &self,
        stream: *mut c_void,
        kind: CopyKind,
        from: *const u8,
        to: *mut u8,
        len: usize,
    ) -> Result<()> {
        // SAFETY: passed on to the caller.
        (self.0.context).run(|| unsafe { enqueue_copy(stream.cast(), kind, from, to, len) })
    }

    /// As [`Stream::synchronize`].
    ///
    /// # Safety
    /// As for [`fence`](Self::fence).
    pub(crate) unsafe fn synchronize(&self, stream: *mut c_void) -> Result<()> {
        // SAFETY: the caller vouches for the stream.
        let is_over = || unsafe { is_idle(stream.cast()) };
        if self.0.context.run(|| poll(timeout(), is_over))? {
            return Ok(());
        }
        // SAFETY: as above. The event outlives the stream.
        let end = unsafe { self.fence(stream) };
        // A device that has failed runs nothing more. Work whose end has no mark is late for good.
        let is_over = move || {
            end.as_ref()
                .is_ok_and(|end| end.is_passed().unwrap_or(true))
        };
        Err(late::report(is_over).into())
    }
}

impl Stream {
    /// The `CUstream`, which is also a `cudaStream_t`.
    pub fn as_raw(&self) -> *mut c_void {
        self.raw.0.cast()
    }

    /// Marks the end of the work that the stream holds now.
    ///
    /// # Errors
    /// As [`Gpu::fence`].
    pub fn fence(&self) -> Result<Event> {
        // SAFETY: the stream lives until `self` drops.
        unsafe { self.gpu.fence(self.as_raw()) }
    }

    /// Blocks until the stream's work is over.
    ///
    /// # Errors
    /// [`Error::Driver`] if any of that work has failed, and
    /// [`Late`](mr_registry::Error::Late) after `TENSORVERBS_TIMEOUT`. Until late work is over, the
    /// library starts no more work on a GPU, and frees no buffer that a GPU can reach.
    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: the stream lives until `self` drops.
        unsafe { self.gpu.synchronize(self.as_raw()) }
    }

    /// Adds a copy from host memory to the device's.
    ///
    /// # Errors
    /// [`Error::Driver`] if the driver refuses the copy.
    ///
    /// # Safety
    /// Both ranges stay valid until it is done, and nothing else writes either or reads `to`. The
    /// host memory is pinned, as that of [`Gpu::staging_pool`] is.
    pub unsafe fn upload(&self, from: *const u8, to: *mut u8, len: usize) -> Result<()> {
        // SAFETY: the caller vouches for the ranges.
        unsafe {
            self.gpu
                .copy_in_stream(self.as_raw(), CopyKind::HostToDevice, from, to, len)
        }
    }

    /// Adds a copy from the device's memory to the host's.
    ///
    /// # Errors
    /// [`Error::Driver`] if the driver refuses the copy.
    ///
    /// # Safety
    /// As for [`upload`](Self::upload).
    pub unsafe fn download(&self, from: *const u8, to: *mut u8, len: usize) -> Result<()> {
        // SAFETY: the caller vouches for the ranges.
        unsafe {
            self.gpu
                .copy_in_stream(self.as_raw(), CopyKind::DeviceToHost, from, to, len)
        }
    }
}

impl Fence for Event {
    fn is_passed(&self) -> mr_registry::Result<bool> {
        self.gpu
            .report(self.gpu.0.context.run(|| self.raw.is_passed()))
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // An event may be recorded again before it has passed.
        if check_not_forked().is_ok() {
            self.gpu.0.events.lock().push(self.raw);
        }
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        // SAFETY: nothing uses the handle again, and the driver lets its work finish.
        let destroy = || unsafe { cuda!(cuStreamDestroy_v2(self.raw.0)) };
        log_leak("a stream", self.gpu.0.context.run(destroy));
    }
}

impl fmt::Debug for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Event").field(&self.gpu).finish()
    }
}

impl fmt::Debug for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Stream").field(&self.gpu).finish()
    }
}
