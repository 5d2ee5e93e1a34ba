//! The settings of a parameter server.

use std::borrow::Cow;
use std::fmt;
use std::marker::PhantomData;

use tensor_transport::{Element, Layout, Tensor};
use zerocopy::IntoBytes;

use super::rule::{DEFAULT_GROUP, ParameterGroup};
use super::spec::{Initial, ServerSpec};
use super::{ParameterServer, Weight, elastic};
#[cfg(doc)]
use crate::{Error, Gradients, StepReport};
use crate::{Failure, Group, Optimizer, ReduceOp, Result};

/// The settings of a [`ParameterServer`]. Every rank gives the same, in the same order, and all
/// start from rank 0's weights.
#[must_use]
pub struct ServerBuilder<'a, T = f32> {
    spec: ServerSpec<'a>,
    weight: PhantomData<fn() -> T>,
}

impl<T: Element> Initial for Cow<'_, [T]> {
    fn bytes(&self) -> &[u8] {
        self.as_bytes()
    }
}

impl<T: Weight> ParameterServer<T> {
    /// Starts to describe a server for `group`.
    pub fn builder(group: &Group) -> ServerBuilder<'_, T> {
        ServerBuilder {
            spec: ServerSpec::new(group, T::DTYPE),
            weight: PhantomData,
        }
    }
}

impl<'a, T: Weight> ServerBuilder<'a, T> {
    /// Adds a flat parameter in pool memory, from a `Vec` or a slice.
    pub fn parameter(self, name: impl Into<String>, initial: impl Into<Cow<'a, [T]>>) -> Self {
        let initial = initial.into();
        self.shaped_parameter(name, [initial.len()], initial)
    }

    /// Like [`parameter`](Self::parameter), with a shape whose last dimension varies fastest.
    pub fn shaped_parameter(
        mut self,
        name: impl Into<String>,
        shape: impl AsRef<[usize]>,
        initial: impl Into<Cow<'a, [T]>>,
    ) -> Self {
        self.spec
            .add_pooled(name.into(), shape.as_ref(), Box::new(initial.into()));
        self
    }

    /// Adds parameters that stay in a framework's own memory: both tensors hold them one after
    /// another, with these names and shapes and no padding. Call it for each such pair.
    ///
    /// A failed [`build`](Self::build) gives the tensors back, and so does
    /// [`into_buffers`](ParameterServer::into_buffers).
    pub fn buffers(
        mut self,
        weights: Tensor,
        gradients: Tensor,
        parameters: impl IntoIterator<Item = (impl Into<String>, impl AsRef<[usize]>)>,
    ) -> Self {
        let parameters = parameters.into_iter();
        let parameters = parameters.map(|(name, shape)| (name.into(), shape.as_ref().to_vec()));
        (self.spec).add_foreign([weights, gradients], parameters.collect());
        self
    }

    /// Adds a tensor that belongs to the model but is not trained, such as a frozen weight, a running
    /// mean or a counter. It has no gradients and no state, and is saved, loaded and published with
    /// the weights. Each rank has a copy, which starts as rank 0's.
    pub fn untrained<E: Element>(
        mut self,
        name: impl Into<String>,
        shape: impl AsRef<[usize]>,
        initial: impl Into<Cow<'a, [E]>>,
    ) -> Self {
        let layout = (E::DTYPE, shape.as_ref());
        (self.spec).add_untrained(name.into(), layout, Box::new(initial.into()));
        self
    }

    /// Like [`untrained`](Self::untrained), from the bytes of any dtype.
    pub fn untrained_bytes(
        mut self,
        name: impl Into<String>,
        layout: &Layout,
        initial: impl Into<Cow<'a, [u8]>>,
    ) -> Self {
        let layout = (layout.dtype(), layout.shape());
        (self.spec).add_untrained(name.into(), layout, Box::new(initial.into()));
        self
    }

    /// Sets the update rule for the parameters that are in no [group](Self::parameter_group). A
    /// server that only [sums gradients](ParameterServer::sum_gradients) needs none.
    pub fn optimizer(mut self, optimizer: impl Optimizer<T::Master>) -> Self {
        self.spec.default_group = Some(ParameterGroup::new(DEFAULT_GROUP.into(), optimizer));
        self
    }

    /// Gives the parameters with these names an update rule and a learning rate of their own.
    pub fn parameter_group(
        mut self,
        name: impl Into<String>,
        optimizer: impl Optimizer<T::Master>,
        parameters: impl IntoIterator<Item = impl Into<String>>,
    ) -> Self {
        let members = parameters.into_iter().map(Into::into).collect();
        let group = ParameterGroup::new(name.into(), optimizer);
        self.spec.groups.push((group, members));
        self
    }

    /// Keeps the weights, the gradients and the state on `gpu`, and does the arithmetic there. Any
    /// [buffers](Self::buffers) must be there too, and the optimizers must be this crate's. Each rank
    /// may give another GPU, but all give one.
    #[cfg(feature = "cuda")]
    pub fn gpu(mut self, gpu: &tensor_transport::Gpu) -> Self {
        self.spec.settings.location = tensor_transport::Location::Device(gpu.id());
        self
    }

    /// How the ranks' gradients are combined: [`ReduceOp::Avg`], the default, or [`ReduceOp::Sum`].
    pub fn reduce_op(mut self, op: ReduceOp) -> Self {
        self.spec.settings.op = op;
        self
    }

    /// Scales the combined gradients down whenever their norm over all parameters exceeds `limit`,
    /// as `torch.nn.utils.clip_grad_norm_` does. An infinite limit only measures the norm.
    pub fn clip_norm(mut self, limit: f64) -> Self {
        self.spec.settings.clip_norm = Some(limit);
        self
    }

    /// Has all ranks [skip](StepReport::is_skipped) a step whose combined gradients hold an infinity
    /// or a NaN.
    pub fn skip_non_finite(mut self, skips: bool) -> Self {
        self.spec.settings.skips_non_finite = skips;
        self
    }

    /// Sends `f32` gradients as `bf16`, and adds what the rounding loses to the next step's. It
    /// costs 6 more bytes for each weight on every rank.
    pub fn compress_gradients(mut self, compresses: bool) -> Self {
        self.spec.settings.compresses = compresses;
        self
    }

    /// Neighbouring parameters travel together, in buckets of up to this size: 25 MiB by default.
    /// A larger parameter is a bucket by itself. See [`Gradients::mark_ready`].
    pub fn bucket_bytes(mut self, bytes: usize) -> Self {
        self.spec.settings.bucket_bytes = bytes;
        self
    }

    /// Sums each marked bucket at once. By default, ranks that share one host do so only while the
    /// backward pass leaves a core free. See [`Gradients::mark_ready`].
    pub fn always_overlap(mut self, overlaps: bool) -> Self {
        self.spec.settings.always_overlaps = overlaps;
        self
    }

    /// Keeps training when ranks are lost, with no step lost. Each shard gets a second owner, on
    /// another host where there is one, which runs the same update. That takes another share of the
    /// state, and room for the combined gradients of both shards.
    ///
    /// The server's collectives then [shrink](Group::shrink) the group as needed, and go on. Ask for
    /// the present [`group`](ParameterServer::group) before each step, to divide the data. In a process
    /// that the job has [admitted](ParameterServer::admit), [`build`](Self::build) takes the weights,
    /// the state and the step from the other ranks.
    pub fn elastic(mut self, is_elastic: bool) -> Self {
        self.spec.settings.is_elastic = is_elastic;
        self
    }

    /// Compares the ranks' settings, and hands out rank 0's weights. It is a collective.
    ///
    /// # Errors
    /// [`Error::Build`] on every rank if any has bad settings, others than rank 0, or too little
    /// memory. The group survives that. Otherwise as [`Group::barrier`]. An elastic server fails in
    /// the same way if rank 0 is lost before the others have its weights, and a newcomer's with
    /// [`Error::StateLost`] if all who had the weights are lost.
    ///
    /// The failure has the [buffers](Self::buffers), in the order in which they were given. If the
    /// group failed while rank 0's weights were arriving, the one that they were going to is missing
    /// if a peer may still write it.
    pub fn build(self) -> Result<ParameterServer<T>, Failure> {
        Ok(ParameterServer {
            core: match self.spec.settings.is_elastic {
                true => elastic::build(self.spec)?,
                false => self.spec.build()?,
            },
            weight: PhantomData,
        })
    }
}

impl<T> fmt::Debug for ServerBuilder<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("ServerBuilder")
            .field(&self.spec.settings)
            .finish()
    }
}
