//! Converting floats as PyTorch does: to the nearest, and to 16 bits by way of `f32`.

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
use zerocopy::FromBytes;

use crate::{DType, Element};

/// So many elements stay in the nearest cache.
const TILE: usize = 2048;

pub(super) fn is_float(dtype: DType) -> bool {
    matches!(dtype, DType::F16 | DType::BF16 | DType::F32 | DType::F64)
}

fn view<T: Element>(bytes: &[u8]) -> &[T] {
    <[T]>::ref_from_bytes(bytes).unwrap_or_else(|_| panic!("a snapshot is aligned"))
}

fn view_mut<T: Element>(bytes: &mut [u8]) -> &mut [T] {
    <[T]>::mut_from_bytes(bytes).unwrap_or_else(|_| panic!("a snapshot is aligned"))
}

fn map<A: Copy, B>(from: &[A], to: &mut [B], convert: impl Fn(A) -> B) {
    to.iter_mut()
        .zip(from)
        .for_each(|(to, &from)| *to = convert(from));
}

/// Both are [floats](is_float), aligned, and of as many elements.
pub(super) fn cast((from, source): (DType, &[u8]), (to, target): (DType, &mut [u8])) {
    let mut room = [0f32; TILE];
    for (source, target) in
        (source.chunks(TILE * from.size())).zip(target.chunks_mut(TILE * to.size()))
    {
        let room = &mut room[..source.len() / from.size()];
        match from {
            DType::F16 => view::<f16>(source).convert_to_f32_slice(room),
            DType::BF16 => view::<bf16>(source).convert_to_f32_slice(room),
            DType::F64 => map(view::<f64>(source), room, |it| it as f32),
            _ => {}
        }
        let values = if from == DType::F32 {
            view(source)
        } else {
            &*room
        };
        match to {
            DType::F16 => view_mut::<f16>(target).convert_from_f32_slice(values),
            DType::BF16 => view_mut::<bf16>(target).convert_from_f32_slice(values),
            DType::F64 => map(values, view_mut(target), f64::from),
            _ => view_mut(target).copy_from_slice(values),
        }
    }
}
