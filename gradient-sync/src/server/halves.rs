//! A step in two halves, with a framework's optimizer between them.

use std::ops::Range;

use tensor_transport::Tensor;

use super::backup::Backup;
use super::buckets::GradientBucket;
use super::core::{Core, Phase};
use super::step::StepReport;
use super::{ParameterServer, Weight};
use crate::collective::{Call, ServerCall};
use crate::group::CompoundCall;
use crate::kernels::{cast, cast_mut};
use crate::{Error, ReduceOp, Result};

/// What a rank updates of one parameter, between the halves of a step.
#[derive(Debug)]
#[non_exhaustive]
pub struct OwnPart<'a, T: Weight = f32> {
    /// Which of the parameter's elements these are.
    pub range: Range<usize>,
    /// Their weights. For a 16-bit type, these are the master weights.
    pub weights: &'a mut [T::Master],
    /// Their combined gradients, but for the `scale`.
    pub gradients: &'a [T],
    /// What the gradients are yet to be multiplied by, as master values, for clipping and the loss
    /// scale. It is always 1 for `f32` and `f64`. In 16 bits, the product might underflow.
    pub scale: f64,
}

/// An [`OwnPart`] as addresses, each of as many elements as the `range` has.
#[derive(Debug)]
#[non_exhaustive]
#[allow(missing_docs, reason = "they are those of an `OwnPart`")]
pub struct RawPart<T: Weight = f32> {
    pub range: Range<usize>,
    pub weights: *mut T::Master,
    pub gradients: *const T,
    /// On a GPU, it is left to you for every dtype.
    pub scale: f64,
}

/// An [`OwnPart`] of any dtype, wherever it is.
struct Part<'a> {
    range: Range<usize>,
    weights: &'a mut Tensor,
    weight_bytes: Range<usize>,
    gradients: &'a Tensor,
    gradient_bytes: Range<usize>,
    scale: f64,
}

impl<T: Weight> ParameterServer<T> {
    /// Reduce-scatters the gradients: gives each rank the combined and clipped ones of its shard.
    /// It is the first half of a step, for a framework that has its own optimizer. Update each
    /// [`own_part`](Self::own_part), and then [`hand_out_weights`](Self::hand_out_weights).
    /// It is a collective.
    ///
    /// # Errors
    /// As [`step`](Self::step).
    #[doc(alias = "reduce_scatter_gradients")]
    pub fn sum_gradients(&mut self) -> Result<StepReport> {
        self.core.sum_gradients()
    }

    /// The elements of a parameter that this rank updates, which may be none. They change only with the
    /// ranks of an elastic server.
    ///
    /// # Errors
    /// [`Error::NoSuchParameter`].
    pub fn own_range(&self, name: &str) -> Result<Range<usize>> {
        let layout = &self.core.layout;
        Ok(layout.shard_of(layout.find(name)?, layout.shard))
    }

    /// What this rank is to update of a parameter between the halves of a step. There is nothing if
    /// it owns none, if no rank had a gradient for it, or if the step is skipped.
    ///
    /// # Errors
    /// [`Error::NoSuchParameter`], [`Error::OutOfTurn`] or [`Error::StepFailed`], or if there is no
    /// memory for the copy that undoes the update should the second half be refused.
    pub fn own_part(&mut self, name: &str) -> Result<Option<OwnPart<'_, T>>> {
        let Some(part) = self.core.own_part(name)? else {
            return Ok(None);
        };
        Ok(Some(OwnPart {
            range: part.range,
            weights: cast_mut(&mut part.weights.as_bytes_mut()?[part.weight_bytes]),
            gradients: cast(&part.gradients.as_bytes()?[part.gradient_bytes]),
            scale: part.scale,
        }))
    }

    /// Like [`own_part`](Self::own_part), as addresses, which also serve on a GPU. They are valid
    /// until [`hand_out_weights`](Self::hand_out_weights), before which all work on them must be over.
    ///
    /// # Errors
    /// As `own_part`.
    pub fn own_part_raw(&mut self, name: &str) -> Result<Option<RawPart<T>>> {
        let address = |of: &Tensor, bytes: Range<usize>| of.as_ptr().wrapping_add(bytes.start);
        Ok(self.core.own_part(name)?.map(|part| RawPart {
            range: part.range,
            weights: address(part.weights, part.weight_bytes).cast(),
            gradients: address(part.gradients, part.gradient_bytes).cast(),
            scale: part.scale,
        }))
    }

    /// All-gathers the parameters: gives every rank the weights of every shard. It is the second
    /// half of a step, and a collective.
    ///
    /// # Errors
    /// As [`step`](Self::step). If it fails before any weight travels, the weights are again those
    /// from before the step.
    #[doc(alias = "all_gather_parameters")]
    pub fn hand_out_weights(&mut self) -> Result<()> {
        let core = &mut self.core;
        core.expect_one_copy("hand out the weights")?;
        core.expect_summed("hand out the weights")?;
        core.finish_step(core.signature(ServerCall::HandOutWeights), None)
    }
}

impl Core {
    fn sum_gradients(&mut self) -> Result<StepReport> {
        self.prepare_gradients("sum the gradients")?;
        if self.elastic.is_some() {
            return self.sum_elastically(ServerCall::SumGradients);
        }
        let group = self.group.clone();
        let signature = self.signature_with_rates(ServerCall::SumGradients);
        let mut call = CompoundCall::new(group.guard()?, signature);
        let report = self.before_update(&mut call, |core, call, memory| {
            core.close_gradients(memory)?;
            let report = core.combine_gradients(call, memory, true)?;
            let (precision, scale) = (core.layout.precision, core.tally.scale);
            // Scaling 16-bit gradients down would lose what the loss scale was there to keep.
            if scale != 1.0 && !precision.is_mixed() && core.backend.is_host() {
                for parameter in core.tally.own_live(&core.layout) {
                    let bucket = GradientBucket::at(&mut memory.gradients, parameter.bucket);
                    let own = parameter.bytes(&parameter.own);
                    precision.scale(&mut bucket.values.as_bytes_mut()?[own], scale);
                }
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

    fn own_part(&mut self, name: &str) -> Result<Option<Part<'_>>> {
        self.expect_one_copy("update a part")?;
        self.expect_summed("update a part")?;
        let (layout, index) = (&self.layout, self.layout.find(name)?);
        let parameter = &layout.parameters[index];
        if parameter.own.is_empty() || !self.tally.live.contains(index) {
            return Ok(None);
        }
        let memory = self.memory.as_mut().ok_or(Error::StepFailed)?;
        let own = parameter.bytes(&parameter.own);
        let (weights, weight_bytes) = match parameter.master_row() {
            Some(row) => (&mut memory.state, parameter.row(row)),
            None => {
                let pool = self.backend.pool(self.group.transport());
                let backup = match &mut memory.backup {
                    Some(backup) => backup,
                    none => none.insert(Backup::new(pool, layout)?),
                };
                backup.take(layout, &memory.weights, index)?;
                (&mut memory.weights[parameter.bucket], own.clone())
            }
        };
        Ok(Some(Part {
            range: layout.shard_of(index, self.group.rank()),
            weights,
            weight_bytes,
            gradients: &GradientBucket::at(&mut memory.gradients, parameter.bucket).values,
            gradient_bytes: own,
            scale: self.tally.scale,
        }))
    }

    /// With a `scale` for the gradients, the server's optimizers update the weights first.
    pub fn finish_step(&mut self, signature: Call, scale: Option<f64>) -> Result<()> {
        let group = self.group.clone();
        let mut call = CompoundCall::new(group.guard()?, signature);
        // Even a skipped step, which hands out nothing, compares the ranks' calls.
        self.before_update(&mut call, |_, call, memory| {
            call.all_reduce::<u8>(&mut [], ReduceOp::Or)?;
            memory.backup.iter_mut().for_each(Backup::forget);
            Ok(())
        })?;
        self.tally.scale *= scale.unwrap_or(1.0);
        self.hand_out(&mut call, scale.is_some())?;
        (self.phase, self.steps) = (Phase::Whole, self.steps + 1);
        Ok(())
    }
}
