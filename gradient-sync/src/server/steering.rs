//! What a framework changes while it trains: the optimizers, their state, and a step that is half taken.

use std::ops::Range;

use tensor_transport::DType;

use super::buckets::zeros;
use super::rule::ParameterGroup;
use super::{ParameterServer, Weight};
use crate::collective::ServerCall;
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

impl<T: Weight> ParameterServer<T> {
    /// Gives a [parameter group](crate::ServerBuilder::parameter_group) other hyperparameters, the
    /// learning rate included, for the updates that follow. A step fails if the ranks' differ.
    ///
    /// The state is kept. Values that the optimizer adds to it start at zero, as when SGD gains a
    /// momentum. Those that it no longer uses stay as they are.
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
            let layout = core.layout.with_state(index, new.state_names);
            let pool = core.backend.pool(core.group.transport());
            let mut state = zeros(pool, DType::U8, layout.state_len)?;
            for (old, grown) in core.layout.parameters.iter().zip(&layout.parameters) {
                for row in 0..old.state_rows().end {
                    let values = DeviceSlice::of(&memory.state, old.row(row))?;
                    DeviceSliceMut::of(&mut state, grown.row(row))?.copy_from(&values)?;
                }
            }
            (core.layout, memory.state) = (layout, state);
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
        let live = (0..core.layout.parameters.len()).filter(|&it| core.tally.live.contains(it));
        let signature = core.signature_comparing(ServerCall::HandOutWeights, live, scale);
        core.finish_step(signature, Some(scale))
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
    /// [`Error::NoSuchParameter`] or [`Error::StepFailed`].
    pub fn own_state_raw(&mut self, name: &str) -> Result<RawState<T>> {
        let range = self.own_range(name)?;
        let parameter = self.core.layout.parameter(name)?;
        let state = &self.core.memory.as_ref().ok_or(Error::StepFailed)?.state;
        let row = |row| state.as_ptr().wrapping_add(parameter.row(row).start).cast();
        let names = parameter.state_names.iter().copied();
        Ok(RawState {
            range,
            master_weights: parameter.master_row().map(row),
            values: names.zip(parameter.state_rows().map(row)).collect(),
        })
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
