//! The ways in which a collective can combine the ranks' elements.

use std::fmt;

/// How a reduction combines one element from every rank.
///
/// Integers wrap on overflow. 16-bit floats are combined as `f32` and rounded once. Every NaN result
/// is the positive quiet NaN with no payload, and every true `bool` result is stored as 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ReduceOp {
    /// The sum. On `bool`, logical or.
    Sum,
    /// The sum, divided by the number of ranks. Floats only.
    Avg,
    /// The product. On `bool`, logical and.
    Product,
    /// The least value: NaN if any is NaN, and -0.0 counts as less than 0.0.
    Min,
    /// The greatest value: NaN if any is NaN, and 0.0 counts as greater than -0.0.
    Max,
    /// Bitwise and of integers, logical and of `bool`.
    And,
    /// Bitwise or of integers, logical or of `bool`.
    Or,
    /// Bitwise exclusive or of integers, logical exclusive or of `bool`.
    Xor,
}

impl ReduceOp {
    pub(crate) const ALL: [Self; 8] = [
        Self::Sum,
        Self::Avg,
        Self::Product,
        Self::Min,
        Self::Max,
        Self::And,
        Self::Or,
        Self::Xor,
    ];

    /// The number that stands for this operation on the wire, where 0 means "no reduction".
    pub(crate) const fn code(self) -> u8 {
        match self {
            Self::Sum => 1,
            Self::Avg => 2,
            Self::Product => 3,
            Self::Min => 4,
            Self::Max => 5,
            Self::And => 6,
            Self::Or => 7,
            Self::Xor => 8,
        }
    }

    /// The inverse of [`code`](Self::code).
    pub(crate) fn from_code(code: u8) -> Option<Self> {
        Self::ALL.into_iter().find(|op| op.code() == code)
    }
}

impl fmt::Display for ReduceOp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Sum => "sum",
            Self::Avg => "avg",
            Self::Product => "product",
            Self::Min => "min",
            Self::Max => "max",
            Self::And => "and",
            Self::Or => "or",
            Self::Xor => "xor",
        })
    }
}

#[cfg(test)]
mod tests {
    use super::ReduceOp;

    #[test]
    fn codes_round_trip_and_leave_zero_free() {
        for op in ReduceOp::ALL {
            assert_eq!(ReduceOp::from_code(op.code()), Some(op));
        }
        assert_eq!(ReduceOp::from_code(0), None);
        assert_eq!(ReduceOp::from_code(u8::MAX), None);
    }
}
