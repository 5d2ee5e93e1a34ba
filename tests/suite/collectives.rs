//! Right results, for small buffers that ride along and for large ones that are lent.

use std::time::{Duration, Instant};
use std::{fmt, thread};

use tensorverbs::tensor_transport::Layout;
use tensorverbs::{DType, Element, Group, Link, ReduceOp, bf16, f16};

use crate::support::model::{self, noise, noises};
use crate::support::{Job, Memory, assert_same_bits};

/// The most bytes that ride along.
fn ride_limit(link: Link) -> usize {
    if link == Link::Tcp { 64 << 10 } else { 8 << 10 }
}

/// Elements that are lent on every link, and leave a tail after the last SIMD block.
const LENT: usize = 16_500 + 3;

on_every_link!(
    sums_of_a_few_elements_are_right_for_any_number_of_ranks,
    every_path_gives_the_bits_of_the_tree,
    long_buffers_pass_through_the_pipeline,
    narrow_floats_round_once,
    nan_bits_and_booleans_follow_their_rules,
    a_broadcast_from_any_root_reaches_everyone,
    a_barrier_waits_for_the_last_rank,
);

fn sums_of_a_few_elements_are_right_for_any_number_of_ranks(link: Link) {
    for size in [1, 2, 3, 5, 8] {
        Job::new(link, size).run(|group| {
            let multiples = |of, count| Vec::from_iter((1..=count).map(|at| (of * at) as i32));
            for count in [0, 1, size - 1, size, size + 1, 2 * size - 1, LENT] {
                for memory in [Memory::Heap, Memory::Tensor] {
                    let input = multiples(group.rank() + 1, count);
                    let sums = memory.all_reduce(&group, &input, ReduceOp::Sum).unwrap();
                    assert!(
                        sums == multiples(size * (size + 1) / 2, count),
                        "{count} in {memory:?}"
                    );
                }
            }
        });
    }
}

fn every_path_gives_the_bits_of_the_tree(link: Link) {
    for size in [2, 3, 4, 6] {
        Job::new(link, size).run(|group| {
            // On both sides of the size that still rides along.
            for count in [77, ride_limit(link) / 4, ride_limit(link) / 4 + 1, LENT] {
                let (input, sums) = (
                    noises(count, group.rank(), count),
                    model::sums(count, size, count),
                );
                let averages = Vec::from_iter(sums.iter().map(|sum| sum / size as f32));
                for memory in Memory::ALL {
                    for (op, expected) in [(ReduceOp::Sum, &sums), (ReduceOp::Avg, &averages)] {
                        let result = memory.all_reduce(&group, &input, op).unwrap();
                        assert_same_bits(
                            &result,
                            expected,
                            format!("{op} of {count} in {memory:?}"),
                        );
                    }
                }
            }
        });
    }
}

#[test]
fn a_large_group_gives_the_bits_of_the_tree_over_few_connections() {
    const SIZE: usize = 35;
    Job::new(Link::Shm, SIZE).run(|group| {
        let (input, sums) = (noises(0, group.rank(), LENT), model::sums(0, SIZE, LENT));
        for memory in Memory::ALL {
            let result = memory.all_reduce(&group, &input, ReduceOp::Sum).unwrap();
            assert_same_bits(&result, &sums, format!("{memory:?}"));
        }
        assert!(group.links().count() < 2 * SIZE / 3);
    });
}

fn long_buffers_pass_through_the_pipeline(link: Link) {
    // Each shard has more chunks than are in flight at once, and a short last one.
    for (size, count) in [(2, 700_001), (3, 500_003)] {
        Job::new(link, size).run(|group| {
            let (input, sums) = (noises(0, group.rank(), count), model::sums(0, size, count));
            let roots = noises(0, 1, count);
            for memory in Memory::ALL {
                let result = memory.all_reduce(&group, &input, ReduceOp::Sum).unwrap();
                assert_same_bits(&result, &sums, format!("all_reduce in {memory:?}"));
                let result = memory.broadcast(&group, &input, 1).unwrap();
                assert_same_bits(&result, &roots, format!("broadcast in {memory:?}"));
            }
        });
    }
}

/// Checks one known answer at every position of a small and a large buffer.
#[track_caller]
fn assert_reduces<T: Element + PartialEq + fmt::Debug>(
    group: &Group,
    own: T,
    op: ReduceOp,
    expected: T,
) {
    for (memory, count) in [
        (Memory::Heap, 67),
        (Memory::Heap, LENT),
        (Memory::Tensor, LENT),
    ] {
        let result = memory.all_reduce(group, &vec![own; count], op).unwrap();
        assert_eq!(result.len(), count);
        assert_eq!(
            result.into_iter().find(|value| *value != expected),
            None,
            "{op} of {count}"
        );
    }
}

fn narrow_floats_round_once(link: Link) {
    Job::new(link, 5).run(|group| {
        for holder in [0, 4] {
            let own = |large| if group.rank() == holder { large } else { 1.0 };
            assert_reduces(
                &group,
                bf16::from_f32(own(256.0)),
                ReduceOp::Sum,
                bf16::from_f32(260.0),
            );
            assert_reduces(
                &group,
                f16::from_f32(own(2048.0)),
                ReduceOp::Sum,
                f16::from_f32(2052.0),
            );
        }
    });
    Job::new(link, 4).run(|group| {
        for value in [60000.0, 2f32.powi(-24)].map(f16::from_f32) {
            assert_reduces(&group, value, ReduceOp::Avg, value);
        }
        for count in [300, LENT] {
            let narrow = |rank, index| bf16::from_f32(noise(1, rank, index));
            let input = Vec::from_iter((0..count).map(|index| narrow(group.rank(), index)));
            let sum =
                |index| bf16::from_f32(model::tree_sum(4, |rank| narrow(rank, index).to_f32()));
            let result = Memory::Mixed(0)
                .all_reduce(&group, &input, ReduceOp::Sum)
                .unwrap();
            assert!(result.into_iter().eq((0..count).map(sum)));
        }
    });
}

fn nan_bits_and_booleans_follow_their_rules(link: Link) {
    Job::new(link, 4).run(|group| {
        for (holder, count) in (0..4).flat_map(|holder| [(holder, 67), (holder, LENT)]) {
            let mut input = vec![group.rank() as f32 + 1.0; count];
            let in_body_and_tail = [5, count - 1];
            for at in in_body_and_tail
                .into_iter()
                .filter(|_| group.rank() == holder)
            {
                input[at] = -f32::NAN;
            }
            for (op, others) in [(ReduceOp::Min, 1.0), (ReduceOp::Max, 4.0)] {
                let mut expected = vec![others; count];
                in_body_and_tail
                    .iter()
                    .for_each(|&at| expected[at] = f32::from_bits(0x7fc0_0000));
                let result = Memory::Mixed(holder)
                    .all_reduce(&group, &input, op)
                    .unwrap();
                assert_same_bits(
                    &result,
                    &expected,
                    format!("{op} with NaN on rank {holder}"),
                );
            }
        }
    });
    Job::new(link, 2).run(|group| {
        for (op, expected) in [(ReduceOp::And, 2), (ReduceOp::Or, 7), (ReduceOp::Xor, 5)] {
            assert_reduces(&group, [6i64, 3][group.rank()], op, expected);
        }
        for count in [3, 4 * LENT] {
            let mut flags = group
                .transport()
                .zeros_of(Layout::new(DType::Bool, [count]).unwrap())
                .unwrap();
            flags.as_bytes_mut().unwrap()[1..].fill(1);
            let flags = group.start_all_reduce(flags, ReduceOp::Sum).wait().unwrap();
            let expected = (0..count).map(|index| u8::from(index > 0));
            assert!(flags.as_bytes().unwrap().iter().copied().eq(expected));
        }
    });
}

fn a_broadcast_from_any_root_reaches_everyone(link: Link) {
    for size in [1, 2, 5] {
        Job::new(link, size).run(|group| {
            for root in 0..size {
                for count in [0, 1, ride_limit(link) / 4, ride_limit(link) / 4 + 1] {
                    let (input, roots) =
                        (noises(root, group.rank(), count), noises(root, root, count));
                    for memory in Memory::ALL {
                        let result = memory.broadcast(&group, &input, root).unwrap();
                        assert_same_bits(
                            &result,
                            &roots,
                            format!("{count} from {root} in {memory:?}"),
                        );
                    }
                }
            }

            let mut tensor = group
                .transport()
                .tensor_from(&noises(0, group.rank(), 6000), [2, 3000])
                .unwrap();
            let _makes_it_read_only = (group.rank() == 0).then(|| tensor.share());
            let tensor = group.start_broadcast(tensor, 0).wait().unwrap();
            assert_eq!(tensor.shape(), [2, 3000]);
            assert_same_bits(
                tensor.as_slice().unwrap(),
                &noises(0, 0, 6000),
                "a read-only root",
            );
        });
    }
}

fn a_barrier_waits_for_the_last_rank(link: Link) {
    const DELAY: Duration = Duration::from_millis(100);
    Job::new(link, 3).run(|group| {
        for late in 0..3 {
            // The late rank cannot start its delay before every rank has started its clock.
            let start = Instant::now();
            group.all_reduce(&mut [1u8], ReduceOp::Sum).unwrap();
            if group.rank() == late {
                thread::sleep(DELAY);
            }
            group.barrier().unwrap();
            assert!(start.elapsed() >= DELAY);
        }
    });
}
