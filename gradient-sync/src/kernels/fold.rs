//! The loop behind every reduction: load a block from each source, combine, store to each target.

use std::marker::PhantomData;
use std::mem::MaybeUninit;
use std::ops::Range;

use super::InstructionSet;
use super::formats::{Accumulator, Format};
use super::operators::Operator;
use crate::tree::Tree;

/// The memory that one pass reads and writes.
#[derive(Clone, Copy)]
pub(super) struct Pass<'a> {
    /// In rank order, and at least one.
    pub sources: &'a [*const u8],
    /// One for each source, if the operator weighs them.
    pub weights: &'a [f64],
    pub targets: &'a [*mut u8],
    pub count: usize,
    /// What the result is divided by: 1, except for an average.
    pub divisor: usize,
}

/// An instance of [`fold`], with the same contract.
pub(super) type Kernel = unsafe fn(InstructionSet, &Pass<'_>);

/// Combines sources of format `In` with `Op` along the tree, into targets of format `Out`, in
/// blocks of `N` elements.
///
/// # Safety
///
/// Every source must be readable, and every target writable, for `pass.count` elements of its
/// format. A target may overlap a source only if the two are the same range.
pub(super) unsafe fn fold<In, Out, Op, const N: usize>(set: InstructionSet, pass: &Pass<'_>)
where
    In: Format,
    Out: Format<Accumulator = In::Accumulator>,
    Op: Operator<In::Accumulator>,
{
    let body_end = pass.count - pass.count % N;
    if body_end > 0 {
        set.run(
            #[inline(always)]
            // SAFETY: whole blocks within `count`, for which the caller vouches.
            |set| unsafe { Blocks::<In, Out, Op, N>::new(set).run(*pass, 0..body_end) },
        );
    }
    let (set, shorts_end) = (
        InstructionSet::BASELINE,
        pass.count - pass.count % SHORT_BLOCK,
    );
    const { assert!(N.is_multiple_of(SHORT_BLOCK)) };
    // SAFETY: the rest of `count`.
    unsafe {
        Blocks::<In, Out, Op, SHORT_BLOCK>::new(set).run(*pass, body_end..shorts_end);
        Blocks::<In, Out, Op, 1>::new(set).run(*pass, shorts_end..pass.count);
    }
}

/// A call of a few dozen elements would otherwise spend most of its time on single ones.
const SHORT_BLOCK: usize = 8;
const MAX_HEIGHT: usize = usize::BITS as usize;

/// Keeps a vector on the stack from straddling two cache lines.
#[repr(align(64))]
struct CacheAligned<T>(T);

/// Asks for a later block early, because the CPU's own prefetcher stops at each 4 KiB boundary.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
fn prefetch_after<Block>(block: *const Block) {
    use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
    const CACHE_LINE: usize = 64;
    const DISTANCE: usize = 2048;
    for line in 0..size_of::<Block>() / CACHE_LINE {
        let ahead = block
            .cast::<i8>()
            .wrapping_add(DISTANCE + CACHE_LINE * line);
        // SAFETY: a prefetch never faults, and every x86-64 CPU has it.
        unsafe { _mm_prefetch::<_MM_HINT_T0>(ahead) };
    }
}

/// A block is read from every source before it is stored, which is why a target may be a source.
struct Blocks<In, Out, Op, const N: usize> {
    set: InstructionSet,
    types: PhantomData<(In, Out, Op)>,
}

impl<In, Out, Op, const N: usize> Blocks<In, Out, Op, N>
where
    In: Format,
    Out: Format<Accumulator = In::Accumulator>,
    Op: Operator<In::Accumulator>,
{
    #[inline(always)]
    fn new(set: InstructionSet) -> Self {
        Self {
            set,
            types: PhantomData,
        }
    }

    /// # Safety
    ///
    /// As for [`fold`]. `elements` must be whole blocks within `pass.count`.
    #[inline(always)]
    unsafe fn run(&self, pass: Pass<'_>, elements: Range<usize>) {
        let mut at = elements.start;
        while at < elements.end {
            // SAFETY: the block at `at` lies within `elements`.
            unsafe {
                let block = if pass.sources.len() <= 2 {
                    self.load_leaf(pass, 0..pass.sources.len(), at)
                } else {
                    self.combine_along_tree(pass, at)
                };
                self.store(block, pass, at);
            }
            at += N;
        }
    }

    /// Walks the pairs of leaves from left to right, holding at most one finished subtree of each
    /// height. As in counting in binary, a pair completes as many as its number has trailing ones.
    ///
    /// # Safety
    ///
    /// There must be at least two sources, each readable for the block at element `at`.
    #[inline(always)]
    unsafe fn combine_along_tree(&self, pass: Pass<'_>, at: usize) -> [In::Accumulator; N] {
        let tree = Tree::new(pass.sources.len());
        let mut subtrees = [const { MaybeUninit::<CacheAligned<_>>::uninit() }; MAX_HEIGHT];
        let mut pair = 0;
        loop {
            let (left, right) = (tree.ranks_of(2 * pair), tree.ranks_of(2 * pair + 1));
            // SAFETY: the tree's ranks index the sources, for which the caller vouches.
            let mut block = unsafe {
                Self::combine(
                    self.load_leaf(pass, left, at),
                    self.load_leaf(pass, right, at),
                )
            };
            let mut height = 0;
            while (pair >> height) & 1 == 1 {
                // SAFETY: this bit of `pair` is set, so an earlier pair left a subtree here.
                block = Self::combine(unsafe { subtrees[height].assume_init_ref() }.0, block);
                height += 1;
            }
            pair += 1;
            if 2 * pair == tree.leaves() {
                return block;
            }
            subtrees[height].write(CacheAligned(block));
        }
    }

    /// # Safety
    ///
    /// `leaf` must index one or two sources, each readable for the block at element `at`.
    #[inline(always)]
    unsafe fn load_leaf(
        &self,
        pass: Pass<'_>,
        leaf: Range<usize>,
        at: usize,
    ) -> [In::Accumulator; N] {
        // SAFETY: the caller vouches for the sources, and that there is a first.
        unsafe {
            let first = self.load(pass, leaf.start, at);
            match leaf.len() {
                2 => Self::combine(first, self.load(pass, leaf.start + 1, at)),
                _ => first,
            }
        }
    }

    #[inline(always)]
    fn combine(
        mut left: [In::Accumulator; N],
        right: [In::Accumulator; N],
    ) -> [In::Accumulator; N] {
        for lane in 0..N {
            left[lane] = Op::apply(left[lane], right[lane]);
        }
        left
    }

    /// # Safety
    ///
    /// There must be a source at `index`, readable for the block at element `at`.
    #[inline(always)]
    unsafe fn load(&self, pass: Pass<'_>, index: usize, at: usize) -> [In::Accumulator; N] {
        // SAFETY: the caller vouches for the range, and any bits are a stored value.
        let stored = unsafe {
            let source = *pass.sources.get_unchecked(index);
            let block = source.cast::<In::Stored>().add(at);
            #[cfg(target_arch = "x86_64")]
            prefetch_after(block.cast::<[In::Stored; N]>());
            block.cast::<[In::Stored; N]>().read_unaligned()
        };
        Op::weigh(In::widen(self.set, stored), pass.weights, index)
    }

    /// # Safety
    ///
    /// Every target must be writable for the block at element `at`.
    #[inline(always)]
    unsafe fn store(&self, mut block: [In::Accumulator; N], pass: Pass<'_>, at: usize) {
        if pass.divisor != 1 {
            block = Accumulator::average(block, pass.divisor);
        }
        let stored = Out::narrow(self.set, block);
        for target in pass.targets {
            // SAFETY: the caller vouches for the range.
            unsafe {
                let block = target.cast::<Out::Stored>().add(at);
                block.cast::<[Out::Stored; N]>().write_unaligned(stored);
            }
        }
    }
}
