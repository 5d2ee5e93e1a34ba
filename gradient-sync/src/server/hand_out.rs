//! The pass in which each owner makes its shard of the weights, and gives it to every rank.

use super::core::Core;
use super::layout::Layout;
use super::memory::{Load, Memory};
use super::on_device::DeviceUpdate;
use super::update::Update;
use crate::collective::{Backend, Call, ChunkKernel, Destination, Operand, Operands, ReduceSpec};
use crate::group::Turn;
use crate::view::{View, ViewMut};
use crate::{Error, Result};

impl Core {
    /// Gives every rank the owners' weights of the live parameters. If it `updates` them first, it
    /// sums what is left to sum in the same pass. A failure or a panic loses the memory, since peers
    /// may still write to it.
    pub fn hand_out(&mut self, turn: &mut Turn<'_>, call: Call, updates: bool) -> Result<()> {
        let mut memory = self.memory.take().ok_or(Error::StepFailed)?;
        self.hand_out_buckets(turn, call, &mut memory, updates)
            .inspect_err(|error| turn.abort(call, error))?;
        self.memory = Some(memory);
        Ok(())
    }

    fn hand_out_buckets(
        &mut self,
        turn: &mut Turn<'_>,
        call: Call,
        memory: &mut Memory,
        updates: bool,
    ) -> Result<()> {
        let Self { layout, census, .. } = self;
        for (index, count) in self.updates.iter_mut().enumerate().filter(|_| updates) {
            *count += u64::from(census.live.has(index));
        }
        for bucket in (0..layout.buckets.len()).filter(|&bucket| census.has_live(layout, bucket)) {
            let Load { gradients, rounded } = Memory::load(&mut memory.loads, bucket);
            let (live, groups, scale) = (
                &census.live,
                updates.then_some(&self.groups[..]),
                census.scale,
            );
            let output = Operand::of(&mut memory.weights[bucket]);
            if let Backend::Device(accelerator) = &self.backend {
                let (summed, state) = (
                    View::of(gradients, 0..gradients.byte_len())?,
                    ViewMut::all_of(&mut memory.state)?,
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
                    turn,
                    call,
                    (layout, bucket),
                    Operands::new(None, output),
                    None,
                    kernel,
                )?;
                continue;
            }
            let (spec, input, summed) = match updates && !census.is_summed[bucket] {
                true => (
                    Some(census.samples.spec(&self.settings)),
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
                turn,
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
    turn: &mut Turn<'_>,
    call: Call,
    (layout, bucket): (&Layout, usize),
    operands: Operands<'_>,
    spec: Option<ReduceSpec<'_>>,
    mut kernel: impl ChunkKernel,
) -> Result<()> {
    let job = (&layout.shards(bucket), Destination::Everyone);
    turn.run(call, async |communicator, executor| {
        (executor.update(communicator, call, operands, job, spec, &mut kernel)).await
    })
}
