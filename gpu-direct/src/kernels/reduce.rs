//! Reductions.

use std::ffi::{CStr, c_void};

use super::DType;
use super::launch::Extent;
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

    fn fold(&self, extent: Extent, sources: usize, targets: usize) -> Fold {
        use DType::{Bool, I8, I16, I32, I64};
        let op = match (self.element, self.op) {
            (Bool, ReduceOp::Sum | ReduceOp::Max) => ReduceOp::Or,
            (Bool, ReduceOp::Product | ReduceOp::Min) => ReduceOp::And,
            (_, op) => op,
        };
        Fold {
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
            words: [0; WORDS],
        }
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
        reduction.check(sources.len(), targets.len())?;
        let arrays = (sources.iter().map(|&it| (address(it), reduction.source)))
            .chain(targets.iter().map(|&it| (address(it), reduction.target)));
        let extent = Extent::new(count, arrays.clone())?;
        let weights = reduction.weights.unwrap_or_default();
        let words =
            (arrays.map(|(address, _)| address)).chain(weights.iter().map(|it| it.to_bits()));
        let mut fold = reduction.fold(extent, sources.len(), targets.len());
        let threads = extent
            .threads(reduction.source)
            .min(extent.threads(reduction.target));

        if sources.len() + targets.len() + weights.len() <= WORDS {
            fold.words
                .iter_mut()
                .zip(words)
                .for_each(|(slot, word)| *slot = word);
            // SAFETY: the caller vouches for the stream and the arrays.
            return unsafe { self.launch(stream, reduction.kernel(), threads, &mut fold) };
        }
        let bytes = Vec::from_iter(words.flat_map(u64::to_le_bytes));
        let mut table = self.pool().alloc(bytes.len())?;
        self.upload(&bytes, &mut table)?;
        fold.table = address(table.as_ptr());
        // SAFETY: as above, and the table is kept until the stream is idle, even if that is late.
        unsafe {
            self.launch(stream, reduction.kernel(), threads, &mut fold)?;
            self.synchronize(stream)
        }
    }
}
