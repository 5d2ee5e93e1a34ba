//! A server's arithmetic on a GPU. Each call covers any number of parameters with one launch and one
//! wait. A wait that times out leaves its kernel running, and the pools then keep what it may touch.

use smallvec::SmallVec;
use tensor_transport::gpu_direct::kernels::{Compression, Rounding, Shard};
use tensor_transport::gpu_direct::{self, Stream};
use tensor_transport::{Gpu, Tensor};

use super::buckets::GradientBucket;
use super::layout::ModelLayout;
use super::tally::StepTally;
use super::update::BucketUpdate;
use crate::Result;

use crate::device_slice::{DeviceSlice, DeviceSliceMut};
use crate::kernels::{blame, device_dtype};

pub(super) struct DeviceKernels {
    gpu: Gpu,
    /// Of its own, so that a kernel waits for no work of the user's.
    stream: Stream,
}

#[derive(Default)]
pub(super) struct DeviceBatch {
    zeroed: Vec<(*mut u8, usize)>,
    compressed: Vec<Compression>,
}

impl DeviceBatch {
    pub fn zero(&mut self, bytes: &DeviceSliceMut<'_>) {
        self.zeroed.push((bytes.as_ptr(), bytes.len()));
    }

    pub fn compress(
        &mut self,
        gradients: &DeviceSlice<'_>,
        residuals: &DeviceSliceMut<'_>,
        rounded: &DeviceSliceMut<'_>,
    ) {
        self.compressed.push(Compression {
            gradients: gradients.as_ptr().cast(),
            residuals: residuals.as_ptr().cast(),
            rounded: rounded.as_ptr().cast(),
            count: gradients.len() / size_of::<f32>(),
        });
    }
}

impl DeviceKernels {
    pub fn new(gpu: &Gpu) -> Result<Self> {
        let stream = gpu.stream().map_err(|error| blame(gpu.id(), error))?;
        Ok(Self {
            gpu: gpu.clone(),
            stream,
        })
    }

    fn report<T>(&self, outcome: gpu_direct::Result<T>) -> Result<T> {
        outcome.map_err(|error| blame(self.gpu.id(), error))
    }

    /// # Safety
    /// The memory of its jobs is this GPU's, is apart, and is theirs alone throughout the call.
    pub unsafe fn run(&self, batch: &DeviceBatch) -> Result<()> {
        let stream = self.stream.as_raw();
        // SAFETY: passed on to the caller.
        unsafe {
            self.report(self.gpu.zero_many(stream, &batch.zeroed))?;
            self.report(self.gpu.compress_many(stream, &batch.compressed))
        }
    }

    /// Of this rank's parts of the live parameters' gradients, added in the host's order.
    pub fn sum_of_squares(
        &self,
        layout: &ModelLayout,
        tally: &StepTally,
        buckets: &mut [Option<GradientBucket>],
    ) -> Result<f64> {
        let mut arrays = Vec::new();
        for parameter in tally.own_live(layout) {
            let own = GradientBucket::at(buckets, parameter.bucket).sums_of(layout, parameter)?;
            arrays.push((own.as_ptr(), parameter.own.len()));
        }
        let (stream, element) = (self.stream.as_raw(), device_dtype(layout.precision.stored));
        // SAFETY: the arrays lie in the buckets, which are on this GPU and borrowed.
        let sums = self.report(unsafe { self.gpu.sum_squares_many(stream, element, &arrays) })?;
        Ok(sums.into_iter().fold(0.0, |total, sum| total + sum))
    }

    /// Makes this rank's shards of some buckets' new weights, in place. The gradients are summed.
    pub fn update<'a>(
        &self,
        buckets: impl Iterator<Item = BucketUpdate<'a>>,
        all_weights: &mut [Tensor],
        gradients: &mut [Option<GradientBucket>],
        state: &mut Tensor,
    ) -> Result<()> {
        let (mut updated, mut rounded) = (Vec::new(), Vec::new());
        for bucket in buckets {
            let layout = bucket.layout;
            let (element, all) = (
                device_dtype(layout.precision.stored),
                0..layout.buckets[bucket.bucket].count,
            );
            for (index, _) in bucket.parts_in(&all) {
                let parameter = &layout.parameters[index];
                let (own, count) = (&parameter.own, parameter.own.len());
                if own.is_empty() {
                    continue;
                }
                let weights = parameter.slice_mut(all_weights, own)?.as_ptr();
                let state = DeviceSliceMut::all_of(state)?.as_ptr();
                let row = |row| state.wrapping_add(parameter.row(row).start);
                let master = parameter.master_row().map(row);
                let Some((group, step)) = bucket.step_of(index) else {
                    rounded.extend(master.map(|it| Rounding {
                        element,
                        master: it.cast(),
                        weights,
                        count,
                    }));
                    continue;
                };
                let rule = (group.device_rule.as_ref())
                    .expect("a server on a GPU takes no other optimizer");
                let summed = GradientBucket::at(gradients, parameter.bucket);
                let gradients = summed.sums_of(layout, parameter)?.as_ptr();
                let shard = Shard::new(element, weights, gradients, count);
                let rows = parameter.state_rows().take(group.state_names.len());
                updated.push((
                    rule.update(step).gradient_scale(bucket.tally.scale),
                    master.map_or(shard, |it| shard.master(it)),
                    SmallVec::<[_; 2]>::from_iter(rows.map(row)),
                ));
            }
        }
        let updated = Vec::from_iter(
            updated
                .iter()
                .map(|(update, shard, rows)| (*update, shard.state(rows))),
        );
        let stream = self.stream.as_raw();
        // SAFETY: the arrays are this rank's own parts of memory that is on this GPU and borrowed,
        // and no peer writes those.
        unsafe {
            self.report(self.gpu.update_many(stream, &updated))?;
            self.report(self.gpu.round_many(stream, &rounded))
        }
    }
}
