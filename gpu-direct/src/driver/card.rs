//! What can be asked about a device without making a context on it.

use std::ffi::{CStr, c_char};

use mr_registry::DeviceId;

use super::{cuda, start, sys};
use crate::{Error, Result};

/// A device of a driver that has started.
#[derive(Clone, Copy)]
pub(crate) struct Card(pub(super) sys::CUdevice);

impl Card {
    pub fn new(ordinal: usize) -> Result<Self> {
        let count = start()?;
        if ordinal >= count {
            return Err(Error::UnknownOrdinal { ordinal, count });
        }
        let mut device = 0;
        // SAFETY: the call only stores its answer.
        unsafe { cuda!(cuDeviceGet(&mut device, ordinal as i32)) }?;
        Ok(Self(device))
    }

    /// The second version of the call tells the MIG instances of one GPU apart.
    pub fn id(self) -> Result<DeviceId> {
        let mut uuid = sys::CUuuid { bytes: [0; 16] };
        // SAFETY: the call only stores its answer.
        unsafe { cuda!(cuDeviceGetUuid_v2(&mut uuid, self.0)) }?;
        Ok(DeviceId::from_bytes(uuid.bytes.map(|byte| byte as u8)))
    }

    pub fn name(self) -> Result<String> {
        // SAFETY: the call stores at most `len` bytes.
        text(|room, len| unsafe { cuda!(cuDeviceGetName(room, len, self.0)) })
    }

    /// In lower case, as sysfs has it.
    pub fn pci_address(self) -> Result<String> {
        // SAFETY: the call stores at most `len` bytes.
        let address = text(|room, len| unsafe { cuda!(cuDeviceGetPCIBusId(room, len, self.0)) })?;
        Ok(address.to_lowercase())
    }

    pub fn attribute(self, attribute: sys::CUdevice_attribute) -> Result<i32> {
        let mut value = 0;
        // SAFETY: the call only stores its answer.
        unsafe { cuda!(cuDeviceGetAttribute(&mut value, attribute, self.0)) }?;
        Ok(value)
    }

    pub fn is_active(self) -> Result<bool> {
        let (mut flags, mut active) = (0, 0);
        // SAFETY: the call only stores its answers.
        unsafe { cuda!(cuDevicePrimaryCtxGetState(self.0, &mut flags, &mut active)) }?;
        Ok(active != 0)
    }
}

fn text(fill: impl FnOnce(*mut c_char, i32) -> Result<()>) -> Result<String> {
    let mut room = [0u8; 256];
    fill(room.as_mut_ptr().cast(), room.len() as i32 - 1)?;
    let text = CStr::from_bytes_until_nul(&room).unwrap_or_default();
    Ok(text.to_string_lossy().into())
}
