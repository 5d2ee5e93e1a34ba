//! An owner's work in a step, where the server is on a GPU. The gradients have been summed before.

use std::ops::Range;

use smallvec::SmallVec;
use tensor_transport::Tensor;
use tensor_transport::gpu_direct::kernels::Shard;

use super::update::BucketUpdate;
use crate::Result;
use crate::collective::{ChunkKernel, Sources};
use crate::device_slice::{DeviceSlice, DeviceSliceMut};
use crate::kernels::{Accelerator, device_dtype};

/// Starts a kernel for each parameter in a chunk.
pub(super) struct DeviceUpdate<'a> {
    pub update: BucketUpdate<'a>,
    pub accelerator: &'a Accelerator,
    pub summed: &'a Tensor,
    pub state: DeviceSliceMut<'a>,
}

impl DeviceUpdate<'_> {
    /// # Safety
    /// `weights` is the place of `part`, which this rank owns. The caller waits for the kernel.
    unsafe fn start(&self, index: usize, part: &Range<usize>, weights: *mut u8) -> Result<()> {
        let (parameter, count) = (&self.update.layout.parameters[index], part.len());
        let row = |row| (self.state.as_ptr()).wrapping_add(parameter.in_row(row, part).start);
        let (precision, master) = (parameter.precision, parameter.master_row().map(row));
        let Some((group, step)) = self.update.step_of(index) else {
            let Some(master) = master else { return Ok(()) };
            let fold = precision.rounding();
            // SAFETY: the row and the weights both hold the part.
            return unsafe { self.accelerator.fold(&fold, &[master], &[weights], count) };
        };
        let rule =
            (group.device_rule.as_ref()).expect("a server on a GPU takes no other optimizer");
        let update = rule.update(step).gradient_scale(self.update.tally.scale);
        let rows = parameter.state_rows().take(group.state_names.len());
        let state = SmallVec::<[_; 2]>::from_iter(rows.map(row));
        let gradients = DeviceSlice::of(self.summed, parameter.bytes(part))?.as_ptr();
        let shard = Shard::new(device_dtype(precision.stored), weights, gradients, count);
        let shard = master.map_or(shard, |it| shard.master(it)).state(&state);
        // SAFETY: each array holds the part, and all are borrowed for longer than the kernel runs.
        unsafe { self.accelerator.start_update(&update, &shard) }
    }
}

impl ChunkKernel for DeviceUpdate<'_> {
    unsafe fn process(
        &mut self,
        chunk: Range<usize>,
        _: Option<Sources<'_>>,
        targets: &[*mut u8],
    ) -> Result<()> {
        let element = self.update.layout.precision.stored.size();
        let started = self.update.parts_in(&chunk).try_for_each(|(index, part)| {
            let weights = targets[0].wrapping_add((part.start - chunk.start) * element);
            // SAFETY: the part lies in the chunk. On a device, the only target is this rank's own.
            unsafe { self.start(index, &part, weights) }
        });
        started.and(self.accelerator.synchronize())
    }
}
