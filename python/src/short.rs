//! Blocking collectives so short that making tensors for them would double their time.

use pyo3::prelude::*;
use tensorverbs::{DType, Element, Group, Request, bf16, f16};

use crate::array::Array;
use crate::blocking::blocking;
use crate::error::Result;

/// Up to this size a slice is as fast as a tensor of the pool.
const LIMIT: usize = 64 << 10;

/// Makes the call if each side is at most one short, plain array, and says whether they were.
#[inline]
pub fn call(
    py: Python<'_>,
    group: &Group,
    request: Request<'_>,
    (inputs, outputs): (&[Array], &mut [Array]),
) -> Result<bool> {
    let mut arrays = inputs.iter().chain(&*outputs);
    let is_list = inputs.len() > 1 || outputs.len() > 1;
    if is_list || arrays.clone().any(|it| it.layout.byte_len() > LIMIT) {
        return Ok(false);
    }
    let call = match arrays.next().map_or(DType::U8, |it| it.layout.dtype()) {
        DType::F32 => on_slices::<f32>,
        DType::F64 => on_slices::<f64>,
        DType::BF16 => on_slices::<bf16>,
        DType::F16 => on_slices::<f16>,
        DType::I32 => on_slices::<i32>,
        DType::I64 => on_slices::<i64>,
        DType::U8 => on_slices::<u8>,
        _ => return Ok(false),
    };
    call(py, group, request, inputs.first(), outputs.first_mut())
}

fn on_slices<T: Element>(
    py: Python<'_>,
    group: &Group,
    request: Request<'_>,
    input: Option<&Array>,
    output: Option<&mut Array>,
) -> Result<bool> {
    if input
        .zip(output.as_deref())
        .is_some_and(|(a, b)| a.overlaps(b))
    {
        return Ok(false);
    }
    let input = input.map_or(Some(&[][..]), Array::as_slice::<T>);
    let output = output.map_or(Some(&mut [][..]), Array::as_mut_slice::<T>);
    let (Some(input), Some(output)) = (input, output) else {
        return Ok(false);
    };
    blocking(py, || {
        match request {
            Request::Barrier => group.barrier(),
            Request::Broadcast { root } => group.broadcast(output, root),
            Request::AllReduce { op } => group.all_reduce(output, op),
            Request::Reduce { op, root } => group.reduce(output, op, root),
            Request::ReduceScatter { parts, op } => group.reduce_scatter(input, output, parts, op),
            Request::AllGather { parts } => group.all_gather(input, output, parts),
            Request::Gather { parts, root } => group.gather(input, output, parts, root),
            Request::Scatter { parts, root } => group.scatter(input, output, parts, root),
            Request::AllToAll {
                send_parts,
                receive_parts,
            } => group.all_to_all(input, send_parts, output, receive_parts),
            _ => return Ok(false),
        }
        .map(|()| true)
    })
}
