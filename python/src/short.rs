//! Blocking all-reduces so short that making tensors for them would double their time.

use pyo3::prelude::*;
use tensorverbs::{DType, Element, Group, ReduceOp, bf16, f16};

use crate::array::{Array, Shape};
use crate::blocking::blocking;
use crate::error::Result;

/// Up to this size a slice is as fast as a tensor of the pool.
const LIMIT: usize = 64 << 10;

/// Makes the call if `object` is one short, plain array, and says whether it was.
pub fn all_reduce(group: &Group, object: &Bound<'_, PyAny>, op: ReduceOp) -> Result<bool> {
    let Ok(mut array) = Array::of(object, Shape::Momentary) else {
        return Ok(false);
    };
    let call = match array.layout.dtype() {
        _ if array.layout.byte_len() > LIMIT => return Ok(false),
        DType::F32 => on_slice::<f32>,
        DType::F64 => on_slice::<f64>,
        DType::BF16 => on_slice::<bf16>,
        DType::F16 => on_slice::<f16>,
        DType::I32 => on_slice::<i32>,
        DType::I64 => on_slice::<i64>,
        _ => return Ok(false),
    };
    call(object.py(), group, &mut array, op)
}

fn on_slice<T: Element>(
    py: Python<'_>,
    group: &Group,
    array: &mut Array,
    op: ReduceOp,
) -> Result<bool> {
    let Some(values) = array.as_mut_slice::<T>() else {
        return Ok(false);
    };
    blocking(py, || group.all_reduce(values, op)).map(|()| true)
}
