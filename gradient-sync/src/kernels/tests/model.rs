//! What a reduction must give, one element at a time. It shares no code with the kernels.

use half::{bf16, f16};
use tensor_transport::DType;

use crate::ReduceOp;

pub(super) fn is_float(dtype: DType) -> bool {
    matches!(dtype, DType::F16 | DType::BF16 | DType::F32 | DType::F64)
}

/// Reduces one element, given as the bits that each rank holds.
pub(super) fn reduce(dtype: DType, op: ReduceOp, ranks: &[u64]) -> u64 {
    let values = ranks.iter().copied();
    if is_float(dtype) {
        // An f64 has enough digits that rounding its result to f32 equals the f32 operation.
        let round = |value: f64| match dtype {
            DType::F64 => value,
            _ => f64::from(value as f32),
        };
        let values = values.map(|bits| decode(dtype, bits)).collect();
        let total = along_tree(values, |left, right| round(float_op(op, left, right)));
        let divisor = if op == ReduceOp::Avg { ranks.len() } else { 1 };
        encode(dtype, round(total / divisor as f64))
    } else if dtype == DType::Bool {
        let trues = values.filter(|&byte| byte != 0).count();
        u64::from(match op {
            ReduceOp::Sum | ReduceOp::Max | ReduceOp::Or => trues > 0,
            ReduceOp::Xor => trues % 2 == 1,
            _ => trues == ranks.len(),
        })
    } else {
        let spare_bits = 128 - 8 * dtype.size();
        let extend = |bits: u64| match dtype.name().starts_with('i') {
            true => (i128::from(bits) << spare_bits) >> spare_bits,
            false => i128::from(bits),
        };
        let total = along_tree(values.map(extend).collect(), |l, r| integer_op(op, l, r));
        (total as u128 & (u128::MAX >> spare_bits)) as u64
    }
}

/// Pairs the surplus ranks, then halves the list until one value is left.
pub(super) fn along_tree<T: Clone>(mut values: Vec<T>, op: impl Fn(T, T) -> T) -> T {
    while values.len() > 1 {
        let pairs = values.len() - values.len().next_power_of_two() / 2;
        let unpaired = values.split_off(2 * pairs);
        values = (values.chunks(2))
            .map(|pair| op(pair[0].clone(), pair[1].clone()))
            .chain(unpaired)
            .collect();
    }
    values.remove(0)
}

fn float_op(op: ReduceOp, left: f64, right: f64) -> f64 {
    match op {
        ReduceOp::Sum | ReduceOp::Avg => left + right,
        ReduceOp::Product => left * right,
        _ if left.is_nan() || right.is_nan() => f64::NAN,
        ReduceOp::Min => std::cmp::min_by(left, right, f64::total_cmp),
        _ => std::cmp::max_by(left, right, f64::total_cmp),
    }
}

fn integer_op(op: ReduceOp, left: i128, right: i128) -> i128 {
    match op {
        ReduceOp::Sum | ReduceOp::Avg => left + right,
        ReduceOp::Product => left.wrapping_mul(right),
        ReduceOp::Min => left.min(right),
        ReduceOp::Max => left.max(right),
        ReduceOp::And => left & right,
        ReduceOp::Or => left | right,
        ReduceOp::Xor => left ^ right,
    }
}

pub(super) fn decode(dtype: DType, bits: u64) -> f64 {
    match dtype {
        DType::F16 => f16::from_bits(bits as u16).to_f64_const(),
        DType::BF16 => bf16::from_bits(bits as u16).to_f32().into(),
        DType::F32 => f32::from_bits(bits as u32).into(),
        _ => f64::from_bits(bits),
    }
}

pub(super) fn encode(dtype: DType, value: f64) -> u64 {
    match (dtype, value.is_nan()) {
        (DType::F16, true) => 0x7e00,
        (DType::BF16, true) => 0x7fc0,
        (DType::F32, true) => 0x7fc0_0000,
        (_, true) => 0x7ff8_0000_0000_0000,
        (DType::F16, _) => f16::from_f32_const(value as f32).to_bits().into(),
        (DType::BF16, _) => bf16::from_f32(value as f32).to_bits().into(),
        (DType::F32, _) => (value as f32).to_bits().into(),
        _ => value.to_bits(),
    }
}
