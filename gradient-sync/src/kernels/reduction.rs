//! The kernels for one dtype and one operation, both chosen at run time.

use half::{bf16, f16};
use tensor_transport::DType;

use super::InstructionSet;
use super::fold::{Kernel, Pass, fold};
use super::formats::Format;
use super::operators::{And, Max, Min, Operator, Or, Product, Sum, Xor};
use crate::ReduceOp;

/// Combines elements of one dtype with one operation.
///
/// [`reduce`](Self::reduce) does it all at once. An algorithm that meets its peers one at a time
/// gets the same bits from [`widen`](Self::widen), [`combine`](Self::combine) along the
/// [`Tree`](crate::tree::Tree), and [`finish`](Self::finish).
#[derive(Clone, Copy, Debug)]
pub(crate) struct Reduction {
    kernels: &'static Kernels,
    set: InstructionSet,
    /// A bitwise operation treats an integer as several bytes. Otherwise this is 1.
    lanes_per_element: usize,
    averages: bool,
}

impl Reduction {
    /// Returns `None` where `op` has no meaning for `dtype`.
    pub(crate) fn new(dtype: DType, op: ReduceOp) -> Option<Self> {
        Self::with_instruction_set(dtype, op, InstructionSet::best())
    }

    pub(super) fn with_instruction_set(
        dtype: DType,
        op: ReduceOp,
        set: InstructionSet,
    ) -> Option<Self> {
        let kernels = Kernels::select(dtype, op)?;
        Some(Self {
            kernels,
            set,
            lanes_per_element: dtype.size() / kernels.stored_size,
            averages: op == ReduceOp::Avg,
        })
    }

    /// Combines `count` elements of `sources`, one for each rank in rank order, and stores the
    /// finished result in every target. One pass over memory, with no allocation.
    ///
    /// # Safety
    ///
    /// Every source must be readable, and every target writable, for `count` elements. They need no
    /// alignment, and no reference to them is formed. A target may be exactly a source, but must
    /// not otherwise overlap one.
    pub(crate) unsafe fn reduce(&self, sources: &[*const u8], targets: &[*mut u8], count: usize) {
        assert!(!sources.is_empty(), "a reduction needs a source");
        let pass = Pass {
            sources,
            targets,
            count: count * self.lanes_per_element,
            divisor: self.divisor(sources.len()),
        };
        // SAFETY: the caller's contract is the kernel's.
        unsafe { (self.kernels.reduce)(self.set, &pass) };
    }

    /// Bytes per element of a source or a target.
    pub(crate) fn element_size(&self) -> usize {
        self.kernels.stored_size * self.lanes_per_element
    }

    /// The size of the partial results for so many bytes of elements.
    pub(crate) fn partial_len(self, bytes: usize) -> usize {
        bytes / self.element_size() * self.accumulator_size()
    }

    /// Bytes per element of a partial result.
    pub(crate) fn accumulator_size(&self) -> usize {
        self.kernels.accumulator_size * self.lanes_per_element
    }

    /// Makes a partial result of one rank's input. Both must hold the same number of elements.
    pub(crate) fn widen(&self, input: &[u8], accumulator: &mut [u8]) {
        let pass = Pass {
            count: self.lanes_in(accumulator, input, self.kernels.stored_size),
            sources: &[input.as_ptr()],
            targets: &[accumulator.as_mut_ptr()],
            divisor: 1,
        };
        // SAFETY: both slices hold `count` lanes, and the borrows keep them apart.
        unsafe { (self.kernels.widen)(self.set, &pass) };
    }

    /// Folds `other`, the partial result of the neighbouring subtree, into `accumulator`.
    pub(crate) fn combine(&self, accumulator: &mut [u8], other: &[u8], other_is_left: bool) {
        let count = self.lanes_in(accumulator, other, self.kernels.accumulator_size);
        let target = accumulator.as_mut_ptr();
        let mut sources = [target.cast_const(), other.as_ptr()];
        if other_is_left {
            sources.reverse();
        }
        let pass = Pass {
            count,
            sources: &sources,
            targets: &[target],
            divisor: 1,
        };
        // SAFETY: both slices hold `count` lanes, and the target is exactly one of the sources.
        unsafe { (self.kernels.combine)(self.set, &pass) };
    }

    /// Averages and rounds the combined result of all `world` ranks.
    pub(crate) fn finish(&self, accumulator: &[u8], world: usize, output: &mut [u8]) {
        let pass = Pass {
            count: self.lanes_in(accumulator, output, self.kernels.stored_size),
            sources: &[accumulator.as_ptr()],
            targets: &[output.as_mut_ptr()],
            divisor: self.divisor(world),
        };
        // SAFETY: both slices hold `count` lanes, and the borrows keep them apart.
        unsafe { (self.kernels.finish)(self.set, &pass) };
    }

    fn divisor(&self, world: usize) -> usize {
        if self.averages { world } else { 1 }
    }

    /// The number of lanes in `accumulator`, having checked that `other` holds as many.
    fn lanes_in(&self, accumulator: &[u8], other: &[u8], other_lane_size: usize) -> usize {
        let lanes = accumulator.len() / self.kernels.accumulator_size;
        assert_eq!(
            (accumulator.len(), other.len()),
            (
                lanes * self.kernels.accumulator_size,
                lanes * other_lane_size
            ),
            "the buffers must hold the same whole number of elements"
        );
        lanes
    }
}

#[derive(Debug)]
struct Kernels {
    reduce: Kernel,
    widen: Kernel,
    combine: Kernel,
    finish: Kernel,
    stored_size: usize,
    accumulator_size: usize,
}

impl Kernels {
    /// For a format whose partial results are stored as it is, so that one kernel does everything.
    const fn direct<F: Format, Op: Operator<F::Accumulator>, const N: usize>() -> Self {
        let kernel: Kernel = fold::<F, F, Op, N>;
        Self {
            reduce: kernel,
            widen: kernel,
            combine: kernel,
            finish: kernel,
            stored_size: size_of::<F::Stored>(),
            accumulator_size: size_of::<F::Stored>(),
        }
    }

    /// For a 16-bit float. A lone source meets no operator, so all share the conversions of `Sum`.
    const fn through_f32<F: Format<Accumulator = f32>, Op: Operator<f32>, const N: usize>() -> Self
    {
        Self {
            reduce: fold::<F, F, Op, N>,
            widen: fold::<F, f32, Sum, N>,
            combine: fold::<f32, f32, Op, N>,
            finish: fold::<f32, F, Sum, N>,
            stored_size: size_of::<F::Stored>(),
            accumulator_size: size_of::<f32>(),
        }
    }

    fn select(dtype: DType, op: ReduceOp) -> Option<&'static Self> {
        /// Enough to pay for the walk along the tree, and few enough to stay in registers.
        const BLOCK_BYTES: usize = 256;

        macro_rules! kernels {
            ($kind:ident, $format:ty, $op:ty) => {{
                const LANES: usize = BLOCK_BYTES / size_of::<<$format as Format>::Accumulator>();
                Some(&const { Kernels::$kind::<$format, $op, LANES>() })
            }};
        }
        macro_rules! float {
            ($kind:ident, $format:ty) => {
                match op {
                    ReduceOp::Sum | ReduceOp::Avg => kernels!($kind, $format, Sum),
                    ReduceOp::Product => kernels!($kind, $format, Product),
                    ReduceOp::Min => kernels!($kind, $format, Min),
                    ReduceOp::Max => kernels!($kind, $format, Max),
                    ReduceOp::And | ReduceOp::Or | ReduceOp::Xor => None,
                }
            };
        }
        macro_rules! integer {
            ($format:ty, $unsigned:ty) => {
                match op {
                    ReduceOp::Sum => kernels!(direct, $unsigned, Sum),
                    ReduceOp::Product => kernels!(direct, $unsigned, Product),
                    ReduceOp::Min => kernels!(direct, $format, Min),
                    ReduceOp::Max => kernels!(direct, $format, Max),
                    ReduceOp::And => kernels!(direct, u8, And),
                    ReduceOp::Or => kernels!(direct, u8, Or),
                    ReduceOp::Xor => kernels!(direct, u8, Xor),
                    ReduceOp::Avg => None,
                }
            };
        }

        match dtype {
            DType::F64 => float!(direct, f64),
            DType::F32 => float!(direct, f32),
            DType::F16 => float!(through_f32, f16),
            DType::BF16 => float!(through_f32, bf16),
            DType::U8 => integer!(u8, u8),
            DType::I8 => integer!(i8, u8),
            DType::U16 => integer!(u16, u16),
            DType::I16 => integer!(i16, u16),
            DType::U32 => integer!(u32, u32),
            DType::I32 => integer!(i32, u32),
            DType::U64 => integer!(u64, u64),
            DType::I64 => integer!(i64, u64),
            DType::Bool => match op {
                ReduceOp::Product | ReduceOp::Min | ReduceOp::And => kernels!(direct, bool, And),
                ReduceOp::Sum | ReduceOp::Max | ReduceOp::Or => kernels!(direct, bool, Or),
                ReduceOp::Xor => kernels!(direct, bool, Xor),
                ReduceOp::Avg => None,
            },
            _ => None,
        }
    }
}
