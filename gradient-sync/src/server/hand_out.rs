//! The pass in which each owner makes its shard of the weights, and gives it to every rank.

use tensor_transport::Tensor;

use super::batch::ServerKernels;
use super::buckets::GradientBucket;
use super::core::Core;
use super::memory::ServerMemory;
#[cfg(feature = "cuda")]
use super::update::AlreadyUpdated;
use super::update::{BucketUpdate, HostUpdate};
use crate::collective::{Arithmetic, ChunkKernel, Destination, Operand, Operands};
use crate::group::CompoundCall;
use crate::{Error, Result};

impl Core {
    /// Gives every rank the owners' weights of the live parameters. If it `updates` them first, it
    /// sums what is left to sum in the same pass. A failure or a panic loses the memory, since peers
    /// may still write to it.
    pub fn hand_out(&mut self, call: &mut CompoundCall<'_>, updates: bool) -> Result<()> {
        let mut memory = self.memory.take().ok_or(Error::StepFailed)?;
        if updates {
            self.count_updates();
        }
        // A GPU updates every bucket in one launch, which leaves only copies for the pass below.
        #[cfg(feature = "cuda")]
        if let ServerKernels::Device(kernels) = &self.kernels {
            let buckets = (0..self.layout.buckets.len()).map(|bucket| BucketUpdate {
                layout: &self.layout,
                bucket,
                tally: &self.tally,
                groups: updates.then_some(&self.groups),
                updates: &self.updates,
            });
            let ServerMemory {
                weights,
                gradients,
                state,
                ..
            } = &mut memory;
            (kernels.update(buckets, weights, gradients, state))
                .inspect_err(|error| call.abort(error))?;
            if (self.hand_out_mapped(call, &mut memory, None))
                .inspect_err(|error| call.abort(error))?
            {
                self.memory = Some(memory);
                return Ok(());
            }
        }
        for bucket in 0..self.layout.buckets.len() {
            if self.tally.has_live(&self.layout, bucket) {
                self.hand_out_bucket(call, &mut memory, bucket, updates)
                    .inspect_err(|error| call.abort(error))?;
            }
        }
        self.memory = Some(memory);
        Ok(())
    }

    pub fn count_updates(&mut self) {
        for (index, count) in self.updates.iter_mut().enumerate() {
            *count += u64::from(self.tally.live.contains(index));
        }
    }

    fn hand_out_bucket(
        &mut self,
        call: &mut CompoundCall<'_>,
        memory: &mut ServerMemory,
        bucket: usize,
        updates: bool,
    ) -> Result<()> {
        let update = BucketUpdate {
            layout: &self.layout,
            bucket,
            tally: &self.tally,
            groups: updates.then_some(&self.groups),
            updates: &self.updates,
        };
        let GradientBucket {
            values, rounded, ..
        } = GradientBucket::at(&mut memory.gradients, bucket);
        // What is not summed yet is summed on the way.
        let sums = updates && !self.tally.is_summed[bucket];
        let sum = sums.then(|| self.tally.samples.reduce_spec(&self.settings));
        let (input, summed) = match sums {
            true => (Some(Operand::of(rounded.as_mut().unwrap_or(values))), None),
            false => (None, Some(&*values)),
        };
        let kernel: &mut dyn ChunkKernel = match &self.kernels {
            ServerKernels::Host => &mut HostUpdate {
                update,
                summed: (summed.map_or(Ok(&[][..]), Tensor::as_bytes)?, 0),
                state: memory.state.as_bytes_mut()?,
                tiles: &mut self.tiles,
            },
            #[cfg(feature = "cuda")]
            ServerKernels::Device(_) => &mut AlreadyUpdated,
        };
        let operands = Operands::new(input, Operand::of(&mut memory.weights[bucket]));
        let sharding = (&self.layout.shards(bucket), Destination::Everyone);
        let (signature, arithmetic) = (call.signature, Arithmetic::new(sum, kernel));
        call.guard.run(signature, async |executor| {
            (executor.update(signature, operands, sharding, arithmetic)).await
        })
    }
}
