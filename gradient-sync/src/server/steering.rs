//! What a framework changes while it trains: the optimizers, their state, and a step that is half taken.

use std::ops::Range;

use tensor_transport::{DType, Tensor};

use super::buckets::zeros;
use super::core::Phase;
use super::layout::ModelLayout;
use super::rule::ParameterGroup;
use super::{ParameterServer, Weight};

use crate::device_slice::{DeviceSlice, DeviceSliceMut};
use crate::{Error, Optimizer, Result};

/// What a rank keeps for its part of a parameter, as addresses of as many elements as the `range` has.
#[derive(Debug)]
#[non_exhaustive]
pub struct RawState<T: Weight = f32> {
    /// Which of the parameter's elements these are.
    pub range: Range<usize>,
    /// Their master weights, if the weights have 16 bits.
    pub master_weights: Option<*mut T::Master>,
    /// Each of the optimizer's [values](Optimizer::state_names), with its name.
    pub values: Vec<(&'static str, *mut T::Master)>,
}

/// A rank's part of a parameter in one shard, as addresses.
#[derive(Debug)]
#[non_exhaustive]
pub struct RawShard<T: Weight = f32> {
    /// Which shard it is.
    pub index: usize,
    /// How many there are.
    pub count: usize,
    /// Which of the parameter's elements it has.
    pub range: Range<usize>,
    /// Their master weights, as in a [`RawState`].
    pub master_weights: Option<*mut T::Master>,
    /// The optimizer's values, likewise.
    pub values: Vec<(&'static str, *mut T::Master)>,
    /// Their combined gradients, between the halves of a step in which any rank has had some. There
    /// are none for an empty range.
    pub gradients: Option<*mut T>,
}

impl<T: Weight> ParameterServer<T> {
    /// Gives a [parameter group](crate::ServerBuilder::parameter_group) other hyperparameters, the
    /// learning rate included, for the updates that follow. A step fails if the ranks' differ.
    ///
    /// The state is kept. Values that the optimizer adds to it start at zero, as when SGD gains a
    /// momentum. Those that it no longer uses stay as they are. After such an addition, a process that
    /// an elastic job admits must build its server with the optimizer that made it.
    ///
    /// # Errors
    /// [`Error::Setting`] for an unknown group, bad hyperparameters or state of other names,
    /// [`Error::StepFailed`], or if there is no memory for more state. Nothing has changed then.
    pub fn set_optimizer(
        &mut self,
        group: &str,
        optimizer: impl Optimizer<T::Master>,
    ) -> Result<()> {
        let (core, new) = (&mut self.core, ParameterGroup::new(group.into(), optimizer));
        let index = core.find_group(group)?;
        let refuse = |expected| Error::Setting {
            name: "the optimizer",
            value: new.description.clone(),
            expected,
        };
        new.validate()
            .map_err(|problem| refuse(format!("valid: {problem}")))?;
        if !new.runs_on(&core.backend) {
            return Err(refuse("one that a GPU has a kernel for".into()));
        }
        let member = (core.layout.parameters.iter()).find(|it| it.group == Some(index));
        let kept = member.map_or(new.state_names, |it| it.state_names);
        if !kept.starts_with(new.state_names) {
            if !new.state_names.starts_with(kept) {
                return Err(refuse(format!("one whose state starts with {kept:?}")));
            }
            let memory = core.memory.as_mut().ok_or(Error::StepFailed)?;
            let pool = core.backend.pool(core.group.transport());
            let grow = |(old, state): (&ModelLayout, _)| {
                let layout = old.with_state(index, new.state_names);
                let mut grown = zeros(pool, DType::U8, layout.state_len)?;
                for (old, new) in old.parameters.iter().zip(&layout.parameters) {
                    for row in 0..old.state_rows().end {
                        let values = DeviceSlice::of(state, old.row(row))?;
                        DeviceSliceMut::of(&mut grown, new.row(row))?.copy_from(&values)?;
                    }
                }
                Ok((layout, grown))
            };
            let shards = Result::<_>::from_iter(memory.shards(&core.layout).map(grow))?;
            core.layout = memory.replace_shards(shards);
            if let Some(membership) = &mut core.elastic {
                (membership.description).replace(&format!("optimizer {index}"), new.describe());
            }
        }
        core.groups[index] = new;
        Ok(())
    }

    /// The second half of a step, by the server's own optimizers: multiplies the gradients that
    /// [`sum_gradients`](Self::sum_gradients) has combined by `scale`, updates the weights, and hands
    /// them out. It is a collective, and fails if the ranks' scales differ.
    ///
    /// # Errors
    /// As [`step`](Self::step).
    pub fn update_weights(&mut self, scale: f64) -> Result<()> {
        let core = &mut self.core;
        core.expect_summed("update the weights")?;
        core.expect_optimizers()?;
        match core.elastic {
            Some(_) => core.update_elastically(scale),
            None => core.finish_step(core.signature_of_update(scale), Some(scale)),
        }
    }

    /// Between the halves of a step, has a parameter and its state stay as they are, as if no rank
    /// had had a gradient. Every rank must leave out the same, before it touches its part.
    ///
    /// # Errors
    /// [`Error::NoSuchParameter`], [`Error::OutOfTurn`] or [`Error::StepFailed`].
    pub fn leave_out(&mut self, name: &str) -> Result<()> {
        let core = &mut self.core;
        core.expect_summed("leave a parameter out")?;
        core.tally.live.remove(core.layout.find(name)?);
        Ok(())
    }

    /// Gives up a step between its halves. The weights are those from before it, and it does not
    /// count. It is no collective, but every rank must do the same.
    ///
    /// # Errors
    /// [`Error::OutOfTurn`] or [`Error::StepFailed`], or if a device fails.
    pub fn discard_sums(&mut self) -> Result<()> {
        self.core.expect_summed("discard the sums")?;
        self.core.discard_sums()
    }

    /// What this rank keeps of a parameter, for a framework that saves and loads it in its own way.
    /// The addresses may be read and written until the server is next used for anything but this.
    ///
    /// # Errors
    /// [`Error::NoSuchParameter`] or [`Error::StepFailed`]. [`Error::OutOfTurn`] if the server is
    /// elastic, which needs [`shards_raw`](Self::shards_raw).
    pub fn own_state_raw(&mut self, name: &str) -> Result<RawState<T>> {
        self.core.expect_one_copy("change one copy of the state")?;
        let own = self.shards_raw(name)?.swap_remove(0);
        Ok(RawState {
            range: own.range,
            master_weights: own.master_weights,
            values: own.values,
        })
    }

    /// Like [`own_state_raw`](Self::own_state_raw), for this rank's own shard and then for the one
    /// whose second owner it is, if the server is [elastic](crate::ServerBuilder::elastic). Whatever
    /// is written to a shard, both its owners must write.
    ///
    /// # Errors
    /// [`Error::NoSuchParameter`] or [`Error::StepFailed`].
    pub fn shards_raw(&mut self, name: &str) -> Result<Vec<RawShard<T>>> {
        let (core, index) = (&self.core, self.core.layout.find(name)?);
        let memory = core.memory.as_ref().ok_or(Error::StepFailed)?;
        let describe = |(layout, state): (&ModelLayout, &Tensor)| {
            let parameter = &layout.parameters[index];
            let row = |row| state.as_ptr().wrapping_add(parameter.row(row).start).cast();
            let names = parameter.state_names.iter().copied();
            // An elastic server's room for the others holds the sums of an earlier step.
            let is_live = core.phase == Phase::Summed && core.tally.live.contains(index);
            let has_sums = is_live && !parameter.own.is_empty();
            let bucket = memory.gradients[parameter.bucket]
                .as_ref()
                .filter(|_| has_sums);
            let sums = bucket.map(|it| it.sums_of(layout, parameter)).transpose()?;
            Ok(RawShard {
                index: layout.shard,
                count: layout.ranks,
                range: layout.shard_of(index, layout.shard),
                master_weights: parameter.master_row().map(row),
                values: names.zip(parameter.state_rows().map(row)).collect(),
                gradients: sums.map(|it| it.as_ptr().cast_mut().cast()),
            })
        };
        memory.shards(&core.layout).map(describe).collect()
    }

    /// How often a parameter has been updated, which Adam's bias correction depends on.
    ///
    /// # Errors
    /// [`Error::NoSuchParameter`].
    pub fn updates(&self, name: &str) -> Result<u64> {
        Ok(self.core.updates[self.core.layout.find(name)?])
    }

    /// Sets the number of [`updates`](Self::updates). Give every rank the same.
    ///
    /// # Errors
    /// [`Error::NoSuchParameter`].
    pub fn set_updates(&mut self, name: &str, count: u64) -> Result<()> {
        self.core.updates[self.core.layout.find(name)?] = count;
        Ok(())
    }
}
