//! Arguments that are too many to go with a launch.

use std::ffi::c_void;

use mr_registry::Buffer;
use mr_registry::device::{CopyKind, late};

use crate::driver::{address, device_address_of};
use crate::{Gpu, Result};

/// Room for words that a kernel reads.
pub(crate) struct Table {
    pinned: Buffer,
    /// A call must not fail because the device is full, so the kernel can read the pinned copy.
    on_device: Option<Buffer>,
}

impl Table {
    pub fn new(gpu: &Gpu, words: usize) -> Result<Self> {
        let len = words * size_of::<u64>();
        Ok(Self {
            pinned: gpu.staging_pool().alloc(len)?,
            on_device: gpu.pool().alloc(len).ok(),
        })
    }

    /// Gives the address at which the stream's later kernels find `words`. It never blocks.
    ///
    /// # Safety
    /// The stream is as for [`Gpu::fence`]. The table is filled once, and outlasts the stream's work.
    pub unsafe fn fill(
        &mut self,
        gpu: &Gpu,
        stream: *mut c_void,
        words: impl Iterator<Item = u64>,
    ) -> Result<u64> {
        late::check()?;
        let (places, _) = self.pinned.as_mut_slice()?.as_chunks_mut();
        (places.iter_mut().zip(words)).for_each(|(place, word)| *place = word.to_ne_bytes());
        let (from, len) = (self.pinned.as_ptr(), self.pinned.len());
        let Some(to) = self.on_device.as_mut().map(Buffer::as_mut_ptr) else {
            return gpu.0.context.run(|| device_address_of(from));
        };
        // SAFETY: both buffers have this length, and the caller keeps them.
        unsafe { gpu.copy_in_stream(stream, CopyKind::HostToDevice, from, to, len) }?;
        Ok(address(to))
    }

    pub fn into_buffers(self) -> impl Iterator<Item = Buffer> {
        self.on_device.into_iter().chain([self.pinned])
    }
}
