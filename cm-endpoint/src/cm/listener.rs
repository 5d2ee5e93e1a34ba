//! Waiting for connection requests.

use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};

use verbs_core::raw;

use super::CmId;
use super::error::{CmError, Result};
use super::handle::Handle;

/// The kernel's default ceiling, so that every rank of a large job can dial at once.
const BACKLOG: i32 = 1024;

/// A peer's request to connect. Accept or reject it through its id; dropping it rejects.
#[derive(Debug)]
#[non_exhaustive]
pub struct ConnectRequest {
    /// This end of the new connection, which does not depend on the listener.
    pub id: CmId,
    /// What the peer sent, padded with zeros.
    pub private_data: Vec<u8>,
}

/// An rdma_cm listener. Its descriptor is readable while a request is waiting.
#[derive(Debug)]
pub struct CmListener {
    handle: Handle,
    address: SocketAddr,
}

impl CmListener {
    /// Listens on `address`. Port 0 picks a free port, and an unspecified IP means every device.
    ///
    /// # Errors
    /// [`CmError::Bind`] if the address is taken, or is not that of an RDMA device. Otherwise as
    /// [`CmId::new`].
    pub fn bind(address: SocketAddr) -> Result<Self> {
        Self::listen(Handle::new()?, address)
    }

    /// Like [`bind`](Self::bind), with the IP type of service that accepted connections use.
    ///
    /// # Errors
    /// As [`bind`](Self::bind), or [`CmError::Call`] if the kernel refuses the option.
    pub fn bind_with_type_of_service(address: SocketAddr, type_of_service: u8) -> Result<Self> {
        let mut handle = Handle::new()?;
        handle.set_option(raw::RDMA_OPTION_ID_TOS, type_of_service)?;
        Self::listen(handle, address)
    }

    fn listen(mut handle: Handle, address: SocketAddr) -> Result<Self> {
        let listening = handle.listen(address, BACKLOG);
        listening.map_err(|cause| CmError::Bind { address, cause })?;
        let address = handle.local_address().unwrap_or(address);
        Ok(Self { handle, address })
    }

    /// The address, with the port that was picked.
    pub fn local_address(&self) -> SocketAddr {
        self.address
    }

    /// Takes one request, if there is any.
    ///
    /// # Errors
    /// [`CmError::DeviceRemoved`], or [`CmError::Call`] if the descriptor cannot be read or the
    /// request cannot be given one. The listener outlives every error but the first.
    pub fn try_next_request(&mut self) -> Result<Option<ConnectRequest>> {
        while let Some((event, new_handle)) = self.handle.try_next_event()? {
            if let Some(handle) = new_handle {
                let id = CmId::from_handle(handle, event.depths);
                return Ok(Some(ConnectRequest {
                    id,
                    private_data: event.private_data,
                }));
            }
            if event.kind == raw::RDMA_CM_EVENT_DEVICE_REMOVAL {
                return Err(CmError::DeviceRemoved);
            }
        }
        Ok(None)
    }
}

impl AsFd for CmListener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.handle.as_fd()
    }
}
