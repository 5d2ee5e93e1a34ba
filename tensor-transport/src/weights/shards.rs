//! What a rank of a trainer publishes.

use std::collections::BTreeMap;

use super::boxes::{Block, Indices};
use crate::{DType, Layout, Tensor};

/// A tensor of a model, or a box of one, in host or GPU memory.
#[derive(Clone, Debug)]
#[must_use]
pub struct Shard<'a> {
    pub(super) name: String,
    pub(super) tensor: &'a Tensor,
    /// Where its bytes start there.
    pub(super) start: usize,
    pub(super) dtype: DType,
    pub(super) block: Block,
    pub(super) whole: Indices,
}

impl<'a> Shard<'a> {
    /// All of the model's tensor of this name.
    pub fn new(name: impl Into<String>, tensor: &'a Tensor) -> Self {
        Self::in_buffer(name, tensor, 0, tensor.layout())
    }

    /// The same, where it has this layout, and its bytes are those of `buffer` from `start` on.
    pub fn in_buffer(
        name: impl Into<String>,
        buffer: &'a Tensor,
        start: usize,
        layout: &Layout,
    ) -> Self {
        Self {
            name: name.into(),
            tensor: buffer,
            start,
            dtype: layout.dtype(),
            block: Block::all_of(layout.shape()),
            whole: layout.shape().into(),
        }
    }

    /// Makes it the box at `offset` of a tensor that has the shape `whole`. Several ranks may have the
    /// same box, as replicas, but two boxes may not overlap otherwise.
    pub fn of_whole(mut self, whole: impl AsRef<[usize]>, offset: impl AsRef<[usize]>) -> Self {
        (self.whole, self.block.offset) = (whole.as_ref().into(), offset.as_ref().into());
        self
    }
}

/// One rank's part of a version. Shards in the same memory count as tied, and travel once.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct WeightSet<'a> {
    pub(super) shards: Vec<Shard<'a>>,
    pub(super) metadata: BTreeMap<String, String>,
}

impl<'a> WeightSet<'a> {
    /// An empty one.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a shard.
    pub fn shard(mut self, shard: Shard<'a>) -> Self {
        self.shards.push(shard);
        self
    }

    /// Adds a line of text for the subscribers, such as the training step. They get rank 0's.
    pub fn metadata(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.metadata.insert(name.into(), value.into());
        self
    }
}

impl<'a> FromIterator<Shard<'a>> for WeightSet<'a> {
    fn from_iter<I: IntoIterator<Item = Shard<'a>>>(shards: I) -> Self {
        shards.into_iter().fold(Self::new(), Self::shard)
    }
}
