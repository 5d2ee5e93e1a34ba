//! Registering memory that somebody else owns.

use std::ffi::c_int;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::ptr::NonNull;
use std::{fmt, io};

use crate::error::created;
use crate::fork::Creator;
use crate::{Error, ProtectionDomain, Result, raw};

bitflags::bitflags! {
    /// What the device and peers may do with memory. The local device may always read it.
    #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
    pub struct AccessFlags: u32 {
        /// The local device may write it, for receives and READs.
        const LOCAL_WRITE = raw::IBV_ACCESS_LOCAL_WRITE;
        /// Peers may WRITE it. Registration adds `LOCAL_WRITE`, which verbs requires with it.
        const REMOTE_WRITE = raw::IBV_ACCESS_REMOTE_WRITE;
        /// Peers may READ it.
        const REMOTE_READ = raw::IBV_ACCESS_REMOTE_READ;
        /// The device may reorder its accesses, which is faster on some PCIe hosts. Data is then
        /// in place only once a completion says so. Ignored where it is not supported.
        const RELAXED_ORDERING = raw::IBV_ACCESS_RELAXED_ORDERING;
    }
}

impl AccessFlags {
    fn with_implied(self) -> Self {
        if self.contains(Self::REMOTE_WRITE) {
            self | Self::LOCAL_WRITE
        } else {
            self
        }
    }
}

/// A place in a peer's registered memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RemoteAddress {
    /// The address, as the peer registered it.
    pub address: u64,
    /// The remote key of the peer's region.
    pub rkey: u32,
}

/// A registration, which ends on drop. It does not own the memory, unlike
/// [`RegisteredBuffer`](crate::RegisteredBuffer) and [`ExposedBuffer`](crate::ExposedBuffer).
pub struct MemoryRegion {
    /// `None` once deregistration has been tried.
    raw: Option<NonNull<raw::ibv_mr>>,
    address: u64,
    len: usize,
    lkey: u32,
    rkey: u32,
    access: AccessFlags,
    domain: ProtectionDomain,
    creator: Creator,
}

// SAFETY: the C object is touched only to deregister it, which any thread may do.
unsafe impl Send for MemoryRegion {}
// SAFETY: shared access reads only the copied fields.
unsafe impl Sync for MemoryRegion {}

impl ProtectionDomain {
    /// Registers `len` bytes at `address`.
    ///
    /// # Errors
    /// [`Error::InvalidArgument`] for an empty range, [`Error::LockedMemoryLimit`] if `ulimit -l`
    /// is too low, and [`Error::Register`] if the device refuses for another reason.
    ///
    /// # Safety
    ///
    /// The range stays allocated until the region is dropped, and is not reused if
    /// [`MemoryRegion::deregister`] says that it failed; a drop only logs that. No Rust reference
    /// covers bytes while the device writes them, which with [`AccessFlags::REMOTE_WRITE`] is
    /// whenever a peer chooses.
    pub unsafe fn register_raw(
        &self,
        address: *mut u8,
        len: usize,
        access: AccessFlags,
    ) -> Result<MemoryRegion> {
        if len == 0 {
            return Err(Error::InvalidArgument("cannot register an empty range"));
        }
        let access = access.with_implied();
        let functions = self.context().functions();
        let (domain, start, device_address) = (self.as_raw(), address.cast(), address as u64);
        // SAFETY: the domain is alive, and the caller vouches for the range.
        let region = created(unsafe {
            match functions.ibv_reg_mr_iova2 {
                // Only this entry point drops optional flags that the kernel does not know.
                Some(register) => register(domain, start, len, device_address, access.bits()),
                None => {
                    let flags = (access - AccessFlags::RELAXED_ORDERING).bits() as c_int;
                    (functions.ibv_reg_mr)(domain, start, len, flags)
                }
            }
        });
        let region = region.map_err(|cause| pinning_error(len, access, cause))?;
        Ok(MemoryRegion::new(self, region, device_address, len, access))
    }

    /// Registers `len` bytes at `offset` in a dma-buf, such as GPU memory. Requests refer to the
    /// first of them as `address`, which must have the same offset within a page as `offset`.
    ///
    /// # Errors
    /// [`Error::Unsupported`] if libibverbs is too old, and [`Error::Register`] if the device or
    /// the kernel refuses.
    ///
    /// # Safety
    ///
    /// As for [`register_raw`](Self::register_raw), for every mapping of the dma-buf.
    pub unsafe fn register_dmabuf(
        &self,
        dmabuf: BorrowedFd<'_>,
        offset: u64,
        len: usize,
        address: u64,
        access: AccessFlags,
    ) -> Result<MemoryRegion> {
        let register = self.context().functions().ibv_reg_dmabuf_mr;
        let register = register.ok_or(Error::Unsupported("ibv_reg_dmabuf_mr"))?;
        let access = access.with_implied();
        let (fd, flags) = (dmabuf.as_raw_fd(), access.bits() as c_int);
        // SAFETY: the domain is alive, and the caller vouches for the memory.
        let region = created(unsafe { register(self.as_raw(), offset, len, address, fd, flags) })
            .map_err(|cause| Error::Register {
            bytes: len,
            access,
            cause,
        })?;
        Ok(MemoryRegion::new(self, region, address, len, access))
    }
}

fn pinning_error(bytes: usize, access: AccessFlags, cause: io::Error) -> Error {
    Error::locked_memory(Some(bytes), &cause).unwrap_or(Error::Register {
        bytes,
        access,
        cause,
    })
}

impl MemoryRegion {
    fn new(
        domain: &ProtectionDomain,
        raw: NonNull<raw::ibv_mr>,
        address: u64,
        len: usize,
        access: AccessFlags,
    ) -> Self {
        // SAFETY: both callers pass a region that they have just registered.
        let raw::ibv_mr { lkey, rkey, .. } = unsafe { raw.read() };
        Self {
            raw: Some(raw),
            address,
            len,
            lkey,
            rkey,
            access,
            domain: domain.clone(),
            creator: Creator::current(),
        }
    }

    /// The address that requests use for the first byte.
    #[inline]
    pub fn address(&self) -> u64 {
        self.address
    }

    /// The size in bytes.
    #[inline]
    pub fn byte_len(&self) -> usize {
        self.len
    }

    /// The key that local requests use.
    #[inline]
    pub fn lkey(&self) -> u32 {
        self.lkey
    }

    /// The key that peers use.
    #[inline]
    pub fn rkey(&self) -> u32 {
        self.rkey
    }

    /// What a peer needs to reach the first byte.
    pub fn remote_address(&self) -> RemoteAddress {
        RemoteAddress {
            address: self.address,
            rkey: self.rkey,
        }
    }

    /// The rights that the memory was registered with.
    pub fn access(&self) -> AccessFlags {
        self.access
    }

    /// The domain that the memory was registered in.
    pub fn protection_domain(&self) -> &ProtectionDomain {
        &self.domain
    }

    /// Ends the registration, and says whether that worked. If not, or in a forked child, the
    /// device can still reach the memory, so leak it.
    #[must_use = "memory that is still registered must not be reused"]
    pub fn deregister(mut self) -> bool {
        self.end()
    }

    fn end(&mut self) -> bool {
        let deregister = self.domain.context().functions().ibv_dereg_mr;
        self.raw.take().is_some_and(|raw| {
            // SAFETY: the region is registered, and `take` makes this the only attempt.
            self.creator
                .destroy("ibv_dereg_mr", || unsafe { deregister(raw.as_ptr()) })
        })
    }
}

impl Drop for MemoryRegion {
    fn drop(&mut self) {
        self.end();
    }
}

// Leaves out the remote key, which is a capability and does not belong in logs.
impl fmt::Debug for MemoryRegion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("MemoryRegion")
            .field("address", &format_args!("{:#x}", self.address))
            .field("size", &self.len)
            .field("access", &self.access)
            .finish_non_exhaustive()
    }
}
