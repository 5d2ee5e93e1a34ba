//! Events that belong to no request: port changes and fatal errors.

use std::io::ErrorKind;
use std::os::fd::{AsFd, BorrowedFd};

use crate::error::thread_errno;
use crate::{CompletionQueueId, Context, Error, Result, raw};

/// Something that happened to a device or to one of its objects.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum AsyncEvent {
    /// The device has failed or been removed.
    DeviceFailed,
    /// The port with this number carries data again.
    PortActive(u8),
    /// The port with this number lost its link.
    PortDown(u8),
    /// The GID table of the port with this number changed.
    GidTableChanged(u8),
    /// The LID, partition keys or subnet manager of the port with this number changed.
    PortReconfigured(u8),
    /// This completion queue overran or failed, and is of no further use.
    CompletionQueueFailed(CompletionQueueId),
    /// The queue pair with this number went to the error state, for a reason that no completion
    /// carries, such as a peer's bad request.
    QueuePairFailed(u32),
    /// The queue pair with this number got its first packet before it was ready to send.
    CommunicationEstablished(u32),
    /// Any other `ibv_event_type`.
    Other(u32),
}

/// A context's asynchronous events. The descriptor is readable while one is waiting.
///
/// A context has one stream of them, and each goes to only one reader.
#[derive(Debug)]
pub struct AsyncEvents(Context);

impl Context {
    /// The events of this context's device, ports, queues and queue pairs.
    pub fn async_events(&self) -> AsyncEvents {
        AsyncEvents(self.clone())
    }
}

impl AsyncEvents {
    /// Takes and acknowledges one event, if there is any.
    ///
    /// # Errors
    /// [`Error::Call`] if the descriptor cannot be read.
    pub fn try_next_event(&self) -> Result<Option<AsyncEvent>> {
        let functions = self.0.functions();
        let mut event = raw::ibv_async_event::default();
        // SAFETY: the context is open and `event` is writable.
        match thread_errno(unsafe { (functions.ibv_get_async_event)(self.0.as_raw(), &mut event) })
        {
            Err(cause) if cause.kind() == ErrorKind::WouldBlock => Ok(None),
            Err(cause) => Err(Error::call("ibv_get_async_event", cause)),
            // SAFETY: the event is read before it is acknowledged, and acknowledged once.
            Ok(()) => unsafe {
                let decoded = decode(&event);
                (functions.ibv_ack_async_event)(&mut event);
                Ok(Some(decoded))
            },
        }
    }
}

/// # Safety
/// `event` came from libibverbs and is not yet acknowledged, which keeps the object it names alive.
unsafe fn decode(event: &raw::ibv_async_event) -> AsyncEvent {
    let element = event.element;
    // SAFETY: each arm reads the union field that its event types set.
    unsafe {
        match event.event_type {
            raw::IBV_EVENT_DEVICE_FATAL => AsyncEvent::DeviceFailed,
            raw::IBV_EVENT_PORT_ACTIVE => AsyncEvent::PortActive(element.port_num as u8),
            raw::IBV_EVENT_PORT_ERR => AsyncEvent::PortDown(element.port_num as u8),
            raw::IBV_EVENT_GID_CHANGE => AsyncEvent::GidTableChanged(element.port_num as u8),
            raw::IBV_EVENT_LID_CHANGE
            | raw::IBV_EVENT_PKEY_CHANGE
            | raw::IBV_EVENT_SM_CHANGE
            | raw::IBV_EVENT_CLIENT_REREGISTER => {
                AsyncEvent::PortReconfigured(element.port_num as u8)
            }
            raw::IBV_EVENT_CQ_ERR => {
                AsyncEvent::CompletionQueueFailed(CompletionQueueId::of(element.cq))
            }
            raw::IBV_EVENT_QP_FATAL | raw::IBV_EVENT_QP_REQ_ERR | raw::IBV_EVENT_QP_ACCESS_ERR => {
                AsyncEvent::QueuePairFailed((*element.qp).qp_num)
            }
            raw::IBV_EVENT_COMM_EST => AsyncEvent::CommunicationEstablished((*element.qp).qp_num),
            other => AsyncEvent::Other(other),
        }
    }
}

impl AsFd for AsyncEvents {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.async_fd()
    }
}
