//! What the ranks find out together in a step.

use fixedbitset::FixedBitSet;

use super::layout::{ModelLayout, Parameter};
use super::sums::Samples;

/// Flags that travel after the parameters' bits: some rank's samples are not 1, and some rank has
/// offered a bucket to the overlap.
pub(super) const IS_WEIGHTED: usize = 0;
pub(super) const IS_OVERLAPPED: usize = 1;
const FLAGS: usize = 2;

pub(super) struct StepTally {
    /// The used-parameter bitmap: those that are to be updated, and then the flags.
    pub live: FixedBitSet,
    pub samples: Samples,
    /// This rank's part in those two.
    pub own: FixedBitSet,
    pub own_samples: u64,
    /// For each bucket, whether the owners have its combined gradients.
    pub is_summed: Vec<bool>,
    /// What those are yet to be multiplied by.
    pub scale: f64,
}

impl StepTally {
    pub fn new(layout: &ModelLayout) -> Self {
        Self {
            live: FixedBitSet::with_capacity(layout.parameters.len() + FLAGS),
            samples: Samples::default(),
            own: FixedBitSet::with_capacity(layout.parameters.len() + FLAGS),
            own_samples: 1,
            is_summed: vec![false; layout.buckets.len()],
            scale: 1.0,
        }
    }

    /// The live parameters of which this rank owns a part.
    pub fn own_live<'a>(&self, layout: &'a ModelLayout) -> impl Iterator<Item = &'a Parameter> {
        let live = self.live.ones().filter_map(|it| layout.parameters.get(it));
        live.filter(|parameter| !parameter.own.is_empty())
    }

    pub fn has_live(&self, layout: &ModelLayout, bucket: usize) -> bool {
        let mut parameters = layout.buckets[bucket].parameters.clone();
        parameters.any(|index| self.live.contains(index))
    }
}
