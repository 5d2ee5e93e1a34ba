//! Many copies behind one event.

use mr_registry::device::{CopyKind, CopyRange};

use crate::driver::enqueue_copy;
use crate::kernels::Table;
use crate::{Gpu, Result};

impl Gpu {
    /// # Safety
    /// As for [`Device::start_copies`](mr_registry::device::Device::start_copies).
    pub(crate) unsafe fn start_batch(&self, kind: CopyKind, ranges: &[CopyRange]) -> Result<u64> {
        let by_kernel = kind == CopyKind::DeviceToDevice && ranges.len() > 1;
        let (queue, mut table) = (
            &self.0.queues[kind],
            by_kernel.then(|| self.table_for(ranges)).flatten(),
        );
        // SAFETY: the caller vouches for the ranges, and the queue for its stream. It keeps the
        // table, or else has failed and stopped touching memory.
        let number = queue.start(|stream| unsafe {
            match by_kernel {
                true => self.start_copy_many(stream.cast(), ranges, table.as_mut()),
                false => (ranges.iter())
                    .try_for_each(|it| enqueue_copy(stream, kind, it.from, it.to, it.len)),
            }
        })?;
        queue.keep_until(number, table.into_iter().flat_map(Table::into_buffers).collect());
        Ok(number)
    }
}
