//! Sleeping until a completion queue has entries.

use std::io::ErrorKind;
use std::os::fd::{AsFd, BorrowedFd};
use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::time::Instant;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;

use crate::error::{created, thread_errno};
use crate::fork::Creator;
use crate::{CompletionQueueId, Context, Error, Result, raw};

/// A descriptor that becomes readable when an armed completion queue gets an entry.
///
/// To sleep without missing one: [`arm`](crate::CompletionQueue::arm) the queue, poll it once more,
/// and only then wait. Waking to an empty queue is normal. Clones share the channel.
#[derive(Clone, Debug)]
pub struct CompletionChannel(Arc<Channel>);

#[derive(Debug)]
struct Channel {
    raw: NonNull<raw::ibv_comp_channel>,
    context: Context,
    creator: Creator,
}

// SAFETY: libibverbs allows calls on one channel from any threads at once.
unsafe impl Send for Channel {}
// SAFETY: as above.
unsafe impl Sync for Channel {}

impl Drop for Channel {
    fn drop(&mut self) {
        let destroy_channel = self.context.functions().ibv_destroy_comp_channel;
        // SAFETY: every completion queue holds its channel, so none is left.
        let destroy = || unsafe { destroy_channel(self.raw.as_ptr()) };
        self.creator.destroy("ibv_destroy_comp_channel", destroy);
    }
}

impl Context {
    /// Makes a completion channel, whose descriptor is non-blocking.
    ///
    /// # Errors
    /// [`Error::Call`] if the process is out of descriptors, or the device refuses.
    pub fn create_completion_channel(&self) -> Result<CompletionChannel> {
        // SAFETY: the context is open.
        let raw = created(unsafe { (self.functions().ibv_create_comp_channel)(self.as_raw()) })
            .map_err(|cause| Error::call("ibv_create_comp_channel", cause))?;
        let channel = CompletionChannel(Arc::new(Channel {
            raw,
            context: self.clone(),
            creator: Creator::current(),
        }));
        rustix::io::ioctl_fionbio(&channel, true).map_err(|e| Error::call("ioctl", e))?;
        Ok(channel)
    }
}

impl CompletionChannel {
    /// Takes and acknowledges one event, if there is any, and names its queue, which is no longer
    /// armed.
    ///
    /// # Errors
    /// [`Error::Call`] if the descriptor cannot be read.
    pub fn try_next_event(&self) -> Result<Option<CompletionQueueId>> {
        let functions = self.0.context.functions();
        let (mut queue, mut user_data) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: the channel is alive and both outputs are writable.
        let code =
            unsafe { (functions.ibv_get_cq_event)(self.as_raw(), &mut queue, &mut user_data) };
        match thread_errno(code) {
            Err(cause) if cause.kind() == ErrorKind::WouldBlock => Ok(None),
            Err(cause) => Err(Error::call("ibv_get_cq_event", cause)),
            // SAFETY: a queue cannot finish being destroyed until its event is acknowledged.
            Ok(()) => unsafe {
                let id = CompletionQueueId::of(queue);
                (functions.ibv_ack_cq_events)(queue, 1);
                Ok(Some(id))
            },
        }
    }

    /// Like [`try_next_event`](Self::try_next_event), but waits. `None` means that the deadline passed.
    ///
    /// # Errors
    /// [`Error::Call`] if the descriptor cannot be polled or read.
    pub fn next_event(&self, deadline: Instant) -> Result<Option<CompletionQueueId>> {
        loop {
            let event = self.try_next_event()?;
            let remaining = deadline.saturating_duration_since(Instant::now());
            if event.is_some() || remaining.is_zero() {
                return Ok(event);
            }
            let timeout = Timespec::try_from(remaining).ok();
            match poll(&mut [PollFd::new(self, PollFlags::IN)], timeout.as_ref()) {
                Ok(_) | Err(Errno::INTR) => {}
                Err(cause) => return Err(Error::call("poll", cause)),
            }
        }
    }

    /// The context that the channel belongs to.
    pub fn context(&self) -> &Context {
        &self.0.context
    }

    pub(crate) fn as_raw(&self) -> *mut raw::ibv_comp_channel {
        self.0.raw.as_ptr()
    }
}

impl AsFd for CompletionChannel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the descriptor stays open as long as the channel.
        unsafe { BorrowedFd::borrow_raw((*self.as_raw()).fd) }
    }
}
