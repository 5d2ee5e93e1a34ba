//! A step in two halves, with a framework's optimizer between them.

use std::ops::Range;

use tensor_transport::Tensor;

use super::backup::Backup;
use super::buckets::GradBucket;
use super::core::{Core, Phase};
use super::step::{StepReport, for_own_gradients};
use crate::collective::{Call, ServerCall};
use crate::{Error, ReduceOp, Result};

/// An owner's master weights and combined gradients for some elements of a parameter.
pub(super) struct Part<'a> {
    pub range: Range<usize>,
    pub weights: (&'a mut Tensor, Range<usize>),
    pub gradients: (&'a Tensor, Range<usize>),
    pub scale: f64,
}

impl Core {
    pub fn sum_gradients(&mut self) -> Result<StepReport> {
        self.prepare_gradients("sum the gradients")?;
        let group = self.group.clone();
        let call = self.call_with_rates(ServerCall::SumGradients);
        let report = self.before_update(&mut group.guard()?, call, |core, guard, memory| {
            let report = core.combine(guard, call, memory, true)?;
            let (precision, scale) = (core.layout.precision, core.tally.scale);
            // Scaling 16-bit gradients down would lose what the loss scale was there to keep.
            if scale != 1.0 && !precision.is_mixed() && core.backend.is_host() {
                for_own_gradients(&core.layout, &core.tally, memory, |gradients, own| {
                    precision.scale(&mut gradients.as_bytes_mut()?[own], scale);
                    Ok(())
                })?;
                core.tally.scale = 1.0;
            }
            Ok(report)
        })?;
        self.phase = Phase::Summed;
        Ok(report)
    }

    pub fn expect_summed(&self, action: &'static str) -> Result<()> {
        match self.phase {
            Phase::Summed if self.memory.is_some() => Ok(()),
            _ => self.whole_memory(action).and(Err(Error::OutOfTurn {
                action,
                when: "before sum_gradients",
            })),
        }
    }

    pub fn own_part(&mut self, name: &str) -> Result<Option<Part<'_>>> {
        self.expect_summed("update a part")?;
        let (layout, index) = (&self.layout, self.layout.find(name)?);
        let (parameter, precision) = (&layout.parameters[index], layout.precision);
        if parameter.own.is_empty() || !self.tally.live.contains(index) {
            return Ok(None);
        }
        let (memory, own) = (
            self.memory.as_mut().ok_or(Error::StepFailed)?,
            layout.stored(&parameter.own),
        );
        if !precision.is_mixed() {
            let backup = match &mut memory.backup {
                Some(backup) => backup,
                none => none.insert(Backup::new(
                    self.backend.pool(self.group.transport()),
                    layout,
                )?),
            };
            backup.take(layout, &memory.weights, index)?;
        }
        Ok(Some(Part {
            range: layout.piece_of(index, self.group.rank()),
            weights: match precision.is_mixed() {
                true => (
                    &mut memory.state,
                    parameter.row(precision, 0, &parameter.own),
                ),
                false => (&mut memory.weights[parameter.bucket], own.clone()),
            },
            gradients: (
                &GradBucket::at(&mut memory.grads, parameter.bucket).gradients,
                own,
            ),
            scale: self.tally.scale,
        }))
    }

    pub fn hand_out_weights(&mut self) -> Result<()> {
        self.expect_summed("hand out the weights")?;
        self.finish_step(self.call(ServerCall::HandOutWeights), None)
    }

    /// With a `scale` for the gradients, the server's optimizers update the weights first.
    pub fn finish_step(&mut self, call: Call, scale: Option<f64>) -> Result<()> {
        let group = self.group.clone();
        let mut guard = group.guard()?;
        // Even a skipped step, which hands out nothing, compares the ranks' calls.
        self.before_update(&mut guard, call, |_, guard, memory| {
            guard.combine::<u8>(call, &mut [], ReduceOp::Or)?;
            memory.backup.iter_mut().for_each(Backup::forget);
            Ok(())
        })?;
        self.tally.scale *= scale.unwrap_or(1.0);
        self.hand_out(&mut guard, call, scale.is_some())?;
        (self.phase, self.steps) = (Phase::Whole, self.steps + 1);
        Ok(())
    }
}
