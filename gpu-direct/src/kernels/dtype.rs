//! The types that kernels work on.

use crate::{Error, Result};

/// The type of an array's elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[allow(missing_docs, reason = "most are named for Rust's types")]
pub enum DType {
    /// One byte: 0 is false, anything else true.
    Bool,
    U8,
    I8,
    U16,
    I16,
    U32,
    I32,
    U64,
    I64,
    /// IEEE half precision, which is worked on as `f32`.
    F16,
    /// Brain floating point, which is worked on as `f32`.
    BF16,
    F32,
    F64,
}

impl DType {
    /// The bytes that one takes.
    pub const fn size(self) -> usize {
        match self {
            Self::Bool | Self::U8 | Self::I8 => 1,
            Self::U16 | Self::I16 | Self::F16 | Self::BF16 => 2,
            Self::U32 | Self::I32 | Self::F32 => 4,
            Self::U64 | Self::I64 | Self::F64 => 8,
        }
    }

    /// The type of partial results, master weights and optimizer state.
    pub const fn widened(self) -> Self {
        match self {
            Self::F16 | Self::BF16 => Self::F32,
            _ => self,
        }
    }

    /// Picks among the choices for `F16`, `BF16`, `F32` and `F64`.
    pub(super) fn float<T>(self, [f16, bf16, f32, f64]: [T; 4]) -> Result<T> {
        match self {
            Self::F16 => Ok(f16),
            Self::BF16 => Ok(bf16),
            Self::F32 => Ok(f32),
            Self::F64 => Ok(f64),
            _ => Err(Error::Launch("the elements must be floats")),
        }
    }
}
