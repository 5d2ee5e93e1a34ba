//! A step, up to its update.

use zerocopy::IntoBytes;

use super::backward::{Backward, Mark};
use super::batch::ServerKernels;
use super::buckets::GradientBucket;
use super::core::Core;
use super::memory::ServerMemory;
use super::overlap::Overlap;
use super::sums::sum_to_owners;
use super::tally::{IS_OVERLAPPED, IS_WEIGHTED};
use crate::collective::{Call, ServerCall, hash};
use crate::group::CompoundCall;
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
        if self.elastic.is_some() {
            let report = self.sum_elastically(ServerCall::Step)?;
            return self.finish_elastically().map(|()| report);
        }
        let group = self.group.clone();
        let signature = self.signature_with_rates(ServerCall::Step);
        let mut call = CompoundCall::new(group.guard()?, signature);
        let sums_all = self.settings.needs_norm() || !self.backend.is_host();
        let report = self.before_update(&mut call, |core, call, memory| {
            core.close_gradients(memory)?;
            core.combine_gradients(call, memory, sums_all)
        })?;
        self.hand_out(&mut call, true)?;
        self.steps += 1;
        Ok(report)
    }

    pub fn expect_optimizers(&self) -> Result<()> {
        match self.layout.parameters.iter().find(|it| it.group.is_none()) {
            Some(it) => Err(Error::NoOptimizer {
                name: it.name.clone(),
            }),
            None => Ok(()),
        }
    }

    /// A signature with which the ranks also compare their hyperparameters and their loss scales.
    pub fn signature_with_rates(&self, kind: ServerCall) -> Call {
        self.signature_comparing(kind, 0..0, self.loss_scale)
    }

    /// One with which they compare what they are about to update, and by how much.
    pub fn signature_of_update(&self, scale: f64) -> Call {
        let live = (0..self.layout.parameters.len()).filter(|&it| self.tally.live.contains(it));
        self.signature_comparing(ServerCall::HandOutWeights, live, scale)
    }

    /// A signature with which the ranks also compare their hyperparameters, some indices and a scale.
    pub fn signature_comparing(
        &self,
        kind: ServerCall,
        indices: impl Iterator<Item = usize>,
        scale: f64,
    ) -> Call {
        let rates = self.groups.iter().map(|group| group.learning_rate);
        let rates = rates.chain([scale]).map(|rate| rate.to_bits() as usize);
        let rules =
            (self.groups.iter()).map(|it| crc32fast::hash(it.description.as_bytes()) as usize);
        self.signature(kind)
            .with_fingerprint(hash(rates.chain(rules).chain(indices)) as u32)
    }

    /// Runs collectives that let no peer write the memory. A failure ends the group and the step,
    /// and leaves the weights as they were.
    pub fn before_update<R>(
        &mut self,
        call: &mut CompoundCall<'_>,
        work: impl FnOnce(&mut Self, &mut CompoundCall<'_>, &mut ServerMemory) -> Result<R>,
    ) -> Result<R> {
        let mut memory = self.memory.take().ok_or(Error::StepFailed)?;
        let outcome = work(self, call, &mut memory);
        self.memory = Some(memory);
        outcome.inspect_err(|error| {
            call.abort(error);
            self.abandon_step();
        })
    }

    /// Decides what is to be updated. Unless `sums_all`, buckets that the overlap has not summed are
    /// left for the pass that updates them.
    pub fn combine_gradients(
        &mut self,
        call: &mut CompoundCall<'_>,
        memory: &mut ServerMemory,
        sums_all: bool,
    ) -> Result<StepReport> {
        self.take_tally(call, memory)?;
        #[cfg(feature = "cuda")]
        if sums_all && !self.backend.is_host() {
            self.sum_mapped(call, memory)?;
        }
        let neighbours = self.neighbours();
        let (layout, tally, settings) = (&self.layout, &mut self.tally, &self.settings);
        for bucket in (0..layout.buckets.len()).filter(|_| sums_all) {
            if tally.has_live(layout, bucket) && !tally.is_summed[bucket] {
                let gradients = GradientBucket::at(&mut memory.gradients, bucket);
                let (shards, sum) = (layout.shards(bucket), tally.samples.reduce_spec(settings));
                call.guard.run(call.signature, async |executor| {
                    sum_to_owners(
                        executor,
                        call.signature,
                        gradients,
                        (&shards, neighbours),
                        sum,
                    )
                    .await
                })?;
                tally.is_summed[bucket] = true;
            }
        }
        tally.scale = self.loss_scale.recip();
        let mut report = StepReport {
            is_skipped: tally.samples.are_none(),
            gradient_norm: None,
        };
        if settings.needs_norm() {
            let mut squares = [0.0];
            match &self.kernels {
                ServerKernels::Host => {
                    for parameter in tally.own_live(layout) {
                        let bucket = GradientBucket::at(&mut memory.gradients, parameter.bucket);
                        let (own, room) = (bucket.sums_of(layout, parameter)?, &mut Vec::new());
                        squares[0] += self.tiles.sum_of_squares(layout.precision, own.read(room)?);
                    }
                }
                #[cfg(feature = "cuda")]
                ServerKernels::Device(kernels) => {
                    squares[0] = kernels.sum_of_squares(layout, tally, &mut memory.gradients)?;
                }
            }
            call.all_reduce(&mut squares, ReduceOp::Sum)?;
            let norm = squares[0].sqrt() * tally.scale;
            report.gradient_norm = Some(norm);
            if settings.skips_non_finite && !norm.is_finite() {
                report.is_skipped = true;
                tally.live.clear();
                memory.forget_residuals(&self.kernels)?;
            } else if let Some(limit) = settings.clip_norm.filter(|limit| limit.is_finite()) {
                // Unlike `min`, this keeps a NaN.
                tally.scale *= (limit / (norm + CLIP_EPSILON)).clamp(0.0, 1.0);
            }
        }
        Ok(report)
    }

    /// Ends the backward pass, and notes what this rank brings to the step.
    pub fn close_gradients(&mut self, memory: &mut ServerMemory) -> Result<()> {
        let (layout, marks, tally) = (&self.layout, &mut self.marks, &mut self.tally);
        let (_, mut backward) = Backward::split(layout, &self.kernels, marks, memory);
        backward.close_all()?;
        let is_ready = |&index: &usize| marks.of[index] == Mark::Ready;
        tally.own.clear();
        (tally.own).extend((0..layout.parameters.len()).filter(is_ready));
        tally.own_samples = marks.samples;
        marks.clear();
        Ok(())
    }

    /// Ends once every rank has entered the step, and the overlap has given every bucket back.
    fn take_tally(&mut self, call: &mut CompoundCall<'_>, memory: &mut ServerMemory) -> Result<()> {
        let (marks, tally) = (&mut self.marks, &mut self.tally);
        let (samples, flags) = (tally.own_samples, self.layout.parameters.len());
        let has_offered = memory.overlap.as_ref().is_some_and(Overlap::has_offered);
        tally.live.clone_from(&tally.own);
        tally.live.set(flags + IS_WEIGHTED, samples != 1);
        tally.live.set(flags + IS_OVERLAPPED, has_offered);
        tally.is_summed.fill(false);
        let entered = (memory.overlap.as_ref()).filter(|it| has_offered || it.was_used);
        let has_entered = entered.is_some();
        if let Some(overlap) = entered {
            overlap.enter_step(&mut memory.gradients, samples);
        }
        let signature = call.signature;
        call.guard.run(signature, async |executor| {
            let bitmap = tally.live.as_mut_slice().as_mut_bytes();
            executor.combine(signature, bitmap, ReduceOp::Or).await?;
            let is_weighted = tally.live.contains(flags + IS_WEIGHTED);
            let all = &mut tally.samples;
            (all.exchange(executor, signature, samples, is_weighted)).await
        })?;
        marks.spoil(&tally.live);
        if let Some(overlap) = &mut memory.overlap {
            let is_used = tally.live.contains(flags + IS_OVERLAPPED);
            if is_used && !has_entered {
                overlap.enter_step(&mut memory.gradients, samples);
            }
            if is_used || has_entered {
                overlap.finish(&mut memory.gradients, &mut tally.is_summed)?;
            }
            overlap.was_used = is_used;
        }
        let mut buckets = memory.gradients.iter().flatten();
        Ok(buckets.try_for_each(|it| it.values.synchronize(marks.timeout))?)
    }
}
