//! A step, up to its update.

use std::ops::Range;

use tensor_transport::Tensor;
use zerocopy::IntoBytes;

use super::backward::{Backward, Mark};
use super::buckets::GradBucket;
use super::core::Core;
use super::layout::Layout;
use super::memory::ServerMemory;
use super::overlap::Overlap;
use super::sums::sum_to_owners;
use super::tally::{IS_OVERLAPPED, IS_WEIGHTED, StepTally};
use crate::collective::{Backend, Call, ServerCall, hash};
use crate::device_slice::DeviceSlice;
use crate::group::GroupGuard;
use crate::{Error, ReduceOp, Result};

/// Keeps clipping from dividing by zero, as in PyTorch.
const CLIP_EPSILON: f64 = 1e-6;

/// What a step found. It is the same on every rank.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct StepReport {
    is_skipped: bool,
    gradient_norm: Option<f64>,
}

impl StepReport {
    /// Whether the weights stay as they are, because no rank had a sample or because
    /// [the check](crate::ServerBuilder::skip_non_finite) found a gradient that is not finite.
    pub fn is_skipped(&self) -> bool {
        self.is_skipped
    }

    /// The norm of all the combined gradients before clipping, if the server clips or checks them.
    pub fn gradient_norm(&self) -> Option<f64> {
        self.gradient_norm
    }
}

impl Core {
    pub fn step(&mut self) -> Result<StepReport> {
        self.prepare_gradients("step")?;
        self.expect_optimizers()?;
        let group = self.group.clone();
        let (mut guard, call) = (group.guard()?, self.call_with_rates(ServerCall::Step));
        let sums_all = self.settings.needs_norm() || !self.backend.is_host();
        let report = self.before_update(&mut guard, call, |core, guard, memory| {
            core.combine(guard, call, memory, sums_all)
        })?;
        self.hand_out(&mut guard, call, true)?;
        self.steps += 1;
        Ok(report)
    }

    pub fn expect_optimizers(&self) -> Result<()> {
        let mut declared = self.layout.parameters.iter().map(|it| &it.declared);
        match declared.find(|it| it.group.is_none()) {
            Some(it) => Err(Error::NoOptimizer {
                name: it.name.clone(),
            }),
            None => Ok(()),
        }
    }

    /// A call in which the ranks also compare their hyperparameters and their loss scales.
    pub fn call_with_rates(&self, kind: ServerCall) -> Call {
        self.call_comparing(kind, 0..0, self.loss_scale)
    }

    /// A call in which the ranks also compare their hyperparameters, some indices and a scale.
    pub fn call_comparing(
        &self,
        kind: ServerCall,
        indices: impl Iterator<Item = usize>,
        scale: f64,
    ) -> Call {
        let rates = self.groups.iter().map(|group| group.learning_rate);
        let rates = rates.chain([scale]).map(|rate| rate.to_bits() as usize);
        let rules =
            (self.groups.iter()).map(|it| crc32fast::hash(it.description.as_bytes()) as usize);
        self.call(kind)
            .with_fingerprint(hash(rates.chain(rules).chain(indices)) as u32)
    }

    /// Runs collectives that let no peer write the memory. A failure ends the group and the step,
    /// and leaves the weights as they were.
    pub fn before_update<R>(
        &mut self,
        guard: &mut GroupGuard<'_>,
        call: Call,
        work: impl FnOnce(&mut Self, &mut GroupGuard<'_>, &mut ServerMemory) -> Result<R>,
    ) -> Result<R> {
        let mut memory = self.memory.take().ok_or(Error::StepFailed)?;
        let outcome = work(self, guard, &mut memory);
        self.memory = Some(memory);
        outcome.inspect_err(|error| {
            guard.abort(call, error);
            self.abandon_step();
        })
    }

    /// Decides what is to be updated. Unless `sums_all`, buckets that the overlap has not summed are
    /// left for the pass that updates them.
    pub fn combine(
        &mut self,
        guard: &mut GroupGuard<'_>,
        call: Call,
        memory: &mut ServerMemory,
        sums_all: bool,
    ) -> Result<StepReport> {
        self.take_tally(guard, call, memory)?;
        let Self {
            layout,
            tally,
            settings,
            ..
        } = self;
        for bucket in (0..layout.buckets.len()).filter(|_| sums_all) {
            if tally.has_live(layout, bucket)
                && !std::mem::replace(&mut tally.is_summed[bucket], true)
            {
                let (grads, spec) = (
                    GradBucket::at(&mut memory.grads, bucket),
                    tally.samples.spec(settings),
                );
                guard.run(call, async |executor| {
                    sum_to_owners(executor, call, grads, &layout.shards(bucket), spec).await
                })?;
            }
        }
        tally.scale = self.loss_scale.recip();
        let mut report = StepReport {
            is_skipped: tally.samples.are_none(),
            gradient_norm: None,
        };
        if settings.needs_norm() {
            let mut squares = [0.0];
            for_own_gradients(layout, tally, memory, |gradients, own| {
                squares[0] += match &self.backend {
                    Backend::Host => self
                        .pieces
                        .sum_of_squares(layout.precision, &gradients.as_bytes()?[own]),
                    Backend::Device(accelerator) => accelerator
                        .sum_of_squares(settings.dtype, &DeviceSlice::of(gradients, own)?)?,
                };
                Ok(())
            })?;
            guard.combine(call, &mut squares, ReduceOp::Sum)?;
            let norm = squares[0].sqrt() * tally.scale;
            report.gradient_norm = Some(norm);
            if settings.skips_non_finite && !norm.is_finite() {
                report.is_skipped = true;
                tally.live.clear();
                memory.forget_residuals()?;
            } else if let Some(limit) = settings.clip_norm.filter(|limit| limit.is_finite()) {
                // Unlike `min`, this keeps a NaN.
                tally.scale *= (limit / (norm + CLIP_EPSILON)).clamp(0.0, 1.0);
            }
        }
        Ok(report)
    }

    /// Ends once every rank has entered the step, and the overlap has given every bucket back.
    fn take_tally(
        &mut self,
        guard: &mut GroupGuard<'_>,
        call: Call,
        memory: &mut ServerMemory,
    ) -> Result<()> {
        let Self {
            layout,
            marks,
            tally,
            ..
        } = self;
        Backward::split(layout, &self.backend, marks, memory)
            .1
            .close_all()?;
        let samples = marks.samples;
        let has_offered = memory.overlap.as_ref().is_some_and(Overlap::has_offered);
        let flags = layout.parameters.len();
        tally.live.clear();
        (tally.live).extend((0..flags).filter(|&index| marks.of[index] == Mark::Ready));
        tally.live.set(flags + IS_WEIGHTED, samples != 1);
        tally.live.set(flags + IS_OVERLAPPED, has_offered);
        marks.clear();
        tally.is_summed.fill(false);
        let entered = (memory.overlap.as_ref()).filter(|it| has_offered || it.was_used);
        let has_entered = entered.is_some();
        if let Some(overlap) = entered {
            overlap.enter_step(&mut memory.grads, samples);
        }
        guard.run(call, async |executor| {
            let bitmap = tally.live.as_mut_slice().as_mut_bytes();
            executor.combine(call, bitmap, ReduceOp::Or).await?;
            let is_weighted = tally.live.contains(flags + IS_WEIGHTED);
            tally
                .samples
                .exchange(executor, call, samples, is_weighted)
                .await
        })?;
        marks.spoil(&tally.live);
        if let Some(overlap) = &mut memory.overlap {
            let is_used = tally.live.contains(flags + IS_OVERLAPPED);
            if is_used && !has_entered {
                overlap.enter_step(&mut memory.grads, samples);
            }
            if is_used || has_entered {
                overlap.finish(&mut memory.grads, &mut tally.is_summed)?;
            }
            overlap.was_used = is_used;
        }
        let mut grads = memory.grads.iter().flatten();
        Ok(grads.try_for_each(|grads| grads.gradients.synchronize(marks.timeout))?)
    }
}

/// Visits the combined gradients of this rank's part of each live parameter.
pub(super) fn for_own_gradients(
    layout: &Layout,
    tally: &StepTally,
    memory: &mut ServerMemory,
    mut visit: impl FnMut(&mut Tensor, Range<usize>) -> Result<()>,
) -> Result<()> {
    for (index, parameter) in layout.parameters.iter().enumerate() {
        if tally.live.contains(index) && !parameter.own.is_empty() {
            let gradients = &mut GradBucket::at(&mut memory.grads, parameter.bucket).gradients;
            visit(gradients, layout.stored(&parameter.own))?;
        }
    }
    Ok(())
}
