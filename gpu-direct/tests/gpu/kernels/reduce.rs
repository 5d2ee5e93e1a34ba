//! Reductions.

use std::ptr;

use gpu_direct::Error;
use gpu_direct::kernels::{ReduceOp, Reduction};

use super::*;
use crate::support::{alone, gpu};

const INTEGERS: [DType; 9] = [Bool, U8, I8, U16, I16, U32, I32, U64, I64];
const OPS: [ReduceOp; 7] = [
    ReduceOp::Sum,
    ReduceOp::Product,
    ReduceOp::Min,
    ReduceOp::Max,
    ReduceOp::And,
    ReduceOp::Or,
    ReduceOp::Xor,
];
/// Several blocks of every type, and a tail.
const COUNT: usize = 133;

/// Neighbours combine, first the surplus over a power of two and then all.
fn along_tree<T: Copy>(mut terms: Vec<T>, combine: impl Fn(T, T) -> T) -> T {
    let pairs = |terms: &[T]| Vec::from_iter(terms.chunks(2).map(|it| combine(it[0], it[1])));
    let (paired, single) = terms.split_at(2 * (terms.len() - (1 << terms.len().ilog2())));
    terms = [&pairs(paired), single].concat();
    while terms.len() > 1 {
        terms = pairs(&terms);
    }
    terms[0]
}

#[derive(Clone, Copy, Debug)]
struct Case {
    element: DType,
    op: ReduceOp,
    sources: usize,
    count: usize,
    shift: usize,
    divisor: usize,
    is_weighted: bool,
    /// Whether the sources and the targets are partial results.
    partial: [bool; 2],
}

impl Case {
    fn new(element: DType, op: ReduceOp, sources: usize) -> Self {
        Self {
            element,
            op,
            sources,
            count: COUNT,
            shift: 0,
            divisor: 1,
            is_weighted: false,
            partial: [false; 2],
        }
    }

    fn weights(self) -> Vec<f64> {
        let weight = |source| {
            if self.is_weighted {
                0.3 + source as f64 / 7.0
            } else {
                1.0
            }
        };
        (0..self.sources).map(weight).collect()
    }

    fn types(self) -> [DType; 2] {
        self.partial.map(|is_partial| {
            if is_partial {
                self.element.widened()
            } else {
                self.element
            }
        })
    }

    fn of_integers(self, terms: Bits) -> u64 {
        let unused = 64 - 8 * self.element.size();
        let number = |bits: u64| match self.element {
            Bool => i128::from(bits != 0),
            I8 | I16 | I32 | I64 => ((bits << unused) as i64 >> unused).into(),
            _ => bits.into(),
        };
        let result = terms.into_iter().map(number).reduce(|a, b| match self.op {
            ReduceOp::Sum if self.element == Bool => a | b,
            ReduceOp::Sum => a.wrapping_add(b),
            ReduceOp::Product => a.wrapping_mul(b),
            ReduceOp::Min => a.min(b),
            ReduceOp::Max => a.max(b),
            ReduceOp::And => a & b,
            ReduceOp::Or => a | b,
            _ => a ^ b,
        });
        result.unwrap() as u64 & mask(self.element)
    }

    fn of_floats(self, terms: Bits) -> u64 {
        let ([from, to], round) = (self.types(), rounding(self.element));
        let term = |(bits, weight)| round(widen(from, bits) * round(weight));
        let terms = terms.into_iter().zip(self.weights()).map(term).collect();
        let result = along_tree(terms, |a: f64, b: f64| match self.op {
            ReduceOp::Sum => round(a + b),
            ReduceOp::Product => round(a * b),
            _ if a.is_nan() || b.is_nan() => f64::NAN,
            ReduceOp::Min => std::cmp::min_by(a, b, f64::total_cmp),
            _ => std::cmp::max_by(a, b, f64::total_cmp),
        });
        narrow(to, round(result / self.divisor as f64))
    }

    fn check(self) {
        let inputs = (0..self.sources).map(|seed| values(self.types()[0], self.count, seed));
        self.check_on(&Vec::from_iter(inputs));
    }

    fn check_on(self, inputs: &[Bits]) {
        let (gpu, [from, to], weights) = (gpu(), self.types(), self.weights());
        let model = if FLOATS.contains(&from) {
            Self::of_floats
        } else {
            Self::of_integers
        };
        let result = |index| model(self, inputs.iter().map(|it| it[index]).collect());
        let expected = Vec::from_iter((0..self.count).map(result));

        let mut reduction = Reduction::new(self.element, self.op).divided_by(self.divisor);
        reduction = if self.is_weighted {
            reduction.weighted(&weights)
        } else {
            reduction
        };
        reduction = if self.partial[0] {
            reduction.of_partials()
        } else {
            reduction
        };
        reduction = if self.partial[1] {
            reduction.unrounded()
        } else {
            reduction
        };
        let sources = Vec::from_iter(inputs.iter().map(|it| Array::new(&gpu, from, 0, it)));
        let fresh = Array::new(&gpu, to, self.shift, &vec![1; self.count]);
        let targets = Vec::from_iter(
            sources
                .first()
                .filter(|_| from == to)
                .into_iter()
                .chain([&fresh]),
        );
        let source_starts = Vec::from_iter(sources.iter().map(|it| it.ptr().cast_const()));
        let target_starts = Vec::from_iter(targets.iter().map(|it| it.ptr()));
        // SAFETY: the arrays outlive the kernel, and a target that is a source has its type.
        run(&gpu, |stream| unsafe {
            gpu.reduce(
                stream,
                &reduction,
                &source_starts,
                &target_starts,
                self.count,
            )
        });
        targets
            .iter()
            .for_each(|target| target.assert_holds(&gpu, &expected, &self));
    }
}

#[test]
#[ignore = "needs a CUDA driver"]
fn every_type_has_every_operation() {
    for (elements, ops) in [(&INTEGERS[..], &OPS[..]), (&FLOATS, &OPS[..4])] {
        for &element in elements {
            ops.iter().for_each(|&op| Case::new(element, op, 3).check());
            Case {
                shift: 1,
                ..Case::new(element, ReduceOp::Sum, 1)
            }
            .check();
        }
    }
}

#[test]
#[ignore = "needs a CUDA driver"]
fn any_number_of_sources_follows_the_tree() {
    for sources in (1..=9).chain([13, 63, 64, 200]) {
        Case {
            is_weighted: true,
            divisor: sources,
            ..Case::new(F32, ReduceOp::Sum, sources)
        }
        .check();
    }
}

#[test]
#[ignore = "needs a CUDA driver"]
fn partial_results_are_not_rounded() {
    for element in FLOATS {
        for partial in [[false, false], [false, true], [true, true], [true, false]] {
            Case {
                partial,
                is_weighted: !partial[0],
                divisor: 3,
                ..Case::new(element, ReduceOp::Sum, 6)
            }
            .check();
        }
    }
}

#[test]
#[ignore = "needs a CUDA driver"]
fn every_16_bit_float_converts_both_ways_and_ties_go_to_even() {
    for element in [F16, BF16] {
        let case = Case {
            count: 1 << 16,
            ..Case::new(element, ReduceOp::Sum, 1)
        };
        Case {
            partial: [false, true],
            ..case
        }
        .check_on(&[(0..1 << 16).collect()]);
        let midpoint = |bits| narrow(F32, (widen(element, bits) + widen(element, bits + 1)) / 2.0);
        Case {
            partial: [true, false],
            ..case
        }
        .check_on(&[(0..1 << 16).map(midpoint).collect()]);
    }
}

#[test]
#[ignore = "needs a CUDA driver"]
fn threads_stride_over_a_long_array_and_skip_an_empty_one() {
    // More elements than a grid has threads: 8192 for each multiprocessor.
    let count = if gpu().name().contains("double") {
        50_001
    } else {
        6_000_001
    };
    for (count, shift) in [(0, 0), (count, 0), (count, 1)] {
        Case {
            count,
            shift,
            ..Case::new(U32, ReduceOp::Sum, 2)
        }
        .check();
    }
}

#[test]
#[ignore = "needs a CUDA driver"]
fn nonsense_is_refused_before_it_reaches_the_device() {
    let gpu = gpu();
    let array = Array::new(&gpu, F32, 0, &[0; 2]);
    let (sum, start) = (Reduction::new(F32, ReduceOp::Sum), array.ptr().cast_const());
    for (reduction, sources) in [
        (sum, &[][..]),
        (sum, &[ptr::null()]),
        (sum, &[start.wrapping_add(2)]),
        (sum.divided_by(0), &[start]),
        (sum.weighted(&[1.0, 2.0]), &[start]),
        (Reduction::new(F32, ReduceOp::Xor), &[start]),
        (Reduction::new(I32, ReduceOp::Sum).divided_by(2), &[start]),
    ] {
        // SAFETY: nothing is launched.
        let outcome =
            unsafe { gpu.reduce(ptr::null_mut(), &reduction, sources, &[array.ptr()], 1) };
        assert!(matches!(outcome, Err(Error::Launch(_))), "{reduction:?}");
    }
}

#[test]
#[ignore = "needs the CUDA double"]
fn the_double_faults_a_kernel_that_runs_off_its_memory() {
    alone(&[], || {
        let (gpu, reduction) = (gpu(), Reduction::new(U8, ReduceOp::Sum));
        let (buffer, stream) = (gpu.pool().alloc(1).unwrap(), gpu.stream().unwrap());
        let last = buffer
            .region()
            .as_ptr()
            .wrapping_add(buffer.region().len() - 1);
        // SAFETY: the double checks each access.
        unsafe { gpu.reduce(stream.as_raw(), &reduction, &[last], &[last], 2) }.unwrap();
        assert!(
            stream
                .synchronize()
                .unwrap_err()
                .to_string()
                .contains("ILLEGAL_ADDRESS")
        );
        assert!(gpu.download(&buffer, &mut [0]).is_err());
    });
}
