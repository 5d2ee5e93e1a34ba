//! The tensors of buckets.

use tensor_transport::{DType, Layout, Pool, Tensor};

use super::layout::{Bucket, ModelLayout, Parameter};
use crate::Result;
use crate::collective::Destination;
use crate::device_slice::DeviceSlice;

/// A bucket's gradients.
pub(super) struct GradientBucket {
    pub values: Tensor,
    /// What travels in their place, if they are compressed.
    pub rounded: Option<Tensor>,
    /// The combined gradients of this rank's shard in each [`Role`](super::layout::Role), if the
    /// server is elastic. Otherwise they take the place of the values.
    pub sums: Vec<Tensor>,
}

impl GradientBucket {
    /// The gradients of a bucket, within a step that has taken every bucket back.
    pub fn at(buckets: &mut [Option<Self>], bucket: usize) -> &mut Self {
        buckets[bucket].as_mut().expect("the overlap has ended")
    }

    /// The input of its sum, unless that is the output too, and the output.
    pub fn operands(&mut self) -> (Option<&mut Tensor>, &mut Tensor, Destination) {
        let (values, rounded) = (&mut self.values, self.rounded.as_mut());
        match self.sums.first_mut() {
            Some(own) => (
                Some(rounded.unwrap_or(values)),
                own,
                Destination::OwnersPart,
            ),
            None => (rounded, values, Destination::Owner),
        }
    }

    /// What holds the combined gradients of the layout's shard, and which element of the bucket is
    /// its first.
    pub fn summed(&self, layout: &ModelLayout, bucket: usize) -> (&Tensor, usize) {
        match self.sums.get(layout.role as usize) {
            Some(sums) => (sums, layout.own_in(bucket).start),
            None => (&self.values, 0),
        }
    }

    /// The combined gradients of the own part of a parameter, which is not empty.
    pub fn sums_of(&self, layout: &ModelLayout, parameter: &Parameter) -> Result<DeviceSlice<'_>> {
        let ((sums, first), own) = (self.summed(layout, parameter.bucket), &parameter.own);
        DeviceSlice::of(sums, parameter.bytes(&(own.start - first..own.end - first)))
    }
}

pub(super) fn zeros(pool: &Pool, dtype: DType, count: usize) -> Result<Tensor> {
    let layout = Layout::new(dtype, [count])?;
    let buffer = pool.alloc_lasting(layout.byte_len());
    let buffer = buffer.map_err(tensor_transport::Error::from)?;
    Ok(Tensor::from_buffer(buffer, layout)?)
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
