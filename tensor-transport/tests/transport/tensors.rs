//! Tensors and views on their own.

use proptest::prelude::*;
use tensor_transport::{DType, ErrorKind, Layout, Link, Tensor, View};

use crate::support::*;

#[test]
fn access_checks_the_type_and_the_right_to_write() {
    let mut tensor = node(Link::Tcp).tensor_from(&[1.5f32, 2.5], [2]).unwrap();
    assert_fails!(
        tensor.as_slice::<i32>(),
        ErrorKind::WrongType {
            asked: DType::I32,
            actual: DType::F32
        }
    );
    let other = tensor.share();
    assert_fails!(tensor.as_mut_slice::<f32>(), ErrorKind::ReadOnly);
    assert!(!tensor.reclaim());
    assert_eq!(other.as_slice::<f32>().unwrap(), [1.5, 2.5]);
    drop(other);
    assert!(tensor.reclaim());
    tensor.as_mut_slice::<f32>().unwrap()[0] = 0.0;
}

#[test]
fn impossible_shapes_are_refused() {
    let node = node(Link::Tcp);
    assert_fails!(
        node.zeros::<f32>([usize::MAX / 2, 3]),
        ErrorKind::Limit { .. }
    );
    assert_fails!(node.zeros::<f32>([1; 33]), ErrorKind::Limit { .. });
    assert_fails!(node.zeros::<u8>([1 << 44]), ErrorKind::Memory(_));
    assert_fails!(
        node.tensor_from(&[1u8; 5], [2, 3]),
        ErrorKind::Size { bytes: 5, .. }
    );
    assert_eq!(
        node.zeros::<u8>([usize::MAX, usize::MAX, 0])
            .unwrap()
            .byte_len(),
        0
    );
    let failure = assert_fails!(
        node.zeros::<u8>([6]).unwrap().reshape([4]),
        ErrorKind::Mismatch { .. }
    );
    assert_eq!(failure.into_tensor().unwrap().shape(), [6]);
}

#[test]
fn parts_are_disjoint_and_an_adopted_vec_comes_back() {
    let node = node(Link::Tcp);
    let mut parts = node
        .tensor_from(&[1u16, 2, 3, 4, 5], [5])
        .unwrap()
        .split(&[2, 0, 3])
        .unwrap();
    parts[2].as_mut_slice::<u16>().unwrap()[0] = 9;
    assert_eq!(
        Vec::from_iter(parts.iter().map(|part| part.as_slice::<u16>().unwrap())),
        [&[1, 2][..], &[], &[9, 4, 5]]
    );
    parts.reverse();
    let failure = Tensor::join(parts).unwrap_err();
    assert!(matches!(failure.kind(), ErrorKind::NotNeighbours));
    let whole = Tensor::join(failure.into_tensors().into_iter().rev().collect()).unwrap();
    assert_eq!(whole.as_slice::<u16>().unwrap(), [1, 2, 9, 4, 5]);
    let mut parts = whole.split(&[2, 3]).unwrap();
    assert_fails!(parts.remove(0).into_buffer(), ErrorKind::Shared);

    let buffer = node.pool().registry().adopt(vec![7u32, 8]);
    let tensor = Tensor::from_buffer(buffer, Layout::new(DType::U32, [2]).unwrap()).unwrap();
    assert_eq!(
        tensor
            .into_buffer()
            .unwrap()
            .into_owner::<Vec<u32>>()
            .unwrap(),
        [7, 8]
    );
}

#[test]
fn misaligned_memory_is_reached_only_as_bytes() {
    let bytes = node(Link::Tcp)
        .pool()
        .alloc_zeroed(9)
        .unwrap()
        .into_read_only();
    let tensor = Tensor::from_buffer(
        bytes.view(1..9).unwrap(),
        Layout::new(DType::F32, [2]).unwrap(),
    )
    .unwrap();
    assert_fails!(tensor.as_slice::<f32>(), ErrorKind::Misaligned(DType::F32));
    assert_eq!(tensor.as_bytes().unwrap(), [0; 8]);
}

#[test]
fn strided_views_match_indexing_or_are_refused() {
    let (node, stored) = (node(Link::Tcp), Vec::from_iter(0..60u16));
    proptest!(|(dims in prop::collection::vec((0..4usize, -9..10isize), 0..5), first in 0..62usize)| {
        let mut positions = vec![first as isize];
        for &(dim, stride) in &dims {
            positions = positions.iter().flat_map(|at| (0..dim as isize).map(move |i| at + i * stride)).collect();
        }
        let (shape, strides): (Vec<_>, Vec<_>) = dims.into_iter().unzip();
        let view = View::from(&stored).strided(shape, strides, first);
        if positions.iter().all(|at| (0..60).contains(at)) {
            let expected = Vec::from_iter(positions.iter().map(|&at| at as u16));
            let packed = node.copy_of(&view.unwrap()).unwrap();
            prop_assert_eq!(packed.as_slice::<u16>().unwrap(), expected);
        } else {
            assert_fails!(view, ErrorKind::Strides { .. });
        }
    });
    assert_fails!(
        View::from(&stored).strided([2, 2], [1], 0),
        ErrorKind::Strides { .. }
    );
    assert_fails!(
        View::from(&stored).strided([3, 3], [isize::MAX, isize::MIN], 0),
        ErrorKind::Strides { .. }
    );
}
