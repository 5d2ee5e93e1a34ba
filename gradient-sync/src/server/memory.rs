//! A server's tensors. Each bucket has its own, so that it can travel while others are written.

use tensor_transport::{DType, Pool, Tensor};

use super::backup::Backup;
use super::batch::ServerKernels;
use super::buckets::{GradientBucket, allocate, zeros};
use super::layout::{ModelLayout, Parameter, shared};
use super::overlap::Overlap;
use crate::Result;
use crate::checkpoint::Values;
use crate::collective::{Backend, bytes_of};
use crate::device_slice::DeviceSliceMut;

/// A failure while the weights are handed out drops all of it, since frozen peers may still write.
pub(super) struct ServerMemory {
    pub weights: Vec<Tensor>,
    /// `None` while the overlap has it.
    pub gradients: Vec<Option<GradientBucket>>,
    /// What compression has lost so far. Without it, there are none.
    pub residuals: Vec<Tensor>,
    pub state: Tensor,
    pub second: Option<SecondCopy>,
    /// A rank that is alone has nothing to overlap.
    pub overlap: Option<Overlap>,
    /// Made when a framework's optimizer first gets at the weights themselves.
    pub backup: Option<Backup>,
}

/// Another rank's shard, which this one updates too, in case that rank is lost.
pub(super) struct SecondCopy {
    pub layout: ModelLayout,
    pub state: Tensor,
}

/// What only the server uses.
pub(super) struct Private {
    rounded: Vec<Tensor>,
    residuals: Vec<Tensor>,
    state: Tensor,
}

impl Private {
    pub fn new(pool: &Pool, layout: &ModelLayout, compresses: bool) -> Result<Self> {
        let compressed = if compresses { &layout.buckets[..] } else { &[] };
        Ok(Self {
            rounded: allocate(pool, DType::BF16, compressed)?,
            residuals: allocate(pool, DType::F32, compressed)?,
            state: zeros(pool, DType::U8, layout.state_len)?,
        })
    }
}

impl ServerMemory {
    /// `weights` and `gradients` are those of each bucket.
    pub fn of(weights: Vec<Tensor>, gradients: Vec<Tensor>, private: Private) -> Self {
        let mut rounded = private.rounded.into_iter();
        let bucket = |values| {
            let rounded = rounded.next();
            Some(GradientBucket {
                values,
                rounded,
                sums: Vec::new(),
            })
        };
        Self {
            weights,
            gradients: gradients.into_iter().map(bucket).collect(),
            residuals: private.residuals,
            state: private.state,
            second: None,
            overlap: None,
            backup: None,
        }
    }

    /// All of it in the pool, and zero.
    pub fn new(pool: &Pool, layout: &ModelLayout, compresses: bool) -> Result<Self> {
        let private = Private::new(pool, layout, compresses)?;
        let (mut weights, mut gradients) = (Vec::new(), Vec::new());
        for buckets in layout.arenas() {
            weights.extend(allocate(pool, layout.precision.stored, buckets)?);
            gradients.extend(allocate(pool, layout.precision.stored, buckets)?);
        }
        Ok(Self::of(weights, gradients, private))
    }

    /// The shards that this rank owns, in the order of their roles. `first` is the server's layout.
    pub fn shards<'a>(
        &'a self,
        first: &'a ModelLayout,
    ) -> impl Iterator<Item = (&'a ModelLayout, &'a Tensor)> {
        let second = self.second.iter().map(|it| (&it.layout, &it.state));
        [(first, &self.state)].into_iter().chain(second)
    }

    /// Puts others in their place, and returns the first's layout.
    pub fn replace_shards(&mut self, shards: Vec<(ModelLayout, Tensor)>) -> ModelLayout {
        let mut shards = shards.into_iter();
        let (first, state) = shards.next().expect("a rank has a shard");
        self.state = state;
        self.second = shards
            .next()
            .map(|(layout, state)| SecondCopy { layout, state });
        first
    }

    /// Makes the master weights of those shards from the weights.
    pub fn widen_weights(&mut self, first: &ModelLayout, backend: &Backend) -> Result<()> {
        let second = self.second.iter_mut().map(|it| (&it.layout, &mut it.state));
        let widening = first.precision.widening();
        for (layout, state) in [(first, &mut self.state)].into_iter().chain(second) {
            for parameter @ Parameter { own, .. } in &layout.parameters {
                if let Some(row) = parameter.master_row().filter(|_| !own.is_empty()) {
                    let stored = parameter.slice(&self.weights, own)?.as_ptr();
                    let master = DeviceSliceMut::of(state, parameter.row(row))?.as_ptr();
                    // SAFETY: the memory is borrowed and at the server's backend, and both places hold
                    // the rank's own elements.
                    unsafe { backend.fold(&widening, &[stored], &[master], own.len()) }?;
                }
            }
        }
        Ok(())
    }

    /// Whether a bucket's gradients never came back from an overlap that was stopped.
    pub fn lacks_gradients(&self) -> bool {
        self.overlap.is_none() && self.gradients.iter().any(Option::is_none)
    }

    /// The weights and the gradients of each of the user's arenas in turn, as flat tensors. Those
    /// with the weights of the bucket `withheld`, or with gradients that are lacking, are `None`.
    pub fn into_buffers(
        self,
        layout: &ModelLayout,
        withheld: Option<usize>,
    ) -> Vec<Option<Tensor>> {
        let weights = (self.weights.into_iter().zip(0..))
            .map(|(weights, bucket)| Some(weights).filter(|_| withheld != Some(bucket)));
        let gradients = self.gradients.into_iter().map(|it| Some(it?.values));
        let (mut pairs, mut buffers) = (weights.zip(gradients), Vec::new());
        for buckets in layout.arenas() {
            let parts: (Vec<_>, Vec<_>) = pairs.by_ref().take(buckets.len()).unzip();
            if layout.parameters[buckets[0].parameters.start].is_foreign {
                let join = |parts| Tensor::join(Option::from_iter(parts)?).ok();
                buffers.extend([parts.0, parts.1].map(join));
            }
        }
        buffers
    }

    /// Keeps some master values of a parameter that were read from disk, from its element `first` on.
    pub fn store(
        &mut self,
        parameter: &Parameter,
        values: Values<'_>,
        first: usize,
        bytes: &[u8],
    ) -> Result<()> {
        let (precision, start) = (parameter.precision, parameter.range.start + first);
        let elements = start..start + bytes.len() / precision.master.size();
        let write = |buckets, bytes: &[u8]| parameter.slice_mut(buckets, &elements)?.write(bytes);
        match values {
            Values::Weights if precision.is_mixed() => {
                let mut rounded = vec![0; parameter.bytes(&elements).len()];
                precision.round(bytes, &mut rounded);
                write(&mut self.weights, &rounded)?;
            }
            Values::Weights => write(&mut self.weights, bytes)?,
            Values::Residual => write(&mut self.residuals, bytes)?,
            Values::State(_) => {}
        }
        if let Some(row) = parameter.row_of(values)
            && let Some(own) = shared(&elements, &parameter.own)
        {
            let part = own.start - start..own.end - start;
            let bytes = &bytes[bytes_of(&part, precision.master.size())];
            DeviceSliceMut::of(&mut self.state, parameter.in_row(row, &own))?.write(bytes)?;
        }
        Ok(())
    }

    /// Zeroes the optimizer's state, and leaves the master weights.
    pub fn forget_state(&mut self, layout: &ModelLayout, kernels: &ServerKernels) -> Result<()> {
        let mut batch = kernels.batch();
        for parameter in &layout.parameters {
            for row in parameter.state_rows() {
                // SAFETY: the rows are apart, and the state is borrowed for longer than the batch.
                unsafe { batch.zero(DeviceSliceMut::of(&mut self.state, parameter.row(row))?) };
            }
        }
        batch.finish()
    }

    pub fn forget_residuals(&mut self, kernels: &ServerKernels) -> Result<()> {
        let mut batch = kernels.batch();
        for residuals in &mut self.residuals {
            // SAFETY: the residuals are borrowed for longer than the batch.
            unsafe { batch.zero(DeviceSliceMut::all_of(residuals)?) };
        }
        batch.finish()
    }
}
