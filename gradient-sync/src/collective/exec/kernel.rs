//! The arithmetic that makes a chunk of a result.

use std::ops::Range;

use super::Backend;
use crate::Result;
use crate::collective::algorithms::Origin;
use crate::kernels::{Fold, Reduction};

/// How the ranks' inputs are combined.
#[derive(Clone, Copy)]
pub(crate) struct ReduceSpec<'a> {
    pub reduction: Reduction,
    /// One for each rank if the reduction is weighted, and otherwise none.
    pub weights: &'a [f64],
    /// What an average is divided by.
    pub total: usize,
}

impl ReduceSpec<'_> {
    pub(super) fn plain(reduction: Reduction, ranks: usize) -> Self {
        Self {
            reduction,
            weights: &[],
            total: ranks,
        }
    }

    pub(super) fn origin(&self, is_in_place: bool) -> Origin {
        Origin::Inputs {
            element: self.reduction.element_size(),
            partial: self.reduction.accumulator_size(),
            is_in_place,
        }
    }
}

/// What a schedule's reductions mean.
pub(crate) struct Arithmetic<'a> {
    pub(super) spec: Option<ReduceSpec<'a>>,
    pub(super) kernel: &'a mut dyn ChunkKernel,
}

impl<'a> Arithmetic<'a> {
    pub fn new(spec: Option<ReduceSpec<'a>>, kernel: &'a mut dyn ChunkKernel) -> Self {
        Self { spec, kernel }
    }
}

/// A chunk of what is to be combined.
pub(crate) struct Sources<'a> {
    pub(super) backend: &'a Backend,
    pub(super) fold: Fold<'a>,
    pub(super) starts: &'a mut [*const u8],
}

impl Sources<'_> {
    /// Combines the next `count` elements into each of `targets`.
    ///
    /// # Safety
    /// The chunk has so many left, and the targets are where the sources are, and as [`Fold::run`]
    /// requires.
    pub unsafe fn combine(&mut self, count: usize, targets: &[*mut u8]) -> Result<()> {
        // SAFETY: whoever made this vouched for the sources throughout the chunk.
        unsafe { self.backend.fold(&self.fold, self.starts, targets, count) }?;
        self.skip(count);
        Ok(())
    }

    pub fn skip(&mut self, count: usize) {
        for start in &mut *self.starts {
            *start = start.wrapping_add(count * self.fold.source_size);
        }
    }
}

pub(crate) trait ChunkKernel: Send {
    /// `chunk` says which elements these are. There are `sources` if the ranks' inputs are
    /// combined. `targets` start with this rank's own.
    ///
    /// # Safety
    /// The sources are readable and every target is writable throughout the chunk, and nothing else
    /// in this process touches them. A target overlaps a source only in a call that works in place,
    /// and then exactly. The first target is as aligned as the output.
    unsafe fn process(
        &mut self,
        chunk: Range<usize>,
        sources: Option<Sources<'_>>,
        targets: &[*mut u8],
    ) -> Result<()>;
}

/// Stores the combined sources in the targets.
pub(crate) struct ReduceOnly;

impl ChunkKernel for ReduceOnly {
    unsafe fn process(
        &mut self,
        chunk: Range<usize>,
        sources: Option<Sources<'_>>,
        targets: &[*mut u8],
    ) -> Result<()> {
        let mut sources = sources.expect("a reduction has sources");
        // SAFETY: the caller's contract is the kernel's.
        unsafe { sources.combine(chunk.len(), targets) }
    }
}
