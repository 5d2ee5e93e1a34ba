//! Element types, known at compile time ([`Element`]) or at run time ([`DType`]).

use std::fmt;

use half::{bf16, f16};

macro_rules! dtypes {
    ($($variant:ident = $code:literal, $name:literal, $size:literal, $doc:literal;)*) => {
        /// The type of a tensor's elements: the whole-byte types of safetensors.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum DType {
            $(#[doc = $doc] $variant,)*
        }

        impl DType {
            /// Every dtype.
            pub const ALL: &[DType] = &[$(Self::$variant),*];

            /// Bytes per element.
            pub const fn size(self) -> usize {
                match self { $(Self::$variant => $size,)* }
            }

            /// The lower-case name, such as `bf16`.
            pub const fn name(self) -> &'static str {
                match self { $(Self::$variant => $name,)* }
            }

            /// The number that stands for this dtype on the wire. It never changes.
            pub const fn code(self) -> u8 {
                match self { $(Self::$variant => $code,)* }
            }

            /// The inverse of [`code`](Self::code).
            pub const fn from_code(code: u8) -> Option<Self> {
                match code { $($code => Some(Self::$variant),)* _ => None }
            }
        }
    };
}

dtypes! {
    Bool = 1, "bool", 1, "One byte: 0 is false, anything else true.";
    U8 = 2, "u8", 1, "`u8`.";
    I8 = 3, "i8", 1, "`i8`.";
    U16 = 4, "u16", 2, "`u16`.";
    I16 = 5, "i16", 2, "`i16`.";
    U32 = 6, "u32", 4, "`u32`.";
    I32 = 7, "i32", 4, "`i32`.";
    U64 = 8, "u64", 8, "`u64`.";
    I64 = 9, "i64", 8, "`i64`.";
    F16 = 10, "f16", 2, "IEEE half precision.";
    BF16 = 11, "bf16", 2, "Brain floating point.";
    F32 = 12, "f32", 4, "`f32`.";
    F64 = 13, "f64", 8, "`f64`.";
    F8E4M3 = 14, "f8_e4m3", 1, "8-bit float with 4 exponent bits. Accessed as bytes.";
    F8E5M2 = 15, "f8_e5m2", 1, "8-bit float with 5 exponent bits. Accessed as bytes.";
    F8E8M0 = 16, "f8_e8m0", 1, "8-bit power-of-two scale. Accessed as bytes.";
    C64 = 17, "c64", 8, "A complex number of two `f32`. Accessed as bytes.";
    F8E4M3Fnuz = 18, "f8_e4m3fnuz", 1, "Like `F8E4M3`, with no negative zero. Accessed as bytes.";
    F8E5M2Fnuz = 19, "f8_e5m2fnuz", 1, "Like `F8E5M2`, finite and with no negative zero. Accessed as bytes.";
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

mod sealed {
    /// Every bit pattern is a value, so a peer's bytes can never make an invalid one.
    #[allow(unnameable_types, reason = "that seals it")]
    pub trait Plain: zerocopy::FromBytes + zerocopy::IntoBytes + zerocopy::Immutable {}
}

/// A Rust type that tensors can hold. Sealed.
///
/// `bool` is not one, because a peer could send a byte that is neither 0 nor 1: a [`DType::Bool`]
/// tensor is accessed as bytes.
pub trait Element: sealed::Plain + Copy + Send + Sync + 'static {
    /// The run-time name of this type.
    const DTYPE: DType;
}

macro_rules! elements {
    ($($type:ty => $dtype:ident),*) => {$(
        impl sealed::Plain for $type {}
        impl Element for $type {
            const DTYPE: DType = DType::$dtype;
        }
    )*};
}

elements!(
    u8 => U8, i8 => I8, u16 => U16, i16 => I16, u32 => U32, i32 => I32, u64 => U64, i64 => I64,
    f16 => F16, bf16 => BF16, f32 => F32, f64 => F64
);
