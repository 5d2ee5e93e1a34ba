//! Any boxes out of any shards, against plain indexing.

use std::cell::RefCell;

use half::{bf16, f16};
use proptest::prelude::*;
use proptest::test_runner::{Config, TestRunner};
use tensor_transport::weights::{Selection, Shard, Targets, WeightPublisher, WeightSet};
use tensor_transport::{DType, ErrorKind, Layout, Link, Node, Tensor};

use super::{NAME, publishers, subscriber, together};
use crate::support::node;

on_every_link!(simulated too: any_box_of_any_shards_is_exact);
on_every_link!(only_the_bytes_that_are_kept_travel);

const FLOATS: [DType; 4] = [DType::F32, DType::BF16, DType::F16, DType::F64];
const UNTOUCHED: f64 = -1.0;

/// An offset and a shape.
type Block = (Vec<usize>, Vec<usize>);

fn round(value: f64, dtype: DType) -> (f64, Vec<u8>) {
    let (narrow, half, brain) = (
        value as f32,
        f16::from_f32(value as f32),
        bf16::from_f32(value as f32),
    );
    match dtype {
        DType::F16 => (half.into(), half.to_le_bytes().into()),
        DType::BF16 => (brain.into(), brain.to_le_bytes().into()),
        DType::F32 => (narrow.into(), narrow.to_le_bytes().into()),
        _ => (value, value.to_le_bytes().into()),
    }
}

/// The index of each element of a shape, in order.
fn indices(shape: &[usize]) -> Vec<Vec<usize>> {
    shape.iter().fold(vec![Vec::new()], |all, &len| {
        let extend = |index: Vec<usize>| (0..len).map(move |at| [&index[..], &[at]].concat());
        all.into_iter().flat_map(extend).collect()
    })
}

fn value(index: impl Iterator<Item = usize>) -> f64 {
    index.fold(0.1, |value, at| value * 7.3 + at as f64)
}

fn tensor(node: &Node, dtype: DType, shape: &[usize], value: impl Fn(&[usize]) -> f64) -> Tensor {
    let mut tensor = node.zeros_of(Layout::new(dtype, shape).unwrap()).unwrap();
    let bytes = Vec::from_iter(
        indices(shape)
            .iter()
            .flat_map(|it| round(value(it), dtype).1),
    );
    tensor.as_bytes_mut().unwrap().copy_from_slice(&bytes);
    tensor
}

fn shard(node: &Node, dtype: DType, (offset, shape): &Block) -> Tensor {
    tensor(node, dtype, shape, |index| {
        value(index.iter().zip(offset).map(|(a, b)| a + b))
    })
}

#[derive(Clone, Debug)]
struct Axis {
    len: usize,
    /// Where the shards meet, and where the wanted box starts and ends.
    cuts: Vec<usize>,
    wanted: [usize; 2],
    /// The room in the target before the box and after it.
    margins: [usize; 2],
}

fn axis() -> impl Strategy<Value = Axis> {
    (0usize..9).prop_flat_map(|len| {
        let wanted = prop_oneof![Just([0, len]), [0..=len, 0..=len]];
        let margins = prop_oneof![Just([0, 0]), [0usize..3, 0usize..3]];
        (prop::collection::vec(0..=len, 0..3), wanted, margins).prop_map(
            move |(mut cuts, mut wanted, margins)| {
                cuts.extend([0, len]);
                cuts.sort_unstable();
                wanted.sort_unstable();
                Axis {
                    len,
                    cuts,
                    wanted,
                    margins,
                }
            },
        )
    })
}

fn any_box_of_any_shards_is_exact(link: Link) {
    let (trainers, reader) = ([(); 3].map(|()| node(link)), node(link));
    let ends = RefCell::new((publishers(&trainers), subscriber(&reader, &trainers[0])));
    let float = || prop::sample::select(&FLOATS[..]);
    let cases = (
        prop::collection::vec(axis(), 0..4),
        float(),
        float(),
        1usize..4,
    );
    let config = Config {
        cases: if link == Link::Rdma { 24 } else { 200 },
        failure_persistence: None,
        ..Config::default()
    };
    let check = |(axes, from, to, replicas): (Vec<Axis>, DType, DType, usize)| {
        let (publishers, subscriber) = &mut *ends.borrow_mut();
        let along = |part: fn(&Axis) -> usize| Vec::from_iter(axes.iter().map(part));
        let whole = along(|it| it.len);
        let blocks = Vec::from_iter(indices(&along(|it| it.cuts.len() - 1)).into_iter().map(
            |cell| {
                let ends = axes
                    .iter()
                    .zip(cell)
                    .map(|(it, at)| (it.cuts[at], it.cuts[at + 1] - it.cuts[at]));
                ends.unzip()
            },
        ));
        together(publishers, |rank, publisher| {
            let own =
                (blocks.iter().enumerate()).filter(|(index, _)| (index + rank) % 3 < replicas);
            let own = Vec::from_iter(
                own.map(|(_, it): (_, &Block)| (shard(&trainers[rank], from, it), &it.0)),
            );
            let shards = own
                .iter()
                .map(|(it, offset)| Shard::new("w", it).of_whole(&whole, offset));
            publisher.publish(&shards.collect()).unwrap();
        });

        let (offset, shape) = (
            along(|it| it.wanted[0]),
            along(|it| it.wanted[1] - it.wanted[0]),
        );
        let room = along(|it| it.margins[0] + it.wanted[1] - it.wanted[0] + it.margins[1]);
        let selection = Selection::new("w")
            .of_whole(&whole, offset)
            .into_box(shape, along(|it| it.margins[0]));
        let [mut one, mut other] = [(); 2].map(|()| tensor(&reader, to, &room, |_| UNTOUCHED));
        // The second is a copy of the first, as with tied weights.
        let targets = Targets::new().fill(&mut one, [selection.clone()]);
        subscriber
            .update(&mut targets.fill(&mut other, [selection]))
            .unwrap();
        let expected = tensor(&reader, to, &room, |index| {
            let source = |(&at, it): (&usize, &Axis)| {
                Some(at.checked_sub(it.margins[0])? + it.wanted[0]).filter(|&at| at < it.wanted[1])
            };
            let source = Option::<Vec<_>>::from_iter(index.iter().zip(&axes).map(source));
            source.map_or(UNTOUCHED, |it| round(value(it.into_iter()), from).0)
        });
        prop_assert_eq!(one.as_bytes().unwrap(), expected.as_bytes().unwrap());
        prop_assert_eq!(other.as_bytes().unwrap(), expected.as_bytes().unwrap());
        Ok(())
    };
    TestRunner::new(config).run(&cases, check).unwrap();
}

/// From two ranks' rows in `f32` to the second of three ranks' columns in `bf16`, in many chunks.
fn only_the_bytes_that_are_kept_travel(link: Link) {
    const WHOLE: [usize; 2] = [700, 1500];
    let (trainers, reader) = ([(); 2].map(|()| node(link)), node(link));
    let mut publishers = publishers(&trainers);
    together(&mut publishers, |rank, publisher| {
        let block = (vec![rank * 350, 0], vec![350, 1500]);
        let rows = shard(&trainers[rank], DType::F32, &block);
        let tied =
            ["embedding", "head"].map(|name| Shard::new(name, &rows).of_whole(WHOLE, &block.0));
        publisher
            .publish(&WeightSet::from_iter(tied).metadata("step", rank.to_string()))
            .unwrap();
    });
    let mut targets = [(); 2].map(|()| reader.zeros::<bf16>([700, 500]).unwrap());
    let columns = |name| [Selection::new(name).of_whole(WHOLE, [0, 500])];
    let [embedding, head] = &mut targets;
    let mut wanted = Targets::new()
        .fill(embedding, columns("embedding"))
        .fill(head, columns("head"));
    let update = subscriber(&reader, &trainers[0])
        .relay(true)
        .update(&mut wanted)
        .unwrap();
    assert_eq!((update.number, &*update.metadata["step"]), (1, "0"));
    let expected = shard(&reader, DType::BF16, &(vec![0, 500], vec![700, 500]));
    assert!(
        targets
            .iter()
            .all(|it| it.as_bytes().unwrap() == expected.as_bytes().unwrap())
    );
    let moved: u64 = trainers
        .iter()
        .map(|it| super::relays::bytes_from(&reader, it.peer()))
        .sum();
    let kept = expected.byte_len() as u64;
    assert!(
        (kept..kept + kept / 20).contains(&moved),
        "{moved} bytes for {kept}"
    );
}

#[test]
fn what_does_not_fit_is_listed_before_anything_is_written() {
    let (trainer, reader) = (node(Link::Shm), node(Link::Shm));
    let mut publisher = WeightPublisher::new(&trainer, NAME).unwrap();
    let ones = trainer.tensor_from(&[1f32; 6], [2, 3]).unwrap();
    let names = ["good", "turned", "integer", "outside", "fused"];
    publisher
        .publish(&names.into_iter().map(|it| Shard::new(it, &ones)).collect())
        .unwrap();
    let zeros = |shape: [usize; 2]| reader.zeros::<f32>(shape).unwrap();
    let mut all = [
        zeros([2, 3]),
        zeros([3, 2]),
        zeros([2, 3]),
        zeros([2, 3]),
        zeros([3, 3]),
    ];
    let ([good, turned, absent, outside, fused], mut integer) =
        (&mut all, reader.zeros::<i32>([2, 3]).unwrap());
    let mut targets = (Targets::new().tensor("good", good).tensor("turned", turned))
        .tensor("absent", absent)
        .tensor("integer", &mut integer)
        .fill(
            outside,
            [Selection::new("outside").of_whole([2, 3], [1, 0])],
        )
        .fill(
            fused,
            [0, 1].map(|row| Selection::new("fused").into_box([2, 3], [row, 0])),
        );
    let mut subscriber = subscriber(&reader, &trainer);
    let message = assert_fails!(subscriber.update(&mut targets), ErrorKind::Weights(_)).to_string();
    for part in [
        r#""turned" is f32[2, 3], and not of the shape [3, 2]"#,
        r#""absent" is missing"#,
        "cannot be converted to i32",
        "has no box [1:3, 0:3]",
        "[0:2, 0:3] and [1:3, 0:3] overlap",
    ] {
        assert!(message.contains(part), "{message}");
    }
    assert!(
        all.iter()
            .all(|it| it.as_bytes().unwrap().iter().all(|&byte| byte == 0))
    );
    assert_eq!(
        subscriber
            .tensors(crate::support::PATIENCE)
            .unwrap()
            .unwrap()
            .len(),
        names.len()
    );
    subscriber
        .update(&mut Targets::new().tensor("good", &mut all[0]))
        .unwrap();
}

#[test]
fn shards_that_make_no_whole_are_refused_on_every_rank() {
    let trainers = [(); 2].map(|()| node(Link::Shm));
    let mut publishers = publishers(&trainers);
    let part = trainers[0].zeros::<f32>([4]).unwrap();
    for (whole, offset, expected) in [
        (8, 3, "the shards [0:4] and [3:7] of \"w\" overlap"),
        (8, 0, "only 4 of its 8 elements"),
        (8, 5, "rank 1 has [5:9]"),
        (9, 4, "f32[9] on rank 1, but f32[8]"),
    ] {
        together(&mut publishers, |rank, publisher| {
            let shard = Shard::new("w", &part).of_whole([[8, whole][rank]], [rank * offset]);
            let error = publisher
                .publish(&WeightSet::new().shard(shard))
                .unwrap_err();
            assert!(error.to_string().contains(expected), "{error}");
        });
    }
    let numbers = together(&mut publishers, |_, it| super::publish(it, &part));
    assert_eq!(numbers, [1, 1]);
}
