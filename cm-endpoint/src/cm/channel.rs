//! The descriptor on which librdmacm delivers events.

use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, BorrowedFd};
use std::ptr::{self, NonNull};

use verbs_core::ForkEpoch;
use verbs_core::Unavailable;
use verbs_core::raw::{self, CmFunctions};

use super::ReadDepths;
use super::error::{CmError, Result, check};

/// A copy of an event, which outlives the acknowledgement that frees the original.
pub(super) struct RawCmEvent {
    pub(super) kind: raw::rdma_cm_event_type,
    pub(super) status: i32,
    /// For a connection request, a new id that the reader must destroy.
    pub(super) id: *mut raw::rdma_cm_id,
    pub(super) private_data: Vec<u8>,
    /// What the peer allows, already turned to this side's point of view.
    pub(super) depths: ReadDepths,
}

/// A non-blocking event channel.
#[derive(Debug)]
pub(super) struct EventChannel {
    raw: NonNull<raw::rdma_event_channel>,
    functions: &'static CmFunctions,
    made_in: ForkEpoch,
}

impl EventChannel {
    pub(super) fn new() -> Result<Self> {
        let functions = raw::cm()?;
        // SAFETY: the call has no preconditions.
        let Some(raw) = NonNull::new(unsafe { (functions.rdma_create_event_channel)() }) else {
            let cause = io::Error::last_os_error();
            return Err(match cause.raw_os_error() {
                Some(libc::ENODEV | libc::ENOENT | libc::ENOSYS) => {
                    Unavailable::NoConnectionManager.into()
                }
                _ => CmError::call("rdma_create_event_channel")(cause),
            });
        };
        let channel = Self {
            raw,
            functions,
            made_in: ForkEpoch::now(),
        };
        rustix::io::ioctl_fionbio(&channel, true).map_err(CmError::call("ioctl"))?;
        Ok(channel)
    }

    /// Takes one event and acknowledges it at once, since destroying or moving an id waits for that.
    pub(super) fn try_next(&mut self) -> Result<Option<RawCmEvent>> {
        let mut event = ptr::null_mut();
        // SAFETY: the channel is alive and `event` is writable.
        match check(unsafe { (self.functions.rdma_get_cm_event)(self.as_raw(), &mut event) }) {
            Err(cause) if cause.kind() == ErrorKind::WouldBlock => return Ok(None),
            result => result.map_err(CmError::call("rdma_get_cm_event"))?,
        }
        // SAFETY: the event and its private data live until the acknowledgement. Ids here are
        // connected ones, whose events use `conn`; it is zero in events that carry nothing.
        unsafe {
            let conn = (*event).param.conn;
            let private_data = match conn.private_data.cast::<u8>() {
                data if data.is_null() => Vec::new(),
                data => std::slice::from_raw_parts(data, conn.private_data_len.into()).to_vec(),
            };
            let copy = RawCmEvent {
                kind: (*event).event,
                status: (*event).status,
                id: (*event).id,
                private_data,
                depths: ReadDepths {
                    outgoing: conn.initiator_depth,
                    incoming: conn.responder_resources,
                },
            };
            (self.functions.rdma_ack_cm_event)(event);
            Ok(Some(copy))
        }
    }

    /// A forked child shares the kernel's objects with its parent, and must leave them alone.
    pub(super) fn is_inherited(&self) -> bool {
        self.made_in.is_inherited()
    }

    pub(super) fn functions(&self) -> &'static CmFunctions {
        self.functions
    }

    pub(super) fn as_raw(&self) -> *mut raw::rdma_event_channel {
        self.raw.as_ptr()
    }
}

impl AsFd for EventChannel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the descriptor stays open as long as the channel.
        unsafe { BorrowedFd::borrow_raw((*self.as_raw()).fd) }
    }
}

impl Drop for EventChannel {
    fn drop(&mut self) {
        if !self.is_inherited() {
            // SAFETY: the id that owned the channel has been destroyed.
            unsafe { (self.functions.rdma_destroy_event_channel)(self.as_raw()) }
        }
    }
}
