//! A parameter server as its user has it: a [`Core`] whose weights have a type.

use std::collections::BTreeMap;
use std::fmt;
use std::marker::PhantomData;
use std::path::Path;

use tensor_transport::weights::WeightPublisher;
use tensor_transport::{Element, Tensor};
use zerocopy::IntoBytes;

use super::backward::Backward;
use super::core::Core;
use super::matching::Scope;
use super::{Gradients, StepReport, Unmatched, Weight, Weights};
use crate::{Error, Failure, Result};
#[cfg(doc)]
use crate::{Group, ServerBuilder};

/// A sharded optimizer, as in ZeRO stage 1, with a model's weights, which it keeps the same on every
/// rank of a group. No process is only a server.
///
/// Every rank holds all the weights and its own gradients, but the optimizer's state for only its
/// shard. In a [`step`](Self::step), it sums that shard of everyone's gradients, updates it, and
/// hands out the new weights.
///
/// A step that fails before its update leaves the weights as they were, and any rank can
/// [write them to a file](Self::save_weights). If the update itself is cut short, they are part old and
/// part new. Whatever would use them then fails with [`Error::StepFailed`], until a checkpoint is
/// [loaded](Self::load).
#[doc(alias("ZeRO", "ZeroRedundancyOptimizer", "sharded optimizer"))]
pub struct ParameterServer<T = f32> {
    pub(super) core: Core,
    pub(super) weight: PhantomData<fn() -> T>,
}

impl<T: Weight> ParameterServer<T> {
    /// The current weights.
    ///
    /// # Errors
    /// [`Error::StepFailed`], and [`Error::OutOfTurn`] between the halves of a step.
    pub fn weights(&self) -> Result<Weights<'_, T>> {
        let memory = self.core.whole_memory("read the weights")?;
        Ok(Weights::new(
            &self.core.layout,
            &memory.weights,
            &self.core.untrained,
        ))
    }

    /// The weights to read and the gradients to write, both at once.
    ///
    /// # Errors
    /// As [`weights`](Self::weights).
    pub fn split(&mut self) -> Result<(Weights<'_, T>, Gradients<'_, T>)> {
        let core = &mut self.core;
        core.prepare_gradients("use the gradients")?;
        let memory = core.memory.as_mut().ok_or(Error::StepFailed)?;
        let (weights, backward) =
            Backward::split(&core.layout, &core.kernels, &mut core.marks, memory);
        let weights = Weights::new(&core.layout, weights, &core.untrained);
        Ok((weights, Gradients::new(backward)))
    }

    /// Combines every rank's gradients and updates the weights. It is a collective, and uses the
    /// gradients up. On a GPU, all work that reads the weights must be over, and so must
    /// work that writes a gradient, unless that was [marked with a fence](Gradients::mark_ready_after).
    ///
    /// The bits of the new weights depend on neither the link, nor the rank, nor which gradients
    /// were [marked ready](Gradients::mark_ready).
    ///
    /// # Errors
    /// As [`Group::barrier`]. The weights are lost only if a rank fails once all have entered the
    /// step and the update has begun. [`Error::Busy`], [`Error::OutOfTurn`] and [`Error::NoOptimizer`]
    /// mean that the step did not begin, and the group survives those.
    pub fn step(&mut self) -> Result<StepReport> {
        self.core.step()
    }

    /// How many steps have been taken, skipped ones included.
    pub fn steps(&self) -> u64 {
        self.core.steps
    }

    /// Each [parameter group](ServerBuilder::parameter_group)'s name and present learning rate.
    pub fn learning_rates(&self) -> impl Iterator<Item = (&str, f64)> {
        (self.core.groups.iter()).map(|group| (group.name.as_str(), group.learning_rate))
    }

    /// Sets the learning rate of all parameters for the steps that follow. A step fails if the
    /// ranks' rates differ.
    ///
    /// # Errors
    /// [`Error::Setting`] if it is negative or not finite.
    pub fn set_learning_rate(&mut self, rate: f64) -> Result<()> {
        self.core.set_learning_rate(None, rate)
    }

    /// Like [`set_learning_rate`](Self::set_learning_rate), for one
    /// [parameter group](ServerBuilder::parameter_group). Parameters in none are in `"default"`.
    ///
    /// # Errors
    /// [`Error::Setting`].
    pub fn set_group_learning_rate(&mut self, group: &str, rate: f64) -> Result<()> {
        self.core.set_learning_rate(Some(group), rate)
    }

    /// What the loss is multiplied by, so that small `f16` gradients do not vanish. It starts at 1.
    pub fn loss_scale(&self) -> f64 {
        self.core.loss_scale
    }

    /// Has the steps that follow divide the combined gradients by `scale`, before clipping. A step
    /// fails if the ranks' scales differ. A [load](Self::load) may change it, so multiply the loss by
    /// [`loss_scale`](Self::loss_scale).
    ///
    /// # Errors
    /// [`Error::Setting`] unless it is positive and finite.
    pub fn set_loss_scale(&mut self, scale: f64) -> Result<()> {
        if !(scale.is_normal() && scale > 0.0) {
            return Err(Error::Setting {
                name: "the loss scale",
                value: scale.to_string(),
                expected: "finite and above 0".into(),
            });
        }
        self.core.loss_scale = scale;
        Ok(())
    }

    /// Overwrites this rank's copy of an [untrained](ServerBuilder::untrained) tensor. A save keeps
    /// rank 0's.
    ///
    /// # Errors
    /// [`Error::NoSuchUntrained`], [`Error::Length`], if its dtype is not `E`, or if a device fails.
    pub fn set_untrained<E: Element>(&mut self, name: &str, values: &[E]) -> Result<()> {
        (self.core.untrained).set(name, Some(E::DTYPE), values.as_bytes())
    }

    /// Like [`set_untrained`](Self::set_untrained), from the bytes of any dtype.
    ///
    /// # Errors
    /// As `set_untrained`.
    pub fn set_untrained_bytes(&mut self, name: &str, bytes: &[u8]) -> Result<()> {
        self.core.untrained.set(name, None, bytes)
    }

    /// Text of your own that a checkpoint keeps, such as your place in the data.
    pub fn metadata(&self) -> &BTreeMap<String, String> {
        &self.core.metadata
    }

    /// The metadata, for changing. A save keeps rank 0's, and a load gives that to every rank.
    pub fn metadata_mut(&mut self) -> &mut BTreeMap<String, String> {
        &mut self.core.metadata
    }

    /// Writes a checkpoint to `folder`, which every rank must see. It is a collective.
    ///
    /// The checkpoint that was there is replaced at one moment, once all of the new one is on disk.
    ///
    /// # Errors
    /// [`Error::Checkpoint`] on every rank if any cannot write. The group and the server survive
    /// that. Otherwise [`Error::StepFailed`], [`Error::OutOfTurn`], or as [`Group::barrier`].
    pub fn save(&self, folder: impl AsRef<Path>) -> Result<()> {
        self.core.save(folder.as_ref())
    }

    /// Writes the weights of the last step and the untrained tensors to one safetensors file, whole or
    /// not at all. It is no collective: any one rank may call it, also after its group has failed.
    ///
    /// # Errors
    /// [`Error::Model`] if the file cannot be written, [`Error::Header`] if the format has no room for
    /// a name, or [`Error::StepFailed`].
    pub fn save_weights(&self, file: impl AsRef<Path>) -> Result<()> {
        self.core.save_weights(file.as_ref())
    }

    /// Takes the weights, the untrained tensors, the optimizer's state, the step, the learning rates
    /// and the metadata from a checkpoint that any number of ranks have saved. It is a collective,
    /// except in a group that has failed, where each rank reads alone.
    ///
    /// It takes the loss scale only if neither that nor this server's is 1, so it turns scaling
    /// neither on nor off.
    ///
    /// # Errors
    /// [`Error::Checkpoint`] on every rank if it is absent, damaged or of another model. Nothing
    /// has changed then, unless its files changed while they were read. Otherwise
    /// [`Error::OutOfTurn`], or as [`Group::barrier`].
    pub fn load(&mut self, folder: impl AsRef<Path>) -> Result<()> {
        self.core.load(folder.as_ref(), Scope::Everything).map(drop)
    }

    /// Like [`load`](Self::load), for the weights and the untrained tensors alone. The optimizer's
    /// state and the steps start at zero.
    ///
    /// `model` is a checkpoint of any optimizer, a safetensors file, an index of shards, or a folder
    /// in the layout of Hugging Face. Floats of 16 bits or more are converted.
    ///
    /// # Errors
    /// As `load`. The error names the tensors that are missing and those that are unexpected, or one
    /// with a value that is too large for the server's type.
    pub fn load_weights(&mut self, model: impl AsRef<Path>) -> Result<()> {
        self.core.load(model.as_ref(), Scope::Weights).map(drop)
    }

    /// Like [`load_weights`](Self::load_weights), for the tensors that both sides have, as when a
    /// model gets a new head. It returns the names of the others.
    ///
    /// # Errors
    /// As `load_weights`. A missing tensor is an error only if the server's weights are lost.
    pub fn load_matching_weights(&mut self, model: impl AsRef<Path>) -> Result<Unmatched> {
        self.core.load(model.as_ref(), Scope::MatchingWeights)
    }

    /// Like [`load`](Self::load), but returns `false` if no save to `folder` has finished.
    ///
    /// # Errors
    /// As `load`. Shards with no manifest, a link that leads nowhere, and a checkpoint that only some
    /// ranks see are errors too.
    pub fn load_if_present(&mut self, folder: impl AsRef<Path>) -> Result<bool> {
        let found = (self.core).load_if_present(folder.as_ref(), Scope::Everything);
        Ok(found?.is_some())
    }

    /// [Publishes](tensor_transport::Node::publish) a copy of this rank's weights and untrained
    /// tensors, with the step in the metadata `"step"`, and returns the version's number. It is no
    /// collective, and never waits for readers.
    ///
    /// # Errors
    /// As [`weights`](Self::weights), and if there is no memory for the copy.
    pub fn publish(&self, name: &str) -> Result<u64> {
        self.core.publish(name)
    }

    /// Publishes the weights and rank 0's untrained tensors as a version that subscribers can read in
    /// any shards and float type, with the step in the metadata `"step"`. Each of the `publisher`'s
    /// ranks calls it, and copies and serves an equal share of the weights.
    ///
    /// # Errors
    /// As [`weights`](Self::weights) and [`WeightPublisher::publish`].
    pub fn publish_to(&self, publisher: &mut WeightPublisher) -> Result<u64> {
        self.core.publish_to(publisher)
    }

    /// Gives back the weights and the gradients from each call of [`ServerBuilder::buffers`], as
    /// flat tensors. A step that has begun is given up, and the weights are those from before it.
    ///
    /// # Errors
    /// [`Error::StepFailed`], with the tensors unless a peer may still write them.
    pub fn into_buffers(self) -> Result<Vec<(Tensor, Tensor)>, Failure> {
        let mut core = self.core;
        core.abandon_step();
        let is_whole = core.expect_gradients("give the buffers back");
        let buffers = core.memory.map(|it| it.into_buffers(&core.layout, None));
        let mut buffers = buffers.into_iter().flatten().flatten();
        match is_whole {
            Ok(()) => Ok(std::iter::from_fn(|| buffers.next().zip(buffers.next())).collect()),
            Err(error) => Err(Failure::new(error, buffers)),
        }
    }
}

impl<T> fmt::Debug for ParameterServer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ParameterServer")
            .field("group", &self.core.group)
            .field("parameters", &self.core.layout)
            .field("steps", &self.core.steps)
            .finish_non_exhaustive()
    }
}
