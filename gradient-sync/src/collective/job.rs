//! What the owner of a shard is to do with it.

use std::ops::Range;

use crate::kernels::Reduction;

/// The same on every rank, but for `kept`. The result is the first `len` bytes of each rank's operand.
pub(crate) struct Job<S> {
    pub len: usize,
    /// Where in the operand the input starts: at 0, or beyond the result.
    pub input_at: usize,
    pub source: Source<S>,
    /// If given, this rank works through these bytes in place of its shard, and its stage keeps the
    /// result: it gets no targets, and nothing is handed out.
    pub kept: Option<Range<usize>>,
}

pub(crate) enum Source<S> {
    /// The result is made from every rank's input.
    Everyone(S),
    /// The result is this rank's input, which stays as it is.
    Root(usize),
}

impl<S> Job<S> {
    pub fn in_place(len: usize, source: Source<S>) -> Self {
        Self {
            len,
            input_at: 0,
            source,
            kept: None,
        }
    }

    pub(super) fn reads_from(&self, rank: usize) -> bool {
        !matches!(self.source, Source::Root(root) if root != rank)
    }

    pub(super) fn delivers_to(&self, rank: usize) -> bool {
        self.kept.is_none() && !matches!(self.source, Source::Root(root) if root == rank)
    }
}

/// The arithmetic that turns a chunk of every rank's input into a chunk of the result.
pub(crate) trait Stage {
    /// `chunk` says which bytes of the result these are. `sources` are in rank order, and may be
    /// changed. `targets` start with this rank's own.
    ///
    /// # Safety
    /// Every source is readable and every target writable for the chunk's length, and nothing else
    /// in this process touches them. A target overlaps a source only in a job that is in place, and
    /// then exactly. The first target is as aligned as the operand.
    unsafe fn process(
        &mut self,
        chunk: Range<usize>,
        sources: &mut [*const u8],
        targets: &[*mut u8],
    );
}

impl Stage for Reduction {
    unsafe fn process(
        &mut self,
        chunk: Range<usize>,
        sources: &mut [*const u8],
        targets: &[*mut u8],
    ) {
        // SAFETY: the caller's contract is the kernel's.
        unsafe { self.reduce(sources, targets, chunk.len() / self.element_size()) };
    }
}
