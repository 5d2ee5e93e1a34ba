//! What the owner of a shard is to do with it.

use std::marker::PhantomData;
use std::ops::Range;

use tensor_transport::Node;
use tensor_transport::communicator::Span;

use super::site::Site;
use super::{Division, Operand, Shards};
use crate::Result;
use crate::kernels::{Fold, Reduction};

/// The same on every rank, but for the stage's own state.
pub(crate) struct Job<'a, S> {
    pub owners: Owners<'a>,
    /// Bytes per element of the output.
    pub element: usize,
    pub source: Source<'a>,
    pub destination: Destination,
    pub stage: S,
}

/// Which elements each rank works through.
#[derive(Clone, Copy)]
pub(crate) enum Owners<'a> {
    Even(Shards),
    Given(&'a Division),
}

impl Owners<'_> {
    pub fn of(self, rank: usize) -> Range<usize> {
        match self {
            Self::Even(shards) => shards.of(rank),
            Self::Given(parts) => parts.elements_of(rank),
        }
    }
}

#[derive(Clone, Copy)]
pub(crate) enum Source<'a> {
    /// The stage makes the result from every rank's input.
    Everyone(Recipe<'a>),
    /// The result is this rank's input, which stays as it is. The stage is not used.
    Root(usize),
    /// The stage makes the result from what its rank has.
    Nobody,
}

/// How the ranks' inputs are combined.
#[derive(Clone, Copy)]
pub(crate) struct Recipe<'a> {
    pub reduction: Reduction,
    /// One for each rank if the reduction is weighted, and otherwise none.
    pub weights: &'a [f64],
    /// What an average is divided by.
    pub total: usize,
}

impl Recipe<'_> {
    pub fn plain(reduction: Reduction, ranks: usize) -> Self {
        Self {
            reduction,
            weights: &[],
            total: ranks,
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Destination {
    /// The stage keeps the result, and gets no targets.
    Stage,
    /// The owner's output.
    Owner,
    /// Every rank's output.
    Everyone,
}

impl<'a> Job<'a, Store> {
    /// Gives every rank the result, in place of its `count` elements of input.
    pub fn in_place(count: usize, element: usize, ranks: usize, source: Source<'a>) -> Self {
        Self {
            owners: Owners::Even(Shards::new(count, element, ranks)),
            element,
            source,
            destination: Destination::Everyone,
            stage: Store,
        }
    }
}

impl<'a, S> Job<'a, S> {
    pub(super) fn with_stage<T>(self, stage: T) -> Job<'a, T> {
        Job {
            owners: self.owners,
            element: self.element,
            source: self.source,
            destination: self.destination,
            stage,
        }
    }

    /// Bytes per element of an input.
    pub(super) fn input_element(&self) -> usize {
        match self.source {
            Source::Everyone(recipe) => recipe.reduction.element_size(),
            Source::Root(_) | Source::Nobody => self.element,
        }
    }

    pub(super) fn reads_from(&self, rank: usize) -> bool {
        match self.source {
            Source::Everyone(_) => true,
            Source::Root(root) => root == rank,
            Source::Nobody => false,
        }
    }

    pub(super) fn delivers_to(&self, rank: usize) -> bool {
        self.destination == Destination::Everyone
            && !matches!(self.source, Source::Root(root) if root == rank)
    }
}

/// The bytes that hold these elements.
pub(crate) fn bytes_of(elements: &Range<usize>, element: usize) -> Range<usize> {
    elements.start * element..elements.end * element
}

/// A chunk of what is to be combined.
pub(crate) struct Terms<'a> {
    pub(super) site: &'a Site,
    pub(super) fold: Fold<'a>,
    pub(super) sources: &'a mut [*const u8],
}

impl Terms<'_> {
    /// Combines the next `count` elements into each of `targets`.
    ///
    /// # Safety
    /// The chunk has so many left, and the targets are where the terms are, and as [`Fold::run`] requires.
    pub unsafe fn combine(&mut self, count: usize, targets: &[*mut u8]) -> Result<()> {
        // SAFETY: whoever made this vouched for the sources throughout the chunk.
        unsafe { self.site.fold(&self.fold, self.sources, targets, count) }?;
        self.skip(count);
        Ok(())
    }

    pub fn skip(&mut self, count: usize) {
        for source in &mut *self.sources {
            *source = source.wrapping_add(count * self.fold.source_size);
        }
    }
}

/// The arithmetic that makes a chunk of the result.
pub(crate) trait Stage {
    /// `chunk` says which elements these are. There are `terms` if the source is everyone.
    /// `targets` start with this rank's own.
    ///
    /// # Safety
    /// The terms are readable and every target is writable throughout the chunk, and nothing else
    /// in this process touches them. A target overlaps a term only in a job that is in place, and
    /// then exactly. The first target is as aligned as the output.
    unsafe fn process(
        &mut self,
        chunk: Range<usize>,
        terms: Option<Terms<'_>>,
        targets: &[*mut u8],
    ) -> Result<()>;
}

/// Stores the combined terms in the targets.
pub(crate) struct Store;

impl Stage for Store {
    unsafe fn process(
        &mut self,
        chunk: Range<usize>,
        terms: Option<Terms<'_>>,
        targets: &[*mut u8],
    ) -> Result<()> {
        let mut terms = terms.expect("only a reduction is stored");
        // SAFETY: the caller's contract is the kernel's.
        unsafe { terms.combine(chunk.len(), targets) }
    }
}

/// Stores the combined terms in memory of its own, which is where the inputs are.
pub(crate) struct Aside<'a> {
    result: Span,
    first: usize,
    element: usize,
    borrow: PhantomData<&'a mut [u8]>,
}

impl<'a> Aside<'a> {
    /// `result` starts with the element `first`, and has so many bytes for each.
    pub fn new(node: &Node, mut result: Operand<'a>, first: usize, element: usize) -> Result<Self> {
        Ok(Self {
            result: result.span(node, true)?,
            first,
            element,
            borrow: PhantomData,
        })
    }
}

impl Stage for Aside<'_> {
    unsafe fn process(
        &mut self,
        chunk: Range<usize>,
        terms: Option<Terms<'_>>,
        _: &[*mut u8],
    ) -> Result<()> {
        let place = self.result.part(
            (chunk.start - self.first) * self.element,
            chunk.len() * self.element,
        );
        let target = place.expect("the result has room for the shard").as_ptr();
        // SAFETY: the caller vouches for the terms, and the target is borrowed exclusively.
        unsafe { Store.process(chunk, terms, &[target]) }
    }
}
