//! A server's tensors. Each bucket has its own, so that it can travel while others are written.

use tensor_transport::{DType, Pool, Tensor};

use super::backup::Backup;
use super::buckets::{GradBucket, allocate, zeros};
use super::layout::Layout;
use super::overlap::Overlap;
use crate::Result;
use crate::device_slice::DeviceSliceMut;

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
        let bucket = |gradients| {
            Some(GradBucket {
                gradients,
                rounded: rounded.next(),
            })
        };
        Self {
            weights,
            grads: gradients.into_iter().map(bucket).collect(),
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
