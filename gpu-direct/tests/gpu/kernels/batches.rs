//! Many arrays in one launch, against one launch for each.

use std::ptr;

use gpu_direct::Error;
use gpu_direct::kernels::{
    Compression, Operands, ReduceOp, Reduction, Rounding, SQUARES_PER_SUM, Shard, Update,
};

use super::*;
use crate::support::gpu;

/// Elements and shifts: empty arrays, whole tiles, tails, and more tiles than the double has blocks.
const ARRAYS: [(usize, usize); 8] = [
    (0, 0),
    (1, 0),
    (8192, 0),
    (0, 1),
    (8195, 1),
    (20_003, 0),
    (140_000, 0),
    (7, 1),
];

fn arrays(gpu: &Gpu, element: DType, seed: usize) -> [Array; ARRAYS.len()] {
    ARRAYS.map(|(count, shift)| {
        Array::new(gpu, element, shift, &values(element, count, seed + count))
    })
}

#[track_caller]
fn assert_same<const N: usize>(gpu: &Gpu, [one, other]: &[[[Array; ARRAYS.len()]; N]; 2]) {
    for (index, (one, other)) in one.iter().flatten().zip(other.iter().flatten()).enumerate() {
        assert!(
            contents(gpu, &one.buffer) == contents(gpu, &other.buffer),
            "array {index} of {:?}",
            one.element
        );
    }
}

#[test]
#[ignore = "needs a CUDA driver"]
fn each_shard_gets_its_own_update() {
    let gpu = gpu();
    for element in FLOATS {
        let wide = element.widened();
        let sets = [(); 2].map(|()| {
            [(element, 1), (element, 2), (wide, 3), (wide, 4), (wide, 5)]
                .map(|(it, seed)| arrays(&gpu, it, seed))
        });
        for (is_batched, [weights, gradients, master, means, squares]) in
            [false, true].into_iter().zip(&sets)
        {
            let state =
                Vec::from_iter(means.iter().zip(squares).map(|it| [it.0.ptr(), it.1.ptr()]));
            let jobs = Vec::from_iter(ARRAYS.iter().enumerate().map(|(at, &(count, _))| {
                let (update, rows) = match at % 3 {
                    0 => (
                        Update::adamw(at as u64 + 1, 0.01, [0.9, 0.95], 1e-8, 0.1),
                        2,
                    ),
                    1 => (Update::sgd(0.1, 0.9, true, 0.01), 1),
                    _ => (Update::sgd(0.2, 0.0, false, 0.0).gradient_scale(0.3), 0),
                };
                let shard = Shard::new(element, weights[at].ptr(), gradients[at].ptr(), count)
                    .state(&state[at][..rows]);
                (
                    update,
                    if element == wide {
                        shard
                    } else {
                        shard.master(master[at].ptr())
                    },
                )
            }));
            // SAFETY: the arrays are apart, and outlive the kernels.
            run(&gpu, |stream| unsafe {
                match is_batched {
                    true => gpu.update_many(stream, &jobs),
                    false => jobs
                        .iter()
                        .try_for_each(|(update, shard)| gpu.update(stream, update, shard)),
                }
            });
        }
        assert_same(&gpu, &sets);
    }
}

#[test]
#[ignore = "needs a CUDA driver"]
fn each_set_is_reduced() {
    let gpu = gpu();
    let sum = |element| Reduction::new(element, ReduceOp::Sum);
    let mean = |element| sum(element).weighted(&[0.3, 1.0, 2.7]).divided_by(3);
    let floats = FLOATS.map(|it| (mean(it), it, it));
    let others = [
        (sum(BF16).unrounded(), BF16, F32),
        (Reduction::new(F32, ReduceOp::Min), F32, F32),
        (sum(I64), I64, I64),
    ];
    for (reduction, from, to) in floats.into_iter().chain(others) {
        let sets = [(); 2].map(|()| {
            [(from, 1), (from, 2), (from, 3), (to, 4)].map(|(it, seed)| arrays(&gpu, it, seed))
        });
        for (is_batched, [first, second, third, result]) in [false, true].into_iter().zip(&sets) {
            let lists = Vec::from_iter((0..ARRAYS.len()).map(|at| {
                let sources = [first, second, third].map(|it| it[at].ptr().cast_const());
                // Some work in place too, so the lists differ in length.
                let in_place = (from == to && at % 2 == 0).then(|| second[at].ptr());
                (
                    sources,
                    Vec::from_iter(in_place.into_iter().chain([result[at].ptr()])),
                )
            }));
            let each = lists.iter().zip(ARRAYS);
            let mut each = each.map(|((sources, targets), (count, _))| Operands {
                sources,
                targets,
                count,
            });
            // SAFETY: the arrays outlive the kernels, and a target overlaps only a source, exactly.
            run(&gpu, |stream| unsafe {
                match is_batched {
                    true => gpu.reduce_many(stream, &reduction, &Vec::from_iter(each)),
                    false => each.try_for_each(|it| {
                        gpu.reduce(stream, &reduction, it.sources, it.targets, it.count)
                    }),
                }
            });
        }
        assert_same(&gpu, &sets);
    }
}

#[test]
#[ignore = "needs a CUDA driver"]
fn no_set_is_reduced_if_one_is_refused() {
    let gpu = gpu();
    for element in [F32, I32] {
        let [source, target] = [1, 2].map(|bits| Array::new(&gpu, element, 0, &[bits]));
        let sound = Operands {
            sources: &[source.ptr()],
            targets: &[target.ptr()],
            count: 1,
        };
        let sets = [
            sound,
            Operands {
                sources: &[],
                ..sound
            },
        ];
        let reduction = Reduction::new(element, ReduceOp::Sum);
        run(&gpu, |stream| {
            // SAFETY: nothing is launched.
            let outcome = unsafe { gpu.reduce_many(stream, &reduction, &sets) };
            assert!(matches!(outcome, Err(Error::Launch(_))));
            Ok(())
        });
        target.assert_holds(&gpu, &[2], &element);
    }
}

#[test]
#[ignore = "needs a CUDA driver"]
fn each_array_is_compressed() {
    let gpu = gpu();
    let sets =
        [(); 2].map(|()| [(F32, 1), (F32, 2), (BF16, 3)].map(|(it, seed)| arrays(&gpu, it, seed)));
    let [single, batched] = sets.each_ref().map(|[gradients, residuals, rounded]| {
        Vec::from_iter(
            ARRAYS
                .iter()
                .enumerate()
                .map(|(at, &(count, _))| Compression {
                    gradients: gradients[at].ptr().cast(),
                    residuals: residuals[at].ptr().cast(),
                    rounded: rounded[at].ptr().cast(),
                    count,
                }),
        )
    });
    // SAFETY: the arrays are apart, and outlive the kernels.
    run(&gpu, |stream| unsafe {
        for it in single {
            gpu.compress(stream, it.gradients, it.residuals, it.rounded, it.count)?;
        }
        gpu.compress_many(stream, &batched)
    });
    assert_same(&gpu, &sets);
}

#[test]
#[ignore = "needs a CUDA driver"]
fn each_array_gets_the_total_of_its_pieces() {
    let gpu = gpu();
    for element in FLOATS {
        let bits = ARRAYS.map(|(count, _)| {
            let small = |bits| bits * u64::from(widen(element, bits).abs() < 4.0);
            Vec::from_iter(values(element, count, count).into_iter().map(small))
        });
        let arrays = Vec::from_iter(
            bits.iter()
                .zip(ARRAYS)
                .map(|(bits, it)| Array::new(&gpu, element, it.1, bits)),
        );
        let jobs = Vec::from_iter(
            arrays
                .iter()
                .zip(&bits)
                .map(|it| (it.0.ptr().cast_const(), it.1.len())),
        );
        // SAFETY: the arrays outlive the call.
        let totals = unsafe { gpu.sum_squares_many(ptr::null_mut(), element, &jobs) }.unwrap();
        let expected = bits.map(|bits| {
            let pieces = bits
                .chunks(SQUARES_PER_SUM)
                .map(|it| gradients::sum_of_squares(element, it));
            pieces.map(f64::from_bits).sum::<f64>()
        });
        assert_eq!(totals, expected, "{element:?}");
    }
}

#[test]
#[ignore = "needs a CUDA driver"]
fn each_array_is_rounded_and_then_zeroed() {
    let gpu = gpu();
    for element in [F16, BF16] {
        let (master, weights) = (arrays(&gpu, F32, 0), arrays(&gpu, element, 1));
        let jobs = Vec::from_iter(ARRAYS.iter().enumerate().map(|(at, &(count, _))| Rounding {
            element,
            master: master[at].ptr().cast(),
            weights: weights[at].ptr(),
            count,
        }));
        // SAFETY: the arrays are apart, and outlive the kernel.
        run(&gpu, |stream| unsafe { gpu.round_many(stream, &jobs) });
        for (array, (count, _)) in weights.iter().zip(ARRAYS) {
            let rounded = values(F32, count, count)
                .into_iter()
                .map(|it| narrow(element, widen(F32, it)));
            array.assert_holds(&gpu, &Vec::from_iter(rounded), &(element, count));
        }
        let ranges = Vec::from_iter(jobs.iter().map(|it| (it.weights, 2 * it.count)));
        // SAFETY: as above.
        run(&gpu, |stream| unsafe { gpu.zero_many(stream, &ranges) });
        for (array, (count, _)) in weights.iter().zip(ARRAYS) {
            array.assert_holds(&gpu, &vec![0; count], &count);
        }
    }
}

#[test]
#[ignore = "needs a CUDA driver"]
fn shards_of_two_types_are_refused() {
    let gpu = gpu();
    let array = Array::new(&gpu, F64, 0, &[0]);
    let jobs = [F32, F64].map(|it| {
        (
            Update::sgd(0.1, 0.0, false, 0.0),
            Shard::new(it, array.ptr(), array.ptr(), 1),
        )
    });
    // SAFETY: nothing is launched.
    let outcome = unsafe { gpu.update_many(ptr::null_mut(), &jobs) };
    assert!(matches!(outcome, Err(Error::Launch(_))));
}
