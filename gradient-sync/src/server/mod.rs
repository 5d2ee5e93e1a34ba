//! The sharded parameter server.

mod builder;
mod layout;
mod update;
mod views;

use std::fmt;

use tensor_transport::Tensor;

pub use self::builder::ServerBuilder;
use self::layout::Layout;
use self::update::Update;
pub use self::views::{Gradients, Weights};
use crate::collective::{Call, Job, Operand, Source};
use crate::{Error, Group, ReduceOp, Result};

/// A model's weights, kept the same on every rank of a group.
///
/// Every rank holds all the weights and its own gradients, but the optimizer's state for only its
/// shard. In a [`step`](Self::step), it sums that shard of everyone's gradients, updates it, and
/// hands out the new weights.
pub struct ParameterServer {
    /// The weights, and then the gradients. A failed step drops it, since peers may still write.
    memory: Option<Tensor>,
    update: Update,
    group: Group,
    layout: Layout,
    number: u64,
    op: ReduceOp,
    steps: u64,
}

impl ParameterServer {
    /// Starts to describe a server for `group`.
    pub fn builder(group: &Group) -> ServerBuilder<'_> {
        ServerBuilder::new(group)
    }

    /// The current weights.
    ///
    /// # Errors
    /// [`Error::StepFailed`].
    pub fn weights(&self) -> Result<Weights<'_>> {
        let memory = self.memory.as_ref().ok_or(Error::StepFailed)?;
        Ok(Weights {
            layout: &self.layout,
            values: &memory.as_slice()?[..self.layout.len()],
        })
    }

    /// The weights to read and the gradients to write, both at once.
    ///
    /// # Errors
    /// [`Error::StepFailed`].
    pub fn split(&mut self) -> Result<(Weights<'_>, Gradients<'_>)> {
        let (layout, memory) = (&self.layout, self.memory.as_mut().ok_or(Error::StepFailed)?);
        let (values, gradients) = memory.as_mut_slice()?.split_at_mut(layout.len());
        let gradients = Gradients {
            layout,
            values: gradients,
        };
        Ok((Weights { layout, values }, gradients))
    }

    /// Combines every rank's gradients and updates the weights. It is a collective.
    ///
    /// The bits of the new weights depend on neither the link nor the rank.
    ///
    /// # Errors
    /// As [`Group::barrier`]. Unless the error is [`Error::Busy`], the weights are then lost.
    pub fn step(&mut self) -> Result<()> {
        let mut memory = self.memory.take().ok_or(Error::StepFailed)?;
        let call = Call::step(self.number, self.layout.len(), self.op);
        let len = self.layout.len() * size_of::<f32>();
        let outcome = self.group.perform(call, async |channel, space| {
            let job = Job {
                len,
                input_at: len,
                kept: None,
                source: Source::Everyone(self.update.begin(self.steps + 1)?),
            };
            space
                .by_shards(channel, call, Operand::all_of(&mut memory), job)
                .await
                .map(drop)
        });
        if matches!(outcome, Ok(()) | Err(Error::Busy)) {
            self.memory = Some(memory);
        }
        outcome.inspect(|()| self.steps += 1)
    }

    /// How many steps have been taken.
    pub fn steps(&self) -> u64 {
        self.steps
    }

    /// Sets the learning rate for the steps that follow. Each rank's applies to its own shard, so
    /// set the same on all.
    ///
    /// # Errors
    /// [`Error::Setting`] if it is negative or not finite.
    pub fn set_learning_rate(&mut self, rate: f32) -> Result<()> {
        if !(rate.is_finite() && rate >= 0.0) {
            return Err(Error::Setting {
                name: "the learning rate",
                value: rate.to_string(),
                expected: "finite and not negative".into(),
            });
        }
        self.update.optimizer.set_learning_rate(rate);
        Ok(())
    }

    fn memory_mut(&mut self) -> Result<&mut [f32]> {
        Ok(self
            .memory
            .as_mut()
            .ok_or(Error::StepFailed)?
            .as_mut_slice()?)
    }

    fn initialise(&mut self, name: &str, values: &[f32]) -> Result<()> {
        let range = self.layout.range(name)?;
        self.memory_mut()?[range].copy_from_slice(values);
        Ok(())
    }
}

impl fmt::Debug for ParameterServer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ParameterServer")
            .field("group", &self.group)
            .field("layout", &self.layout)
            .field("steps", &self.steps)
            .finish_non_exhaustive()
    }
}
