//! What rdma_cm reports about one connection.

use std::io;
use std::net::SocketAddr;

use verbs_core::raw;

use super::channel::RawCmEvent;
use super::error::{CmError, Result};

/// InfiniBand's reject reason for a port that nobody listens on.
const INVALID_SERVICE_ID: i32 = 8;

/// A step in a connection's life. Failures arrive as a [`CmError`] instead.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum CmEvent {
    /// The id now has a [`device`](super::CmId::device). Resolve the route next.
    AddressResolved,
    /// The id is ready to connect.
    RouteResolved,
    /// The listener accepted. Call [`finish_connect`](super::CmId::finish_connect).
    #[non_exhaustive]
    Accepted {
        /// What the listener sent, padded with zeros.
        private_data: Vec<u8>,
    },
    /// The dialling side confirmed the connection. Its first messages may arrive before this.
    Established,
    /// The connection has ended. The queue pair does not know that, and the peer awaits an answer,
    /// until this side calls [`start_disconnect`](super::CmId::start_disconnect) too.
    Disconnected,
    /// The interface's hardware address changed, as when a bond fails over.
    AddressChanged,
}

/// Gives `None` for the events that call for nothing, such as the end of the time-wait state.
pub(super) fn interpret(event: RawCmEvent, peer: SocketAddr) -> Result<Option<CmEvent>> {
    let (status, private_data) = (event.status, event.private_data);
    match event.kind {
        raw::RDMA_CM_EVENT_ADDR_RESOLVED => Ok(Some(CmEvent::AddressResolved)),
        raw::RDMA_CM_EVENT_ROUTE_RESOLVED => Ok(Some(CmEvent::RouteResolved)),
        raw::RDMA_CM_EVENT_CONNECT_RESPONSE => Ok(Some(CmEvent::Accepted { private_data })),
        raw::RDMA_CM_EVENT_ESTABLISHED => Ok(Some(CmEvent::Established)),
        raw::RDMA_CM_EVENT_DISCONNECTED => Ok(Some(CmEvent::Disconnected)),
        raw::RDMA_CM_EVENT_ADDR_CHANGE => Ok(Some(CmEvent::AddressChanged)),
        raw::RDMA_CM_EVENT_ADDR_ERROR | raw::RDMA_CM_EVENT_ROUTE_ERROR => Err(CmError::NoRoute {
            peer,
            cause: status_error(status),
        }),
        raw::RDMA_CM_EVENT_REJECTED if status == INVALID_SERVICE_ID => {
            Err(CmError::NotListening { peer })
        }
        raw::RDMA_CM_EVENT_REJECTED => Err(CmError::Rejected {
            peer,
            reason: status,
            private_data,
        }),
        raw::RDMA_CM_EVENT_UNREACHABLE | raw::RDMA_CM_EVENT_CONNECT_ERROR => {
            Err(CmError::Unreachable { peer, status })
        }
        raw::RDMA_CM_EVENT_DEVICE_REMOVAL => Err(CmError::DeviceRemoved),
        _ => Ok(None),
    }
}

fn status_error(status: i32) -> io::Error {
    match status {
        ..0 => io::Error::from_raw_os_error(status.saturating_abs()),
        _ => io::Error::other(format!("transport status {status}")),
    }
}
