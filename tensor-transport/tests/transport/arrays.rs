//! Conversions to and from ndarray.

use ndarray::{Array, Array3, ArrayView3, Ix0, Ix1, Ix2, Ix3, IxDyn, arr0, array, s};
use tensor_transport::{ErrorKind, Link, Tensor, View};

use crate::support::{node, pair};

on_every_link!(simulated too: arrays_of_any_layout_arrive_in_logical_order);

/// Too large for one message.
fn numbered() -> Array3<u32> {
    let numbers = Array::from_iter(0..30 * 40 * 50);
    numbers.into_shape_with_order((30, 40, 50)).unwrap()
}

#[track_caller]
fn assert_holds(tensor: &Tensor, array: ArrayView3<'_, u32>) {
    assert_eq!(tensor.shape(), array.shape());
    assert!(tensor.as_slice::<u32>().unwrap().iter().eq(array));
}

fn arrays_of_any_layout_arrive_in_logical_order(link: Link) {
    let ((a, b), all) = (pair(link), numbered());
    let without_gaps = [
        all.view(),
        all.t(),
        all.slice(s![3..7, .., ..]),
        all.slice(s![3..7;-1, .., ..;-1]).permuted_axes([1, 2, 0]),
        all.slice(s![.., 5..5, ..]),
    ];
    for array in without_gaps {
        let receiving = b.recv(a.peer(), "x");
        (a.send_from(b.peer(), "x", View::try_from(array).unwrap())).unwrap();
        assert_holds(&receiving.wait().unwrap(), array);
        assert_holds(&a.copy_of_array(&array).unwrap(), array);
    }
    let row = all.slice(s![1, 2, ..]);
    for array in [
        all.slice(s![.., 1.., ..;-3]),
        row.broadcast((2, 3, 50)).unwrap(),
    ] {
        assert_fails!(View::try_from(array), ErrorKind::Gaps);
        assert_holds(&a.copy_of_array(&array).unwrap(), array);
    }
    let sending = a.send(b.peer(), "x", all.clone().try_into().unwrap());
    assert_holds(&b.recv(a.peer(), "x").wait().unwrap(), all.view());
    sending.wait().unwrap();
}

#[test]
fn views_and_owned_arrays_in_standard_layout_are_not_copied() {
    let array = numbered();
    let address = array.as_ptr();
    let mut tensor = Tensor::try_from(array).unwrap();
    assert_eq!(tensor.as_array::<u32, Ix3>().unwrap().as_ptr(), address);
    tensor.as_array_mut::<u32, Ix3>().unwrap()[[1, 0, 2]] = 7;
    assert_eq!(
        tensor.as_slice::<u32>().unwrap()[2001..2004],
        [2001, 7, 2003]
    );
}

#[test]
fn owned_arrays_of_any_layout_come_back_equal() {
    for array in [
        numbered().reversed_axes(),
        numbered().slice_move(s![3..7, .., ..]),
        numbered().slice_move(s![..;-2, 1.., ..]),
        numbered().slice_move(s![4..4, .., ..]),
    ] {
        let tensor = Tensor::try_from(array.clone()).unwrap();
        assert_holds(&tensor, array.view());
        assert_eq!(tensor.to_array::<u32, Ix3>().unwrap(), array);
        assert_eq!(tensor.to_array::<u32, IxDyn>().unwrap(), array.into_dyn());
    }
    let scalar = Tensor::try_from(arr0(2.5f64)).unwrap();
    assert_eq!(scalar.as_array::<f64, Ix0>().unwrap(), arr0(2.5));
}

#[test]
fn a_wrong_request_is_refused_with_its_cause() {
    let mut tensor = Tensor::try_from(array![[1f32, 2.], [3., 4.]]).unwrap();
    assert_fails!(tensor.as_array::<i32, Ix2>(), ErrorKind::WrongType { .. });
    assert_fails!(tensor.to_array::<f64, Ix2>(), ErrorKind::WrongType { .. });
    assert_fails!(tensor.to_array::<f32, Ix3>(), ErrorKind::Dimensions { .. });
    let error = tensor.as_array::<f32, Ix1>().unwrap_err().to_string();
    assert!(error.contains("f32[2, 2] is no array of 1 dim"), "{error}");
    assert_fails!(
        tensor.share().as_array_mut::<f32, Ix2>(),
        ErrorKind::ReadOnly
    );

    let deep = Array::<u8, _>::zeros(IxDyn(&[1; 33]));
    let node = node(Link::Tcp);
    assert_fails!(node.copy_of_array(&deep), ErrorKind::Limit { .. });
    assert_fails!(Tensor::try_from(deep), ErrorKind::Limit { .. });
    // A peer can send this shape, which ndarray cannot hold.
    let vast = node.zeros::<u8>([0, usize::MAX, 2]).unwrap();
    assert_fails!(vast.as_array::<u8, Ix3>(), ErrorKind::Limit { .. });
}
