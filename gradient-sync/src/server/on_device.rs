//! An owner's work in a step, where the server is on a GPU. The gradients have been summed before.

use std::ops::Range;

use fixedbitset::FixedBitSet;
use smallvec::SmallVec;

use super::layout::Layout;
use super::rule::ParameterGroup;
use crate::collective::{ChunkKernel, Sources};
use crate::device_slice::{DeviceSlice, DeviceSliceMut};
use crate::kernels::{Accelerator, Arrays};
use crate::{Result, Step};

/// As [`Update`](super::update::Update), with a kernel for each parameter in a chunk.
pub(super) struct DeviceUpdate<'a> {
    pub accelerator: &'a Accelerator,
    pub layout: &'a Layout,
    pub bucket: usize,
    pub live: &'a FixedBitSet,
    pub groups: Option<&'a [ParameterGroup]>,
    pub updates: &'a [u64],
    pub summed: DeviceSlice<'a>,
    pub scale: f64,
    pub state: DeviceSliceMut<'a>,
}

impl DeviceUpdate<'_> {
    /// # Safety
    /// `weights` is the place of `part`, which this rank owns. The caller waits for the kernel.
    unsafe fn start(&self, index: usize, part: &Range<usize>, weights: *mut u8) -> Result<()> {
        let (parameter, precision) = (&self.layout.parameters[index], self.layout.precision);
        let row = |row| {
            self.state
                .as_ptr()
                .wrapping_add(parameter.row(precision, row, part).start)
        };
        let master = precision.is_mixed().then(|| row(0));
        let group = self
            .groups
            .zip(parameter.declared.group)
            .map(|(groups, group)| &groups[group]);
        let Some((group, formula)) = group.and_then(|group| Some((group, group.formula?))) else {
            let round = |master: *mut u8| {
                // SAFETY: the row and the weights both hold the part.
                unsafe {
                    self.accelerator
                        .fold(&precision.rounding(), &[master], &[weights], part.len())
                }
            };
            return master.map_or(Ok(()), round);
        };
        let rows = (usize::from(precision.is_mixed())..).take(group.state_names.len());
        let arrays = Arrays {
            dtype: precision.stored,
            count: part.len(),
            weights,
            master,
            gradients: self.summed.part(self.layout.stored(part)).as_ptr(),
            state: &SmallVec::<[_; 2]>::from_iter(rows.map(row)),
        };
        let step = Step::new(self.updates[index], group.learning_rate);
        // SAFETY: each array holds the part, and all are borrowed for longer than the kernel runs.
        unsafe {
            self.accelerator
                .start_update(formula, step, self.scale, &arrays)
        }
    }
}

impl ChunkKernel for DeviceUpdate<'_> {
    unsafe fn process(
        &mut self,
        chunk: Range<usize>,
        _: Option<Sources<'_>>,
        targets: &[*mut u8],
    ) -> Result<()> {
        let started = self
            .layout
            .parts_in(self.bucket, &chunk, self.live)
            .try_for_each(|(index, part)| {
                let at = self.layout.stored(&(0..part.start - chunk.start)).end;
                // SAFETY: the part lies in the chunk. On a device, the only target is this rank's own.
                unsafe { self.start(index, &part, targets[0].wrapping_add(at)) }
            });
        started.and(self.accelerator.synchronize())
    }
}
