//! An `rdma_cm_id` with a channel of its own, and a safe form of each call on it.

use std::ffi::{CStr, c_int};
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;
use std::{io, ptr};

use rustix::net::SocketAddrAny;
use verbs_core::raw::{self, CmFunctions};

use super::channel::{EventChannel, RawCmEvent};
use super::error::{CmError, Result, check};
use super::options::private_data_len;
use super::{ConnectOptions, ReadDepths};
use crate::peer::Role;

/// The device and port that an id's traffic uses.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct BoundDevice {
    /// The name to give [`verbs_core::Context::open`].
    pub name: String,
    /// The port's number.
    pub port: u8,
}

#[derive(Debug)]
pub(super) struct Handle {
    id: *mut raw::rdma_cm_id,
    channel: EventChannel,
}

// SAFETY: librdmacm ties neither an id nor a channel to a thread.
unsafe impl Send for Handle {}
// SAFETY: librdmacm writes to the id only in the calls that take `&mut self`.
unsafe impl Sync for Handle {}

impl Handle {
    pub(super) fn new() -> Result<Self> {
        let channel = EventChannel::new()?;
        let create = channel.functions().rdma_create_id;
        let mut id = ptr::null_mut();
        // SAFETY: the channel is alive and `id` is writable.
        check(unsafe { create(channel.as_raw(), &mut id, ptr::null_mut(), raw::RDMA_PS_TCP) })
            .map_err(CmError::call("rdma_create_id"))?;
        Ok(Self { id, channel })
    }

    /// Takes one event. For a connection request it also gives the new id, on a new channel.
    pub(super) fn try_next_event(&mut self) -> Result<Option<(RawCmEvent, Option<Self>)>> {
        let Some(event) = self.channel.try_next()? else {
            return Ok(None);
        };
        if event.kind != raw::RDMA_CM_EVENT_CONNECT_REQUEST {
            return Ok(Some((event, None)));
        }
        let (id, functions) = (event.id, self.functions());
        let adopted = EventChannel::new().and_then(|channel| {
            // SAFETY: the new id is ours alone, and no event of its is unacknowledged.
            check(unsafe { (functions.rdma_migrate_id)(id, channel.as_raw()) })
                .map_err(CmError::call("rdma_migrate_id"))?;
            Ok(Self { id, channel })
        });
        if adopted.is_err() {
            // SAFETY: as above. The kernel tells the peer that it was rejected.
            unsafe { (functions.rdma_destroy_id)(id) };
        }
        Ok(Some((event, Some(adopted?))))
    }

    pub(super) fn set_option(&mut self, option: u32, mut value: u8) -> Result<()> {
        let set = self.functions().rdma_set_option;
        let (level, value) = (raw::RDMA_OPTION_ID as c_int, (&raw mut value).cast());
        // SAFETY: the id is alive and `value` points to one byte.
        check(unsafe { set(self.id, level, option as c_int, value, 1) })
            .map_err(CmError::call("rdma_set_option"))
    }

    pub(super) fn listen(&mut self, address: SocketAddr, backlog: c_int) -> io::Result<()> {
        let mut address = SocketAddrAny::from(address);
        // SAFETY: the id is alive and `address` is a whole socket address.
        unsafe {
            check((self.functions().rdma_bind_addr)(
                self.id,
                address.as_mut_ptr().cast(),
            ))?;
            check((self.functions().rdma_listen)(self.id, backlog))
        }
    }

    pub(super) fn resolve_address(
        &mut self,
        source: Option<SocketAddr>,
        peer: SocketAddr,
        timeout: Duration,
    ) -> io::Result<()> {
        let (mut source, mut peer) = (source.map(SocketAddrAny::from), SocketAddrAny::from(peer));
        let source = source
            .as_mut()
            .map_or(ptr::null_mut(), SocketAddrAny::as_mut_ptr);
        let resolve = self.functions().rdma_resolve_addr;
        // SAFETY: the id is alive, and each address is whole or, for the source, null.
        check(unsafe {
            resolve(
                self.id,
                source.cast(),
                peer.as_mut_ptr().cast(),
                milliseconds(timeout),
            )
        })
    }

    pub(super) fn resolve_route(&mut self, timeout: Duration) -> io::Result<()> {
        // SAFETY: the id is alive.
        check(unsafe { (self.functions().rdma_resolve_route)(self.id, milliseconds(timeout)) })
    }

    /// The attributes, and their mask, that take a queue pair of this connection to `state`.
    pub(super) fn queue_pair_attributes(
        &mut self,
        state: raw::ibv_qp_state,
    ) -> Result<(raw::ibv_qp_attr, u32)> {
        let mut attr = raw::ibv_qp_attr {
            qp_state: state,
            ..Default::default()
        };
        let mut mask = 0;
        // SAFETY: the id is alive and both outputs are writable.
        check(unsafe { (self.functions().rdma_init_qp_attr)(self.id, &mut attr, &mut mask) })
            .map_err(CmError::call("rdma_init_qp_attr"))?;
        Ok((attr, mask as u32))
    }

    /// Makes the call that connects a queue pair from this `role`.
    pub(super) fn connect(
        &mut self,
        role: Role,
        options: &ConnectOptions<'_>,
        qp_number: u32,
        depths: ReadDepths,
    ) -> Result<()> {
        let (name, call) = match role {
            Role::Dialer => ("rdma_connect", self.functions().rdma_connect),
            Role::Acceptor => ("rdma_accept", self.functions().rdma_accept),
        };
        let mut param = options.to_raw(qp_number, depths)?;
        // SAFETY: the id is alive, and `options` keeps the private data alive.
        check(unsafe { call(self.id, &mut param) }).map_err(CmError::call(name))
    }

    pub(super) fn establish(&mut self) -> Result<()> {
        // SAFETY: the id is alive.
        check(unsafe { (self.functions().rdma_establish)(self.id) })
            .map_err(CmError::call("rdma_establish"))
    }

    pub(super) fn reject(&mut self, private_data: &[u8]) -> Result<()> {
        let len = private_data_len(private_data)?;
        // SAFETY: the id is alive, and `private_data` has `len` bytes.
        check(unsafe { (self.functions().rdma_reject)(self.id, private_data.as_ptr().cast(), len) })
            .map_err(CmError::call("rdma_reject"))
    }

    pub(super) fn disconnect(&mut self) -> Result<()> {
        if self.device().is_none() {
            return Err(CmError::OutOfOrder(
                "cannot disconnect an id that never connected",
            ));
        }
        // SAFETY: the id is alive, and has the device that librdmacm reads without checking.
        check(unsafe { (self.functions().rdma_disconnect)(self.id) })
            .map_err(CmError::call("rdma_disconnect"))
    }

    pub(super) fn device(&self) -> Option<BoundDevice> {
        let id = self.fields();
        if id.verbs.is_null() {
            return None;
        }
        // SAFETY: librdmacm keeps its context open while an id uses it, and ends the name with a zero.
        let name = unsafe { CStr::from_ptr((*(*id.verbs).device).name.as_ptr()) };
        Some(BoundDevice {
            name: name.to_string_lossy().into_owned(),
            port: id.port_num,
        })
    }

    pub(super) fn local_address(&self) -> Option<SocketAddr> {
        // SAFETY: the storage spans the whole union, which librdmacm zeroes at first.
        socket_address(unsafe { &self.fields().route.addr.__bindgen_anon_1.src_storage })
    }

    pub(super) fn peer_address(&self) -> Option<SocketAddr> {
        // SAFETY: as in `local_address`.
        socket_address(unsafe { &self.fields().route.addr.__bindgen_anon_2.dst_storage })
    }

    fn fields(&self) -> &raw::rdma_cm_id {
        // SAFETY: the id is alive, and changes only in calls that take `&mut self`.
        unsafe { &*self.id }
    }

    fn functions(&self) -> &'static CmFunctions {
        self.channel.functions()
    }
}

impl AsFd for Handle {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.channel.as_fd()
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        if self.channel.is_inherited() {
            return;
        }
        // SAFETY: the id is alive. Its events were acknowledged when taken, so this does not wait.
        if let Err(cause) = check(unsafe { (self.functions().rdma_destroy_id)(self.id) }) {
            tracing::warn!(%cause, "leaking an rdma_cm id that could not be destroyed");
        }
    }
}

fn socket_address(storage: &raw::sockaddr_storage) -> Option<SocketAddr> {
    let len = size_of_val(storage) as u32;
    // SAFETY: `storage` is initialised for all of its `len` bytes.
    let address = unsafe { SocketAddrAny::read(ptr::from_ref(storage).cast(), len) };
    address.try_into().ok()
}

/// At least 1, as the kernel refuses 0.
fn milliseconds(timeout: Duration) -> c_int {
    c_int::try_from(timeout.as_millis())
        .unwrap_or(c_int::MAX)
        .max(1)
}
