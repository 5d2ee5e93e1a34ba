//! What a subscriber wants, and where it is to go.

use super::boxes::Indices;
use crate::Tensor;

/// A published tensor or a box of one, and its place in a target.
#[derive(Clone, Debug)]
#[must_use]
pub struct Selection {
    pub(super) name: String,
    pub(super) whole: Option<(Indices, Indices)>,
    pub(super) place: Option<(Indices, Indices)>,
}

impl Selection {
    /// All of the tensor of this name, which fills the target.
    pub fn new(name: impl Into<String>) -> Self {
        Self {
            name: name.into(),
            whole: None,
            place: None,
        }
    }

    /// Takes only the box at `offset`. The published tensor must have the shape `whole`.
    pub fn of_whole(mut self, whole: impl AsRef<[usize]>, offset: impl AsRef<[usize]>) -> Self {
        self.whole = Some((whole.as_ref().into(), offset.as_ref().into()));
        self
    }

    /// Fills only the target's box of this `shape` at `offset`, as when several tensors are fused.
    pub fn into_box(mut self, shape: impl AsRef<[usize]>, offset: impl AsRef<[usize]>) -> Self {
        self.place = Some((shape.as_ref().into(), offset.as_ref().into()));
        self
    }
}

/// The tensors that an update writes, in host or GPU memory. Floats of 16 bits or more are converted
/// to each one's dtype.
#[derive(Debug, Default)]
#[must_use]
pub struct Targets<'a>(pub(super) Vec<(&'a mut Tensor, Vec<Selection>)>);

impl<'a> Targets<'a> {
    /// None.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a tensor that gets all of the published one of this name.
    pub fn tensor(self, name: impl Into<String>, tensor: &'a mut Tensor) -> Self {
        self.fill(tensor, [Selection::new(name)])
    }

    /// Adds a tensor that gets these selections, which may not overlap in it.
    pub fn fill(
        mut self,
        tensor: &'a mut Tensor,
        selections: impl IntoIterator<Item = Selection>,
    ) -> Self {
        self.0.push((tensor, selections.into_iter().collect()));
        self
    }
}
