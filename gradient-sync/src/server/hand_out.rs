//! The pass in which each owner makes its shard of the weights, and gives it to every rank.

use super::buckets::GradBucket;
use super::core::Core;
use super::layout::Layout;
use super::memory::ServerMemory;
use super::on_device::DeviceUpdate;
use super::update::Update;
use crate::collective::{
    Arithmetic, Backend, Call, ChunkKernel, Destination, Operand, Operands, ReduceSpec,
};
use crate::device_slice::{DeviceSlice, DeviceSliceMut};
use crate::group::GroupGuard;
use crate::{Error, Result};

impl Core {
    /// Gives every rank the owners' weights of the live parameters. If it `updates` them first, it
    /// sums what is left to sum in the same pass. A failure or a panic loses the memory, since peers
    /// may still write to it.
    pub fn hand_out(
        &mut self,
        guard: &mut GroupGuard<'_>,
        call: Call,
        updates: bool,
    ) -> Result<()> {
        let mut memory = self.memory.take().ok_or(Error::StepFailed)?;
        self.hand_out_buckets(guard, call, &mut memory, updates)
            .inspect_err(|error| guard.abort(call, error))?;
        self.memory = Some(memory);
        Ok(())
    }

    fn hand_out_buckets(
        &mut self,
        guard: &mut GroupGuard<'_>,
        call: Call,
        memory: &mut ServerMemory,
        updates: bool,
    ) -> Result<()> {
        let Self { layout, tally, .. } = self;
        for (index, count) in self.updates.iter_mut().enumerate().filter(|_| updates) {
            *count += u64::from(tally.live.contains(index));
        }
        for bucket in (0..layout.buckets.len()).filter(|&bucket| tally.has_live(layout, bucket)) {
            let GradBucket { gradients, rounded } = GradBucket::at(&mut memory.grads, bucket);
            let (live, groups, scale) = (
                &tally.live,
                updates.then_some(&self.groups[..]),
                tally.scale,
            );
            let output = Operand::of(&mut memory.weights[bucket]);
            if let Backend::Device(accelerator) = &self.backend {
                let (summed, state) = (
                    DeviceSlice::of(gradients, 0..gradients.byte_len())?,
                    DeviceSliceMut::all_of(&mut memory.state)?,
                );
                let kernel = DeviceUpdate {
                    accelerator,
                    layout,
                    bucket,
                    live,
                    groups,
                    updates: &self.updates,
                    summed,
                    scale,
                    state,
                };
                share_out(
                    guard,
                    call,
                    (layout, bucket),
                    Operands::new(None, output),
                    None,
                    kernel,
                )?;
                continue;
            }
            let (spec, input, summed) = match updates && !tally.is_summed[bucket] {
                true => (
                    Some(tally.samples.spec(&self.settings)),
                    Some(Operand::of(rounded.as_mut().unwrap_or(gradients))),
                    &[][..],
                ),
                false => (None, None, gradients.as_bytes()?),
            };
            let (state, pieces) = (memory.state.as_bytes_mut()?, &mut *self.pieces);
            let kernel = Update {
                layout,
                bucket,
                live,
                groups,
                updates: &self.updates,
                summed,
                scale,
                state,
                pieces,
            };
            share_out(
                guard,
                call,
                (layout, bucket),
                Operands::new(input, output),
                spec,
                kernel,
            )?;
        }
        Ok(())
    }
}

/// Has `kernel` make this rank's shard of a bucket's weights, and gives that to every rank.
fn share_out(
    guard: &mut GroupGuard<'_>,
    call: Call,
    (layout, bucket): (&Layout, usize),
    operands: Operands<'_>,
    spec: Option<ReduceSpec<'_>>,
    mut kernel: impl ChunkKernel,
) -> Result<()> {
    let sharding = (&layout.shards(bucket), Destination::Everyone);
    guard.run(call, async |executor| {
        (executor.update(call, operands, sharding, Arithmetic::new(spec, &mut kernel))).await
    })
}
