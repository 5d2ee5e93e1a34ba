//! The kernels for one dtype and one operation, both chosen at run time.

use tensor_transport::DType;

use super::InstructionSet;
use super::fold::Pass;
use super::table::Kernels;
use crate::ReduceOp;

/// Combines elements of one dtype with one operation.
///
/// [`whole`](Self::whole) does it all at once. An algorithm that meets its peers one at a time
/// gets the same bits from [`widen`](Self::widen), [`combine`](Self::combine) along the
/// [`Tree`](crate::tree::Tree), and [`finish`](Self::finish).
#[derive(Clone, Copy, Debug)]
pub(crate) struct Reduction {
    kernels: &'static Kernels,
    set: InstructionSet,
    /// A bitwise operation treats an integer as several bytes. Otherwise this is 1.
    lanes_per_element: usize,
    pub(super) dtype: DType,
    pub(super) op: ReduceOp,
    /// Whether the targets of its folds hold stored elements, and not partial results.
    pub(super) rounds: bool,
}

/// One pass over the values of some ranks or hosts.
#[derive(Clone, Copy)]
pub(crate) struct Fold<'a> {
    pub(super) reduction: Reduction,
    /// Whether the sources hold partial results, and not stored elements.
    pub(super) takes_partials: bool,
    /// Bytes per element of a source.
    pub source_size: usize,
    pub(super) weights: &'a [f64],
    pub(super) divisor: usize,
}

impl Fold<'_> {
    /// Combines `count` elements of `sources`, in their order, and stores the result in every
    /// target. One pass over memory, with no allocation.
    ///
    /// # Safety
    ///
    /// Every source must be readable, and every target writable, for `count` elements. They need no
    /// alignment, and no reference to them is formed. A target may be exactly a source, but must
    /// not otherwise overlap one.
    pub(crate) unsafe fn run(&self, sources: &[*const u8], targets: &[*mut u8], count: usize) {
        assert!(!sources.is_empty(), "a reduction needs a source");
        let Reduction { kernels, set, .. } = self.reduction;
        let kernel = match (self.takes_partials, self.reduction.rounds) {
            (false, true) => kernels.reduce,
            (false, false) => kernels.widen,
            (true, false) => kernels.combine,
            (true, true) => kernels.finish,
        };
        let pass = Pass {
            sources,
            weights: self.weights,
            targets,
            count: count * self.reduction.lanes_per_element,
            divisor: self.divisor,
        };
        // SAFETY: the caller's contract is the kernel's.
        unsafe { kernel(set, &pass) };
    }
}

impl Reduction {
    /// Returns `None` where `op` has no meaning for `dtype`.
    pub(crate) fn new(dtype: DType, op: ReduceOp) -> Option<Self> {
        Some(Self::of(Kernels::select(dtype, op)?, dtype, op))
    }

    /// A sum or an average of floats in which each rank's values are first multiplied by its weight.
    /// Only its [`Fold`]s can be used.
    pub(crate) fn weighted(dtype: DType, op: ReduceOp) -> Option<Self> {
        Some(Self::of(Kernels::weighted_sum(dtype)?, dtype, op))
    }

    fn of(kernels: &'static Kernels, dtype: DType, op: ReduceOp) -> Self {
        Self {
            kernels,
            set: InstructionSet::best(),
            lanes_per_element: dtype.size() / kernels.stored_size,
            dtype,
            op,
            rounds: true,
        }
    }

    #[cfg(test)]
    pub(super) fn with_instruction_set(self, set: InstructionSet) -> Self {
        Self { set, ..self }
    }

    /// Leaves the result of 16-bit floats as `f32`. Only its [`Fold`]s can be used.
    pub(crate) fn unrounded(self) -> Self {
        Self {
            rounds: false,
            ..self
        }
    }

    /// From every rank's values to the result. An average divides by `total`.
    pub(crate) fn whole(self, weights: &[f64], total: usize) -> Fold<'_> {
        self.fold(false, weights, total)
    }

    /// From some ranks' values to a partial result.
    pub(crate) fn part(self, weights: &[f64]) -> Fold<'_> {
        self.unrounded().fold(false, weights, 1)
    }

    /// From the partial results of all ranks to the result.
    pub(crate) fn of_parts(self, total: usize) -> Fold<'static> {
        self.fold(true, &[], total)
    }

    fn fold(self, takes_partials: bool, weights: &[f64], total: usize) -> Fold<'_> {
        Fold {
            reduction: self,
            takes_partials,
            source_size: match takes_partials {
                true => self.accumulator_size(),
                false => self.element_size(),
            },
            weights,
            divisor: if self.op == ReduceOp::Avg { total } else { 1 },
        }
    }

    /// Bytes per element of a rank's values.
    pub(crate) fn element_size(&self) -> usize {
        self.dtype.size()
    }

    /// Whether partial results are wider than the elements.
    pub(crate) fn widens(self) -> bool {
        self.kernels.accumulator_size > self.kernels.stored_size
    }

    /// Bytes per element of a partial result.
    pub(crate) fn accumulator_size(&self) -> usize {
        self.kernels.accumulator_size * self.lanes_per_element
    }

    /// Makes a partial result of one rank's input. Both must hold the same number of elements.
    pub(crate) fn widen(&self, input: &[u8], accumulator: &mut [u8]) {
        let count = self.count_in(accumulator, input, self.element_size());
        let target = accumulator.as_mut_ptr();
        // SAFETY: both slices hold `count` elements, and the borrows keep them apart.
        unsafe { self.part(&[]).run(&[input.as_ptr()], &[target], count) };
    }

    /// Folds `other`, the partial result of the neighbouring subtree, into `accumulator`.
    pub(crate) fn combine(&self, accumulator: &mut [u8], other: &[u8], other_is_left: bool) {
        let count = self.count_in(accumulator, other, self.accumulator_size());
        let target = accumulator.as_mut_ptr();
        let mut sources = [target.cast_const(), other.as_ptr()];
        if other_is_left {
            sources.reverse();
        }
        // SAFETY: both slices hold `count` elements, and the target is exactly one of the sources.
        unsafe { self.unrounded().of_parts(1).run(&sources, &[target], count) };
    }

    /// Averages and rounds the combined result of all `world` ranks.
    pub(crate) fn finish(&self, accumulator: &[u8], world: usize, output: &mut [u8]) {
        assert!(self.rounds, "the output holds stored elements");
        let count = self.count_in(accumulator, output, self.element_size());
        let (source, target) = (accumulator.as_ptr(), output.as_mut_ptr());
        // SAFETY: both slices hold `count` elements, and the borrows keep them apart.
        unsafe { self.of_parts(world).run(&[source], &[target], count) };
    }

    /// As [`finish`](Self::finish), where the ranks' values have served as partial results as they
    /// are. Combining has made those canonical, unless there was nothing to combine.
    pub(crate) fn finish_in_place(&self, values: &mut [u8], world: usize) {
        if world == 1 || self.op == ReduceOp::Avg {
            let count = self.count_in(values, values, self.element_size());
            let target = values.as_mut_ptr();
            // SAFETY: the slice holds `count` elements, and the target is exactly the source.
            unsafe { self.of_parts(world).run(&[target], &[target], count) };
        }
    }

    /// The number of elements in `accumulator`, having checked that `other` holds as many.
    fn count_in(&self, accumulator: &[u8], other: &[u8], other_size: usize) -> usize {
        let count = accumulator.len() / self.accumulator_size();
        assert_eq!(
            (accumulator.len(), other.len()),
            (count * self.accumulator_size(), count * other_size),
            "the buffers must hold the same whole number of elements"
        );
        count
    }
}
