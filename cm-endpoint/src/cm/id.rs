//! One end of a connection: its addresses, options and events.

use std::net::{IpAddr, Ipv4Addr, SocketAddr, SocketAddrV6};
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use verbs_core::raw;

use super::error::{CmError, Result};
use super::event::interpret;
use super::handle::{BoundDevice, Handle};
use super::{CmEvent, ReadDepths};

/// One end of an rdma_cm connection. Its descriptor is readable while an event is waiting.
///
/// Dropping it rejects or ends the connection for the peer, but does not touch the queue pair.
#[derive(Debug)]
pub struct CmId {
    pub(super) handle: Handle,
    /// Kept here, since librdmacm forgets an address that it could not resolve.
    pub(super) peer: SocketAddr,
    /// Only ever lowered: by each side's offer in turn.
    pub(super) depths: ReadDepths,
    pub(super) disconnected: bool,
}

impl CmId {
    /// Makes an id to dial with.
    ///
    /// # Errors
    /// [`CmError::Unavailable`] if librdmacm or its kernel module is missing, and [`CmError::Call`]
    /// if the process is out of descriptors.
    pub fn new() -> Result<Self> {
        Ok(Self::from_handle(Handle::new()?, ReadDepths::MOST))
    }

    pub(super) fn from_handle(handle: Handle, depths: ReadDepths) -> Self {
        let peer = handle
            .peer_address()
            .unwrap_or((Ipv4Addr::UNSPECIFIED, 0).into());
        Self {
            handle,
            peer,
            depths,
            disconnected: false,
        }
    }

    /// Sets the IP type of service, which picks the traffic class. Call it before the route is
    /// resolved.
    ///
    /// # Errors
    /// [`CmError::Call`] if the kernel refuses the option.
    pub fn set_type_of_service(&mut self, type_of_service: u8) -> Result<()> {
        self.handle
            .set_option(raw::RDMA_OPTION_ID_TOS, type_of_service)
    }

    /// Has a packet sent again after 4.096 µs × 2^`exponent`, which is from 1 to 31. Call it before
    /// connecting or accepting. It needs Linux 5.1.
    ///
    /// # Errors
    /// [`CmError::Call`] if the kernel refuses the option.
    pub fn set_ack_timeout(&mut self, exponent: u8) -> Result<()> {
        // Zero would switch the timer off, and a lost packet would then hang the connection.
        self.handle
            .set_option(raw::RDMA_OPTION_ID_ACK_TIMEOUT, exponent.clamp(1, 31))
    }

    /// Starts to find the device that leads to `peer`, from `source` if one is given.
    ///
    /// # Errors
    /// [`CmError::NoRoute`] if the kernel knows at once that no device leads there.
    pub fn start_resolve_address(
        &mut self,
        source: Option<IpAddr>,
        peer: SocketAddr,
        timeout: Duration,
    ) -> Result<()> {
        self.peer = peer;
        let source = source.map(|ip| match (ip, peer) {
            // A link-local source means nothing without its interface.
            (IpAddr::V6(ip), SocketAddr::V6(peer)) => {
                SocketAddrV6::new(ip, 0, 0, peer.scope_id()).into()
            }
            _ => SocketAddr::new(ip, 0),
        });
        let started = self.handle.resolve_address(source, peer, timeout);
        started.map_err(|cause| CmError::NoRoute { peer, cause })
    }

    /// Starts to find a path to the peer, after [`CmEvent::AddressResolved`].
    ///
    /// # Errors
    /// [`CmError::OutOfOrder`] if the address is not resolved, and [`CmError::NoRoute`] if the
    /// kernel refuses to look.
    pub fn start_resolve_route(&mut self, timeout: Duration) -> Result<()> {
        self.resolved_device()?;
        let started = self.handle.resolve_route(timeout);
        started.map_err(|cause| CmError::NoRoute {
            peer: self.peer,
            cause,
        })
    }

    /// Takes one event, if there is any.
    ///
    /// # Errors
    /// How the step failed, such as [`CmError::NoRoute`], [`CmError::NotListening`],
    /// [`CmError::Rejected`] or [`CmError::Unreachable`]. Drop the id then.
    pub fn try_next_event(&mut self) -> Result<Option<CmEvent>> {
        while let Some((event, _)) = self.handle.try_next_event()? {
            match event.kind {
                raw::RDMA_CM_EVENT_CONNECT_RESPONSE => {
                    self.depths = self.depths.within(event.depths)
                }
                raw::RDMA_CM_EVENT_DISCONNECTED => self.disconnected = true,
                _ => {}
            }
            if let Some(event) = interpret(event, self.peer)? {
                return Ok(Some(event));
            }
        }
        Ok(None)
    }

    /// The device to make the queue pair on. A dialling id has one once its address is resolved.
    pub fn device(&self) -> Option<BoundDevice> {
        self.handle.device()
    }

    /// This end's address, once there is one.
    pub fn local_address(&self) -> Option<SocketAddr> {
        self.handle.local_address()
    }

    /// The other end's address, once it is resolved.
    pub fn peer_address(&self) -> Option<SocketAddr> {
        self.handle.peer_address()
    }

    /// The READ depths that the two sides agreed on. They are final once this side has accepted,
    /// or has been accepted.
    pub fn read_depths(&self) -> ReadDepths {
        self.depths
    }

    pub(super) fn resolved_device(&self) -> Result<BoundDevice> {
        self.device()
            .ok_or(CmError::OutOfOrder("resolve the peer's address first"))
    }
}

impl AsFd for CmId {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.handle.as_fd()
    }
}
