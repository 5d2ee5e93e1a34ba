//! Reductions.

use std::ffi::{CStr, c_void};

use super::DType;
use super::batch::{Batch, Job};
use super::launch::Extent;
use super::table::Table;
use crate::driver::address;
use crate::{Error, Gpu, Result};

/// The addresses and weights that go with a launch.
const WORDS: usize = 128;
/// What the kernel's stack of subtrees has room for.
const MAX_ARRAYS: usize = 1 << 16;

/// How two elements combine. For `Bool`, a sum or maximum is `Or`, and a product or minimum `And`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ReduceOp {
    /// Integers wrap around.
    Sum,
    /// Integers wrap around.
    Product,
    /// A NaN wins, and -0 is less than 0.
    Min,
    /// A NaN wins, and 0 is greater than -0.
    Max,
    /// Bitwise, and not for floats.
    And,
    /// Bitwise, and not for floats.
    Or,
    /// Bitwise, and not for floats.
    Xor,
}

/// What [`Gpu::reduce`] computes.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Reduction<'a> {
    op: ReduceOp,
    element: DType,
    source: DType,
    target: DType,
    weights: Option<&'a [f64]>,
    divisor: usize,
}

/// The arrays of one reduction in [`Gpu::reduce_many`].
#[derive(Clone, Copy, Debug)]
pub struct Operands<'a> {
    /// What is combined, in this order.
    pub sources: &'a [*const u8],
    /// Each gets the result.
    pub targets: &'a [*mut u8],
    /// The elements of each array.
    pub count: usize,
}

#[repr(C)]
struct Fold {
    extent: Extent,
    op: u64,
    sources: u64,
    targets: u64,
    divisor: u64,
    leaves: u64,
    is_weighted: u64,
    is_signed: u64,
    is_bool: u64,
    table: u64,
}

// SAFETY: its fields, and those of an extent, are all `u64`.
unsafe impl Job for Fold {}

#[repr(C)]
struct SingleFold {
    fold: Fold,
    words: [u64; WORDS],
}

impl<'a> Reduction<'a> {
    /// Combines arrays of `element` with `op`.
    pub fn new(element: DType, op: ReduceOp) -> Self {
        Self {
            op,
            element,
            source: element,
            target: element,
            weights: None,
            divisor: 1,
        }
    }

    /// Multiplies each source of a sum of floats by its weight first.
    pub fn weighted(self, weights: &'a [f64]) -> Self {
        Self {
            weights: Some(weights),
            ..self
        }
    }

    /// Divides a result of floats, once, before it is rounded.
    pub fn divided_by(self, divisor: usize) -> Self {
        Self { divisor, ..self }
    }

    /// Takes sources that are partial results, of the [widened](DType::widened) type.
    pub fn of_partials(self) -> Self {
        Self {
            source: self.element.widened(),
            ..self
        }
    }

    /// Leaves the result as a partial one, of the [widened](DType::widened) type.
    pub fn unrounded(self) -> Self {
        Self {
            target: self.element.widened(),
            ..self
        }
    }

    fn kernel(&self) -> &'static CStr {
        use DType::*;
        match (self.source, self.target) {
            (F16, F16) => c"reduce_f16",
            (F16, _) => c"widen_f16",
            (_, F16) => c"finish_f16",
            (BF16, BF16) => c"reduce_bf16",
            (BF16, _) => c"widen_bf16",
            (_, BF16) => c"finish_bf16",
            (F32, _) => c"reduce_f32",
            (F64, _) => c"reduce_f64",
            (Bool | U8 | I8, _) => c"reduce_8",
            (U16 | I16, _) => c"reduce_16",
            (U32 | I32, _) => c"reduce_32",
            (U64 | I64, _) => c"reduce_64",
        }
    }

    /// There are kernels for what a parameter server sums.
    fn batch_kernel(&self) -> Option<&'static CStr> {
        use DType::*;
        match (self.source, self.target) {
            (F16, F16) => Some(c"reduce_many_f16"),
            (BF16, BF16) => Some(c"reduce_many_bf16"),
            (BF16, F32) => Some(c"widen_many_bf16"),
            (F32, F32) => Some(c"reduce_many_f32"),
            (F64, F64) => Some(c"reduce_many_f64"),
            _ => None,
        }
    }

    fn check(&self, sources: usize, targets: usize) -> Result<()> {
        let is_float = matches!(self.element.widened(), DType::F32 | DType::F64);
        let fits =
            |weights: &[f64]| is_float && self.op == ReduceOp::Sum && weights.len() == sources;
        Err(Error::Launch(
            if sources == 0 || sources.max(targets) > MAX_ARRAYS {
                "a reduction takes 1 to 65536 sources, and at most as many targets"
            } else if is_float && matches!(self.op, ReduceOp::And | ReduceOp::Or | ReduceOp::Xor) {
                "floats have no bitwise operations"
            } else if self.divisor == 0 || (self.divisor > 1 && !is_float) {
                "only floats can be divided, and not by 0"
            } else if !self.weights.is_none_or(fits) {
                "weights need a sum of floats, and there must be one for each source"
            } else {
                return Ok(());
            },
        ))
    }

    /// The kernel's arguments, and the words of its table.
    fn fold(&self, operands: Operands<'_>) -> Result<(Fold, impl Iterator<Item = u64> + Clone)> {
        use DType::{Bool, I8, I16, I32, I64};
        let (sources, targets) = (operands.sources.len(), operands.targets.len());
        self.check(sources, targets)?;
        let arrays = (operands
            .sources
            .iter()
            .map(|&it| (address(it), self.source)))
        .chain(
            operands
                .targets
                .iter()
                .map(|&it| (address(it), self.target)),
        );
        let extent = Extent::new(operands.count, arrays.clone())?;
        let weights = self.weights.unwrap_or_default().iter();
        let words = (arrays.map(|(address, _)| address)).chain(weights.map(|it| it.to_bits()));
        let op = match (self.element, self.op) {
            (Bool, ReduceOp::Sum | ReduceOp::Max) => ReduceOp::Or,
            (Bool, ReduceOp::Product | ReduceOp::Min) => ReduceOp::And,
            (_, op) => op,
        };
        let fold = Fold {
            extent,
            op: op as u64,
            sources: sources as u64,
            targets: targets as u64,
            divisor: self.divisor as u64,
            leaves: 1 << sources.ilog2(),
            is_weighted: self.weights.is_some().into(),
            is_signed: matches!(self.element, I8 | I16 | I32 | I64).into(),
            is_bool: (self.element == Bool).into(),
            table: 0,
        };
        Ok((fold, words))
    }
}

impl Gpu {
    /// Combines `count` elements of the sources along one fixed balanced tree, and stores the result
    /// in every target. Six sources give `((s0 + s1) + (s2 + s3)) + (s4 + s5)`.
    ///
    /// With more than 128 sources, targets and weights together, the call blocks until it is done.
    ///
    /// # Errors
    /// [`Error::Launch`] if the reduction does not suit its dtype or its arrays, or one is
    /// misaligned, and [`Error::Driver`] if the kernel cannot be started. A call that blocks can
    /// also fail as [`Stream::synchronize`](crate::Stream::synchronize) does.
    ///
    /// # Safety
    /// See [`kernels`](super). A target may be exactly a source, if their types are the same.
    pub unsafe fn reduce(
        &self,
        stream: *mut c_void,
        reduction: &Reduction<'_>,
        sources: &[*const u8],
        targets: &[*mut u8],
        count: usize,
    ) -> Result<()> {
        let (fold, words) = reduction.fold(Operands {
            sources,
            targets,
            count,
        })?;
        let threads =
            (fold.extent.threads(reduction.source)).min(fold.extent.threads(reduction.target));
        let (kernel, len) = (reduction.kernel(), words.clone().count());
        let mut arguments = SingleFold {
            fold,
            words: [0; WORDS],
        };
        if len <= WORDS {
            (arguments.words.iter_mut().zip(words)).for_each(|(slot, word)| *slot = word);
            // SAFETY: the caller vouches for the stream and the arrays.
            return unsafe { self.launch(stream, kernel, threads, &mut arguments) };
        }
        let mut table = Table::new(self, len)?;
        // SAFETY: as above, and the table is kept until the stream is idle, even if that is late.
        unsafe {
            let started = table.fill(self, stream, words).and_then(|table| {
                arguments.fold.table = table;
                self.launch(stream, kernel, threads, &mut arguments)
            });
            started.and(self.synchronize(stream))
        }
    }

    /// [Reduces](Self::reduce) any number of sets of arrays, and blocks until they are done.
    ///
    /// They take one launch if the sources and the targets are floats of one type, or `BF16` and
    /// `F32`. Otherwise each takes its own.
    ///
    /// # Errors
    /// As [`reduce`](Self::reduce). If any set is refused, none is reduced.
    ///
    /// # Safety
    /// As [`reduce`](Self::reduce), for each. No set's target overlaps an array of another set.
    pub unsafe fn reduce_many(
        &self,
        stream: *mut c_void,
        reduction: &Reduction<'_>,
        sets: &[Operands<'_>],
    ) -> Result<()> {
        // One set is spared the copy of a table.
        let Some(kernel) = reduction.batch_kernel().filter(|_| sets.len() > 1) else {
            sets.iter()
                .try_for_each(|&it| reduction.fold(it).map(drop))?;
            // SAFETY: the caller vouches for the stream and the arrays.
            return unsafe {
                let start = |it: &Operands<'_>| {
                    self.reduce(stream, reduction, it.sources, it.targets, it.count)
                };
                sets.iter()
                    .try_for_each(start)
                    .and(self.synchronize(stream))
            };
        };
        let mut batch = Batch::default();
        for &operands in sets {
            let (mut fold, words) = reduction.fold(operands)?;
            fold.table = batch.push_list(words);
            batch.push_tiled(kernel, reduction.source, operands.count, &fold)?;
        }
        // SAFETY: as above.
        unsafe { batch.run(self, stream, || Ok(())) }
    }
}
