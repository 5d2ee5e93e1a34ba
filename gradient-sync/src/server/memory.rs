//! A server's tensors. Each bucket has its own, so that it can travel while others are written.

use tensor_transport::{DType, Pool, Tensor};

use super::backup::Backup;
use super::layout::{Bucket, Layout};
use super::overlap::Overlap;
use crate::Result;
use crate::device_slice::DeviceSliceMut;

/// A bucket's gradients.
pub(super) struct GradBucket {
    pub gradients: Tensor,
    /// What travels in their place, if they are compressed.
    pub rounded: Option<Tensor>,
}

/// A failure while the weights are handed out drops all of it, since frozen peers may still write.
pub(super) struct ServerMemory {
    pub weights: Vec<Tensor>,
    /// `None` while the overlap has it.
    pub grads: Vec<Option<GradBucket>>,
    /// What compression has lost so far. Without it, there are none.
    pub residuals: Vec<Tensor>,
    pub state: Tensor,
    /// A rank that is alone has nothing to overlap.
    pub overlap: Option<Overlap>,
    /// Made when a framework's optimizer first gets at the weights themselves.
    pub backup: Option<Backup>,
}

/// What only the server uses.
pub(super) struct Private {
    rounded: Vec<Tensor>,
    residuals: Vec<Tensor>,
    state: Tensor,
}

impl Private {
    pub fn new(pool: &Pool, layout: &Layout, compresses: bool) -> Result<Self> {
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
        let load = |gradients| {
            Some(GradBucket {
                gradients,
                rounded: rounded.next(),
            })
        };
        Self {
            weights,
            grads: gradients.into_iter().map(load).collect(),
            residuals: private.residuals,
            state: private.state,
            overlap: None,
            backup: None,
        }
    }

    /// All of it in the pool, and zero.
    pub fn new(pool: &Pool, layout: &Layout, compresses: bool) -> Result<Self> {
        let in_arenas = || -> Result<Vec<Tensor>> {
            let arenas = layout
                .arenas()
                .map(|buckets| allocate(pool, layout.precision.stored, buckets));
            Ok(Result::<Vec<_>>::from_iter(arenas)?
                .into_iter()
                .flatten()
                .collect())
        };
        let private = Private::new(pool, layout, compresses)?;
        Ok(Self::of(in_arenas()?, in_arenas()?, private))
    }

    /// The gradients of a bucket, within a step that has taken every load back.
    pub fn load(grads: &mut [Option<GradBucket>], bucket: usize) -> &mut GradBucket {
        grads[bucket].as_mut().expect("the overlap has ended")
    }

    /// Whether a bucket's gradients never came back from an overlap that was stopped.
    pub fn lacks_gradients(&self) -> bool {
        self.overlap.is_none() && self.grads.iter().any(Option::is_none)
    }

    /// The weights and the gradients of each of the user's arenas in turn, as flat tensors. Those
    /// with the weights of the bucket `withheld`, or with gradients that are lacking, are `None`.
    pub fn into_buffers(self, layout: &Layout, withheld: Option<usize>) -> Vec<Option<Tensor>> {
        let weights = (self.weights.into_iter().zip(0..))
            .map(|(weights, bucket)| Some(weights).filter(|_| withheld != Some(bucket)));
        let gradients = self.grads.into_iter().map(|it| Some(it?.gradients));
        let (mut pairs, mut buffers) = (weights.zip(gradients), Vec::new());
        for buckets in layout.arenas() {
            let parts: (Vec<_>, Vec<_>) = pairs.by_ref().take(buckets.len()).unzip();
            if layout.parameters[buckets[0].parameters.start]
                .declared
                .is_foreign
            {
                let join = |parts| Tensor::join(Option::from_iter(parts)?).ok();
                buffers.extend([parts.0, parts.1].map(join));
            }
        }
        buffers
    }

    /// Zeroes the optimizer's state, and leaves the master weights.
    pub fn forget_state(&mut self, layout: &Layout) -> Result<()> {
        let first = usize::from(layout.precision.is_mixed());
        for parameter in &layout.parameters {
            for row in first..first + parameter.declared.state_names.len() {
                let bytes = parameter.row(layout.precision, row, &parameter.own);
                DeviceSliceMut::of(&mut self.state, bytes)?.zero()?;
            }
        }
        Ok(())
    }

    pub fn forget_residuals(&mut self) -> Result<()> {
        for residuals in &mut self.residuals {
            DeviceSliceMut::all_of(residuals)?.zero()?;
        }
        Ok(())
    }
}

pub(super) fn zeros(pool: &Pool, dtype: DType, count: usize) -> Result<Tensor> {
    let layout = tensor_transport::Layout::new(dtype, [count])?;
    let buffer = pool.alloc_lasting(layout.byte_len());
    Ok(Tensor::from_buffer(
        buffer.map_err(tensor_transport::Error::from)?,
        layout,
    )?)
}

/// One buffer of zeros, cut into these buckets.
pub(super) fn allocate(pool: &Pool, dtype: DType, buckets: &[Bucket]) -> Result<Vec<Tensor>> {
    let count = buckets.iter().map(|bucket| bucket.count).sum();
    if buckets.is_empty() {
        return Ok(Vec::new());
    }
    Ok(cut(zeros(pool, dtype, count)?, buckets))
}

/// `arena` has the elements of these buckets.
pub(super) fn cut(arena: Tensor, buckets: &[Bucket]) -> Vec<Tensor> {
    let counts = Vec::from_iter(buckets.iter().map(|bucket| bucket.count));
    arena.split(&counts).expect("the caller has counted")
}
