//! The same dtypes in safetensors' names and in ours, and conversion between floats.

use half::{bf16, f16};
use safetensors::Dtype;
use tensor_transport::{DType, Element};

use crate::disk::Result;
use crate::kernels::Precision;

const SAME: [(Dtype, DType); 19] = [
    (Dtype::BOOL, DType::Bool),
    (Dtype::U8, DType::U8),
    (Dtype::I8, DType::I8),
    (Dtype::U16, DType::U16),
    (Dtype::I16, DType::I16),
    (Dtype::U32, DType::U32),
    (Dtype::I32, DType::I32),
    (Dtype::U64, DType::U64),
    (Dtype::I64, DType::I64),
    (Dtype::F16, DType::F16),
    (Dtype::BF16, DType::BF16),
    (Dtype::F32, DType::F32),
    (Dtype::F64, DType::F64),
    (Dtype::C64, DType::C64),
    (Dtype::F8_E4M3, DType::F8E4M3),
    (Dtype::F8_E5M2, DType::F8E5M2),
    (Dtype::F8_E8M0, DType::F8E8M0),
    (Dtype::F8_E4M3FNUZ, DType::F8E4M3Fnuz),
    (Dtype::F8_E5M2FNUZ, DType::F8E5M2Fnuz),
];

/// `None` for a type that is smaller than a byte.
pub(super) fn from_file(dtype: Dtype) -> Option<DType> {
    SAME.iter()
        .find(|(theirs, _)| *theirs == dtype)
        .map(|&(_, ours)| ours)
}

pub(super) fn to_file(dtype: DType) -> Option<Dtype> {
    SAME.iter()
        .find(|(_, ours)| *ours == dtype)
        .map(|&(theirs, _)| theirs)
}

/// 8-bit floats are left out, since their values mean nothing without their scales.
pub(crate) fn is_convertible(from: DType, to: DType) -> bool {
    let is_float = |it| matches!(it, DType::F16 | DType::BF16 | DType::F32 | DType::F64);
    from == to || is_float(from) && is_float(to)
}

/// The elements in `bytes` as `to`, in `room` if they change. They are rounded to nearest, and on
/// the way to 16 bits through `f32`, as master weights are. None may become infinite.
pub(crate) fn convert<'a>(
    (from, to): (DType, DType),
    bytes: &'a [u8],
    room: &'a mut Vec<u8>,
) -> Result<&'a [u8]> {
    if from == to {
        return Ok(bytes);
    }
    if convert_finite((from, to), bytes, room) {
        return Ok(room);
    }
    room.clear();
    match from {
        DType::F16 => convert_from::<f16>(to, bytes, room),
        DType::BF16 => convert_from::<bf16>(to, bytes, room),
        DType::F32 => convert_from::<f32>(to, bytes, room),
        DType::F64 => convert_from::<f64>(to, bytes, room),
        _ => Err(format!("{from} cannot be converted to {to}")),
    }?;
    Ok(room)
}

/// The kernels convert between `f32` and 16 bits. Says whether that was all, with every value finite.
fn convert_finite((from, to): (DType, DType), bytes: &[u8], room: &mut Vec<u8>) -> bool {
    let (half, infinity) = match (from, to) {
        (DType::F16, DType::F32) | (DType::F32, DType::F16) => {
            (DType::F16, f16::INFINITY.to_bits())
        }
        (DType::BF16, DType::F32) | (DType::F32, DType::BF16) => {
            (DType::BF16, bf16::INFINITY.to_bits())
        }
        _ => return false,
    };
    room.resize(bytes.len() / from.size() * to.size(), 0);
    let halves = if from == half {
        Precision::of(half).widen(bytes, room);
        bytes
    } else {
        Precision::of(half).round(bytes, room);
        room
    };
    let exponents = (halves.as_chunks().0.iter()).map(|&it| u16::from_le_bytes(it) & infinity);
    exponents.fold(0, u16::max) < infinity
}

fn convert_from<F: Element + Into<f64>>(to: DType, bytes: &[u8], room: &mut Vec<u8>) -> Result<()> {
    let values = bytes.chunks_exact(size_of::<F>());
    let values = values.map(|it| F::read_from_bytes(it).expect("it is one element").into());
    match to {
        DType::F16 => round(values, |it| f16::from_f32(it as f32), room),
        DType::BF16 => round(values, |it| bf16::from_f32(it as f32), room),
        DType::F32 => round(values, |it| it as f32, room),
        DType::F64 => round(values, |it| it, room),
        _ => Err(format!("{} cannot be converted to {to}", F::DTYPE)),
    }
}

fn round<T: Element + Into<f64>>(
    values: impl Iterator<Item = f64>,
    nearest: impl Fn(f64) -> T,
    room: &mut Vec<u8>,
) -> Result<()> {
    for value in values {
        let rounded = nearest(value);
        if rounded.into().is_infinite() && value.is_finite() {
            return Err(format!("{value:e} is too large for {}", T::DTYPE));
        }
        room.extend_from_slice(rounded.as_bytes());
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_kernels_convert_as_one_value_at_a_time_does() {
        for half in [DType::F16, DType::BF16] {
            for high in 0..=u8::MAX {
                let mut room = Vec::new();
                let halves = Vec::from_iter((0..=u8::MAX).flat_map(|low| [low, high]));
                let mut expected = Vec::new();
                match half {
                    DType::F16 => convert_from::<f16>(DType::F32, &halves, &mut expected),
                    _ => convert_from::<bf16>(DType::F32, &halves, &mut expected),
                }
                .unwrap();
                assert_eq!(
                    convert((half, DType::F32), &halves, &mut room).unwrap(),
                    expected
                );

                let floats = Vec::from_iter((0..=u8::MAX).flat_map(|it| [0, it << 4, it, high]));
                let mut expected = Vec::new();
                let outcome = convert_from::<f32>(half, &floats, &mut expected);
                assert_eq!(
                    convert((DType::F32, half), &floats, &mut room),
                    outcome.map(|()| &expected[..])
                );
            }
        }
    }

    #[test]
    fn every_dtype_has_the_same_name_and_size_in_a_file() {
        for &ours in DType::ALL {
            let theirs = to_file(ours).unwrap();
            assert_eq!(
                (theirs.to_string().to_lowercase(), theirs.bitsize()),
                (ours.name().into(), ours.size() * 8)
            );
            assert_eq!(from_file(theirs), Some(ours));
        }
    }
}
