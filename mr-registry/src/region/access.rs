//! Who may touch a region, and where it is.

use crate::DeviceId;

/// What a peer that holds a region's rkey may do. The device enforces it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Access {
    /// Nothing: the memory serves local work requests only.
    Local,
    /// RDMA READ.
    #[default]
    RemoteRead,
    /// RDMA READ and WRITE.
    RemoteReadWrite,
}

impl Access {
    /// Whether a peer may read.
    pub const fn allows_remote_read(self) -> bool {
        !matches!(self, Self::Local)
    }

    /// Whether a peer may write.
    pub const fn allows_remote_write(self) -> bool {
        matches!(self, Self::RemoteReadWrite)
    }

    pub(super) const fn without_writes(self) -> Self {
        if self.allows_remote_write() {
            Self::RemoteRead
        } else {
            self
        }
    }
}

/// Where memory is, and so who can dereference its addresses.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Location {
    /// Main memory.
    Host,
    /// A device's memory, which only that device can address.
    Device(DeviceId),
}
