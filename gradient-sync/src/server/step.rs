//! A step, and what the ranks find out together in it.

use std::ops::Range;

use tensor_transport::Tensor;

use super::backward::{Backward, Mark};
use super::bits::Bits;
use super::core::Core;
use super::layout::Layout;
use super::memory::Memory;
use super::overlap::Overlap;
use super::sums::{Samples, sum_to_owners};
use crate::collective::{Backend, Call, ServerCall, hash};
use crate::group::Turn;
use crate::view::View;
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

/// What the ranks have found out together in this step.
pub(super) struct Census {
    /// The parameters that are to be updated. The two bits after them: some rank's samples are not
    /// 1, and some rank has offered a bucket to the overlap.
    pub live: Bits,
    pub samples: Samples,
    /// For each bucket, whether the owners have its combined gradients.
    pub is_summed: Vec<bool>,
    /// What those are yet to be multiplied by.
    pub scale: f64,
}

impl Census {
    pub fn new(layout: &Layout) -> Self {
        Self {
            live: Bits::new(layout.parameters.len() + 2),
            samples: Samples::default(),
            is_summed: vec![false; layout.buckets.len()],
            scale: 1.0,
        }
    }

    pub fn has_live(&self, layout: &Layout, bucket: usize) -> bool {
        layout.buckets[bucket]
            .parameters
            .clone()
            .any(|index| self.live.has(index))
    }
}

impl Core {
    pub fn step(&mut self) -> Result<StepReport> {
        self.prepare_gradients("step")?;
        self.expect_optimizers()?;
        let group = self.group.clone();
        let (mut turn, call) = (group.turn()?, self.call_with_rates(ServerCall::Step));
        let sums_all = self.settings.needs_norm() || !self.backend.is_host();
        let report = self.before_update(&mut turn, call, |core, turn, memory| {
            core.combine(turn, call, memory, sums_all)
        })?;
        self.hand_out(&mut turn, call, true)?;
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
        turn: &mut Turn<'_>,
        call: Call,
        work: impl FnOnce(&mut Self, &mut Turn<'_>, &mut Memory) -> Result<R>,
    ) -> Result<R> {
        let mut memory = self.memory.take().ok_or(Error::StepFailed)?;
        let outcome = work(self, turn, &mut memory);
        self.memory = Some(memory);
        outcome.inspect_err(|error| {
            turn.abort(call, error);
            self.abandon_step();
        })
    }

    /// Decides what is to be updated. Unless `sums_all`, buckets that the overlap has not summed are
    /// left for the pass that updates them.
    pub fn combine(
        &mut self,
        turn: &mut Turn<'_>,
        call: Call,
        memory: &mut Memory,
        sums_all: bool,
    ) -> Result<StepReport> {
        self.take_census(turn, call, memory)?;
        let Self {
            layout,
            census,
            settings,
            ..
        } = self;
        for bucket in (0..layout.buckets.len()).filter(|_| sums_all) {
            if census.has_live(layout, bucket)
                && !std::mem::replace(&mut census.is_summed[bucket], true)
            {
                let (load, spec) = (
                    Memory::load(&mut memory.loads, bucket),
                    census.samples.spec(settings),
                );
                turn.run(call, async |communicator, executor| {
                    sum_to_owners(
                        communicator,
                        executor,
                        call,
                        load,
                        &layout.shards(bucket),
                        spec,
                    )
                    .await
                })?;
            }
        }
        census.scale = self.loss_scale.recip();
        let mut report = StepReport {
            is_skipped: census.samples.are_none(),
            gradient_norm: None,
        };
        if settings.needs_norm() {
            let mut squares = [0.0];
            for_own_gradients(layout, census, memory, |gradients, own| {
                squares[0] += match &self.backend {
                    Backend::Host => self
                        .pieces
                        .sum_of_squares(layout.precision, &gradients.as_bytes()?[own]),
                    Backend::Device(accelerator) => {
                        accelerator.sum_of_squares(settings.dtype, &View::of(gradients, own)?)?
                    }
                };
                Ok(())
            })?;
            turn.combine(call, &mut squares, ReduceOp::Sum)?;
            let norm = squares[0].sqrt() * census.scale;
            report.gradient_norm = Some(norm);
            if settings.skips_non_finite && !norm.is_finite() {
                report.is_skipped = true;
                census.live.assign([]);
                memory.forget_residuals()?;
            } else if let Some(limit) = settings.clip_norm.filter(|limit| limit.is_finite()) {
                // Unlike `min`, this keeps a NaN.
                census.scale *= (limit / (norm + CLIP_EPSILON)).clamp(0.0, 1.0);
            }
        }
        Ok(report)
    }

    /// Ends once every rank has entered the step, and the overlap has given every load back.
    fn take_census(&mut self, turn: &mut Turn<'_>, call: Call, memory: &mut Memory) -> Result<()> {
        let Self {
            layout,
            marks,
            census,
            ..
        } = self;
        Backward::split(layout, &self.backend, marks, memory)
            .1
            .close_all()?;
        let samples = marks.samples;
        let has_offered = memory.overlap.as_ref().is_some_and(Overlap::has_offered);
        census.live.assign(
            marks
                .of
                .iter()
                .map(|&mark| mark == Mark::Ready)
                .chain([samples != 1, has_offered]),
        );
        marks.clear();
        census.is_summed.fill(false);
        let entered = (memory.overlap.as_ref()).filter(|it| has_offered || it.was_used);
        let has_entered = entered.is_some();
        if let Some(overlap) = entered {
            overlap.enter_step(&mut memory.loads, samples);
        }
        turn.run(call, async |communicator, executor| {
            executor
                .combine(communicator, call, &mut census.live.0, ReduceOp::Or)
                .await?;
            let is_weighted = census.live.has(layout.parameters.len());
            census
                .samples
                .exchange(communicator, executor, call, samples, is_weighted)
                .await
        })?;
        marks.spoil(&census.live);
        if let Some(overlap) = &mut memory.overlap {
            let is_used = census.live.has(layout.parameters.len() + 1);
            if is_used && !has_entered {
                overlap.enter_step(&mut memory.loads, samples);
            }
            if is_used || has_entered {
                overlap.finish(&mut memory.loads, &mut census.is_summed)?;
            }
            overlap.was_used = is_used;
        }
        let mut loads = memory.loads.iter().flatten();
        Ok(loads.try_for_each(|load| load.gradients.synchronize(marks.patience))?)
    }
}

/// Visits the combined gradients of this rank's part of each live parameter.
pub(super) fn for_own_gradients(
    layout: &Layout,
    census: &Census,
    memory: &mut Memory,
    mut visit: impl FnMut(&mut Tensor, Range<usize>) -> Result<()>,
) -> Result<()> {
    for (index, parameter) in layout.parameters.iter().enumerate() {
        if census.live.has(index) && !parameter.own.is_empty() {
            let gradients = &mut Memory::load(&mut memory.loads, parameter.bucket).gradients;
            visit(gradients, layout.stored(&parameter.own))?;
        }
    }
    Ok(())
}
