//! An open device.

use std::fmt;
use std::hash::{Hash, Hasher};
use std::os::fd::BorrowedFd;
use std::ptr::NonNull;
use std::sync::Arc;

use crate::device::c_text;
use crate::error::{created, returned_errno};
use crate::fork::Creator;
use crate::raw::{self, VerbsFunctions};
use crate::{Device, Error, Result, devices};

/// An open device. Clones share it, and compare equal only to each other.
#[derive(Clone)]
pub struct Context(Arc<OpenDevice>);

struct OpenDevice {
    raw: NonNull<raw::ibv_context>,
    device: Device,
    creator: Creator,
}

// SAFETY: libibverbs allows calls on one context from any threads at once.
unsafe impl Send for OpenDevice {}
// SAFETY: as above.
unsafe impl Sync for OpenDevice {}

impl Drop for OpenDevice {
    fn drop(&mut self) {
        let close = self.device.functions().ibv_close_device;
        // SAFETY: every child holds the context, so none is left.
        let destroy = || unsafe { close(self.raw.as_ptr()) };
        self.creator.destroy("ibv_close_device", destroy);
    }
}

/// A device's identity and limits.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct DeviceAttributes {
    /// The firmware's version.
    pub firmware: String,
    /// The vendor's IEEE id.
    pub vendor_id: u32,
    /// The vendor's part number.
    pub vendor_part_id: u32,
    /// How many ports there are. They are numbered from 1.
    pub port_count: u8,
    /// The largest memory region, in bytes.
    pub max_region_size: u64,
    /// The most memory regions.
    pub max_regions: u32,
    /// The most queue pairs.
    pub max_queue_pairs: u32,
    /// The most requests in one send or receive queue.
    pub max_queue_depth: u32,
    /// The most segments in a request other than a READ.
    pub max_segments: u32,
    /// The most segments in a READ.
    pub max_read_segments: u32,
    /// The most entries in a completion queue.
    pub max_completions: u32,
    /// The most READs that one queue pair can have in flight (`max_qp_init_rd_atom`).
    pub max_outgoing_reads: u8,
    /// The most READs that one queue pair can serve at once (`max_qp_rd_atom`).
    pub max_incoming_reads: u8,
}

impl Device {
    /// Opens the device. Each call makes a separate context.
    ///
    /// # Errors
    /// [`Error::Open`] if the device's node is missing, or this user may not open it.
    pub fn open(&self) -> Result<Context> {
        // SAFETY: `self` keeps the device alive.
        let raw = created(unsafe { (self.functions().ibv_open_device)(self.as_raw()) });
        let context = Context(Arc::new(OpenDevice {
            raw: raw.map_err(|cause| Error::Open {
                device: self.name().to_owned(),
                node: self.node_path(),
                cause,
            })?,
            device: self.clone(),
            creator: Creator::current(),
        }));
        rustix::io::ioctl_fionbio(context.async_fd(), true).map_err(|e| Error::call("ioctl", e))?;
        Ok(context)
    }
}

impl Context {
    /// Opens the device with this name.
    ///
    /// # Errors
    /// [`Error::NoSuchDevice`], which lists those that there are. Otherwise as [`devices`] and
    /// [`Device::open`].
    pub fn open(name: &str) -> Result<Self> {
        let devices = devices()?;
        match devices.iter().find(|device| device.name() == name) {
            Some(device) => device.open(),
            None => Err(Error::NoSuchDevice {
                name: name.to_owned(),
                available: devices.iter().map(|d| d.name().to_owned()).collect(),
            }),
        }
    }

    /// The device that was opened.
    pub fn device(&self) -> &Device {
        &self.0.device
    }

    /// Asks the device for its identity and limits.
    ///
    /// # Errors
    /// [`Error::Call`] if the device does not answer.
    pub fn attributes(&self) -> Result<DeviceAttributes> {
        let mut attr = raw::ibv_device_attr::default();
        // SAFETY: the context is open and `attr` is writable.
        returned_errno(unsafe { (self.functions().ibv_query_device)(self.as_raw(), &mut attr) })
            .map_err(|cause| Error::call("ibv_query_device", cause))?;
        let count = |value: i32| value.max(0) as u32;
        let depth = |value: i32| value.clamp(0, u8::MAX.into()) as u8;
        Ok(DeviceAttributes {
            firmware: c_text(&attr.fw_ver),
            vendor_id: attr.vendor_id,
            vendor_part_id: attr.vendor_part_id,
            port_count: attr.phys_port_cnt,
            max_region_size: attr.max_mr_size,
            max_regions: count(attr.max_mr),
            max_queue_pairs: count(attr.max_qp),
            max_queue_depth: count(attr.max_qp_wr),
            max_segments: count(attr.max_sge),
            max_read_segments: count(attr.max_sge_rd),
            max_completions: count(attr.max_cqe),
            max_outgoing_reads: depth(attr.max_qp_init_rd_atom),
            max_incoming_reads: depth(attr.max_qp_rd_atom),
        })
    }

    /// The C object, which lives as long as any clone or child of this context.
    pub fn as_raw(&self) -> *mut raw::ibv_context {
        self.0.raw.as_ptr()
    }

    pub(crate) fn functions(&self) -> &'static VerbsFunctions {
        self.0.device.functions()
    }

    /// The provider's fast-path functions, which C reaches through inline wrappers.
    pub(crate) fn ops(&self) -> &raw::ibv_context_ops {
        // SAFETY: the table is filled when the device is opened and never changes.
        unsafe { &(*self.as_raw()).ops }
    }

    pub(crate) fn async_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the descriptor stays open as long as the context.
        unsafe { BorrowedFd::borrow_raw((*self.as_raw()).async_fd) }
    }
}

impl PartialEq for Context {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Context {}

impl Hash for Context {
    fn hash<H: Hasher>(&self, state: &mut H) {
        Arc::as_ptr(&self.0).hash(state);
    }
}

impl fmt::Debug for Context {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = self.device().name();
        f.debug_tuple("Context").field(&name).finish()
    }
}
