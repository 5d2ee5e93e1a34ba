//! A device's primary context, which the CUDA runtime, and so every framework, also uses.

use std::ptr;

use super::{Card, check_not_forked, cuda, sys};
use crate::{Error, Result};

/// One of the driver's opaque pointers.
pub(crate) struct Handle<T>(pub *mut T);

// SAFETY: the driver is thread-safe, and nothing else dereferences a handle.
unsafe impl<T> Send for Handle<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Handle<T> {}

impl<T> Clone for Handle<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Handle<T> {}

/// It is never released, so copies stay valid.
#[derive(Clone, Copy)]
pub(crate) struct Context(Handle<sys::CUctx_st>);

impl Context {
    pub fn retain(card: Card) -> Result<Self> {
        let mut context = ptr::null_mut();
        // SAFETY: the call only stores its answer.
        unsafe { cuda!(cuDevicePrimaryCtxRetain(&mut context, card.0)) }?;
        Ok(Self(Handle(context)))
    }

    /// Makes the context current for `work`, and then puts back what the thread had.
    #[inline]
    pub fn run<T>(self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        check_not_forked()?;
        // SAFETY: the context is retained for good.
        unsafe { cuda!(cuCtxPushCurrent_v2(self.0.0)) }?;
        let _pushed = Pushed;
        let _relaxed = RelaxedCapture::enter()?;
        work()
    }

    pub fn synchronize(self) -> Result<()> {
        // SAFETY: the call takes nothing.
        self.run(|| unsafe { cuda!(cuCtxSynchronize()) })
    }

    /// Lets this context address `other`'s memory, for good. Without that, the driver would take
    /// each copy between them through the host, unseen.
    pub fn reach(self, other: Self) -> Result<()> {
        const ALREADY: u32 = sys::CUresult::CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED as u32;
        if self == other {
            return Ok(());
        }
        // SAFETY: both contexts are retained for good.
        match self.run(|| unsafe { cuda!(cuCtxEnablePeerAccess(other.0.0, 0)) }) {
            Err(Error::Driver { code: ALREADY, .. }) => Ok(()),
            outcome => outcome,
        }
    }
}

impl PartialEq for Context {
    fn eq(&self, other: &Self) -> bool {
        self.0.0 == other.0.0
    }
}

struct Pushed;

impl Drop for Pushed {
    fn drop(&mut self) {
        let mut popped = ptr::null_mut();
        // SAFETY: this undoes the push, on the same thread.
        if let Err(error) = unsafe { cuda!(cuCtxPopCurrent_v2(&mut popped)) } {
            tracing::warn!(%error, "the thread's CUDA context could not be restored");
        }
    }
}

/// While any thread captures a graph, CUDA refuses the waits of every thread that is not in the
/// relaxed mode, and spoils the capture. A copy whose wait was refused would outlive its memory.
struct RelaxedCapture {
    former_mode: u32,
}

impl RelaxedCapture {
    fn enter() -> Result<Self> {
        let relaxed = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED as u32;
        exchange_capture_mode(relaxed).map(|former_mode| Self { former_mode })
    }
}

impl Drop for RelaxedCapture {
    fn drop(&mut self) {
        if let Err(error) = exchange_capture_mode(self.former_mode) {
            tracing::warn!(%error, "the thread's CUDA capture mode could not be restored");
        }
    }
}

fn exchange_capture_mode(mut mode: u32) -> Result<u32> {
    // SAFETY: the call only swaps the number, which has the layout of its enum.
    unsafe { cuda!(cuThreadExchangeStreamCaptureMode((&raw mut mode).cast())) }?;
    Ok(mode)
}
