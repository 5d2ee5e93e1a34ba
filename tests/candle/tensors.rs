//! Sending and converting tensors.

use candle_core::{DType, Result, Tensor};
use tensorverbs::candle::{from_candle, recv, send, to_candle};
use tensorverbs::{Layout, View};

use crate::support::{CPU, assert_refused, on_ranks, values};

const DTYPES: [(DType, &str); 11] = [
    (DType::U8, "u8"),
    (DType::U32, "u32"),
    (DType::I16, "i16"),
    (DType::I32, "i32"),
    (DType::I64, "i64"),
    (DType::F16, "f16"),
    (DType::BF16, "bf16"),
    (DType::F32, "f32"),
    (DType::F64, "f64"),
    (DType::F8E4M3, "f8_e4m3"),
    (DType::F8E8M0, "f8_e8m0"),
];

/// Tensors over six stored elements, each with the places of its own in logical order.
fn layouts(matrix: &Tensor) -> Result<[(Tensor, &'static [usize]); 7]> {
    Ok([
        (matrix.clone(), &[0, 1, 2, 3, 4, 5]),
        (matrix.t()?, &[0, 3, 1, 4, 2, 5]),
        (matrix.get(1)?, &[3, 4, 5]),
        (matrix.narrow(1, 1, 2)?, &[1, 2, 4, 5]),
        (matrix.get(1)?.broadcast_left(2)?, &[3, 4, 5, 3, 4, 5]),
        (matrix.get(1)?.get(1)?, &[4]),
        (matrix.narrow(0, 2, 0)?.narrow(1, 2, 1)?, &[]),
    ])
}

#[test]
fn every_dtype_and_layout_arrives_bit_for_bit_in_logical_order() {
    on_ranks(2, |group| {
        let (node, other) = (group.transport(), group.peer(1 - group.rank()).unwrap());
        for (dtype, name) in DTYPES {
            let size = dtype.size_in_bytes();
            // From 255 down, which makes a NaN of the first float.
            let stored = Vec::from_iter((0..6 * size).map(|at| !(at as u8)));
            for (tensor, places) in
                layouts(&Tensor::from_raw_buffer(&stored, dtype, &[2, 3], CPU)?)?
            {
                if group.rank() == 0 {
                    send(node, other, "x", &tensor)?;
                    continue;
                }
                let arrived = recv(node, other, "x", CPU)?;
                assert_eq!((arrived.dtype(), arrived.dims()), (dtype, tensor.dims()));
                let ours = from_candle(node, &arrived)?;
                assert_eq!((ours.dtype().name(), ours.shape()), (name, tensor.dims()));
                let expected = places.iter().flat_map(|at| &stored[at * size..][..size]);
                assert!(ours.as_bytes().unwrap().iter().eq(expected), "{ours:?}");
            }
        }
        Ok(())
    });
}

#[test]
fn a_large_tensor_goes_to_a_peer_without_candle_and_back() {
    on_ranks(2, |group| {
        let (node, other) = (group.transport(), group.peer(1 - group.rank()).unwrap());
        let tensor = Tensor::arange(0u32, 120_000, CPU)?.reshape((300, 400))?;
        if group.rank() == 0 {
            send(node, other, (7, "x"), &tensor.t()?)?;
            let back = recv(node, other, (7, "y"), CPU)?;
            assert!(values(&back.t()?) == values(&tensor));
        } else {
            let plain = node.recv(other, (7, "x")).wait().unwrap();
            assert_eq!(plain.as_slice::<u32>().unwrap()[..3], [0, 400, 800]);
            node.send(other, (7, "y"), plain).wait().unwrap();
        }
        Ok(())
    });
}

#[test]
fn dtypes_that_one_side_lacks_are_refused() {
    on_ranks(1, |group| {
        let node = group.transport();
        for dtype in [DType::F4, DType::F6E2M3, DType::F6E3M2] {
            let tensor = Tensor::from_raw_buffer(&[0; 3], dtype, &[4], CPU)?;
            let words = format!("{} tensors cannot travel", dtype.as_str());
            assert_refused(send(node, node.peer(), "x", &tensor), &words);
            assert_refused(from_candle(node, &tensor), &words);
        }
        for &dtype in tensorverbs::DType::ALL {
            if !DTYPES.iter().any(|&(_, name)| name == dtype.name()) {
                let tensor = node.zeros_of(Layout::new(dtype, [2]).unwrap()).unwrap();
                assert_refused(to_candle(&tensor, CPU), &format!("no dtype for {dtype}[2]"));
            }
        }
        // A peer can send this shape, whose strides candle cannot work out.
        let vast = View::new::<u8>(&[], [0, usize::MAX, 2]).unwrap();
        assert_refused(to_candle(&node.copy_of(&vast).unwrap(), CPU), "too large");
        Ok(())
    });
}

#[test]
fn a_failure_keeps_its_type_inside_candles_error() {
    on_ranks(1, |group| {
        let node = group.transport().with_timeout(std::time::Duration::ZERO);
        let error = recv(&node, node.peer(), "never sent", CPU).unwrap_err();
        assert!(error.to_string().contains("timed out"), "{error}");
        let candle_core::Error::WrappedContext { wrapped, .. } = error else {
            panic!("{error}")
        };
        assert!(wrapped.is::<tensorverbs::Error>());
        Ok(())
    });
}

#[test]
fn a_tensor_that_candle_cannot_hold_comes_with_the_error() {
    on_ranks(2, |group| {
        let (node, other) = (group.transport(), group.peer(1 - group.rank()).unwrap());
        if group.rank() == 0 {
            node.send_from(other, "x", &[-3i8, 4]).unwrap();
            return Ok(());
        }
        let error = recv(node, other, "x", CPU).unwrap_err();
        assert!(error.to_string().contains("no dtype for i8[2]"), "{error}");
        let candle_core::Error::WrappedContext { wrapped, .. } = error else {
            panic!("{error}")
        };
        let arrived = wrapped
            .downcast::<tensorverbs::candle::Unconverted>()
            .unwrap();
        assert_eq!(arrived.0.as_slice::<i8>().unwrap(), [-3, 4]);
        Ok(())
    });
}
