//! A dtype with a shape.

use std::fmt;

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};
use smallvec::SmallVec;

use crate::{DType, ErrorKind, Result, limits};

/// A dtype and a shape whose size in bytes can be addressed. It prints as `f32[2, 3]`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Layout {
    dtype: DType,
    shape: SmallVec<[usize; 6]>,
    count: usize,
}

impl Layout {
    /// Checks `shape`. An empty one is a scalar.
    ///
    /// # Errors
    /// Above [`limits::DIMENSIONS`] or [`limits::TENSOR_BYTES`].
    pub fn new(dtype: DType, shape: impl AsRef<[usize]>) -> Result<Self> {
        let shape = shape.as_ref();
        limits::check_dimensions(shape.len())?;
        let count = shape.iter().fold(1usize, |n, &dim| n.saturating_mul(dim));
        let bytes = count.saturating_mul(dtype.size());
        limits::check("a tensor's size in bytes", bytes, limits::TENSOR_BYTES)?;
        Ok(Self {
            dtype,
            shape: SmallVec::from_slice(shape),
            count,
        })
    }

    /// One dimension of `count` elements, which the caller has in memory.
    pub(crate) fn flat(dtype: DType, count: usize) -> Self {
        Self {
            dtype,
            shape: SmallVec::from_buf_and_len([count, 0, 0, 0, 0, 0], 1),
            count,
        }
    }

    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The length of each dimension, outermost first.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The number of elements.
    pub fn element_count(&self) -> usize {
        self.count
    }

    /// The size in bytes.
    pub fn byte_len(&self) -> usize {
        self.count * self.dtype.size()
    }

    /// A destination takes any shape that has its dtype and its number of elements.
    pub(crate) fn check_fits(&self, destination: &Self) -> Result<(), ErrorKind> {
        if (self.dtype, self.count) == (destination.dtype, destination.count) {
            return Ok(());
        }
        Err(ErrorKind::Mismatch {
            source_layout: self.clone().into(),
            destination: destination.clone().into(),
        })
    }

    pub(crate) fn check_bytes(&self, bytes: usize) -> Result<(), ErrorKind> {
        if self.byte_len() == bytes {
            return Ok(());
        }
        Err(ErrorKind::Size {
            layout: self.clone().into(),
            bytes,
        })
    }
}

impl fmt::Display for Layout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{:?}", self.dtype, self.shape())
    }
}

impl Serialize for Layout {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        (self.dtype.code(), self.shape()).serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Layout {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let (code, Shape(shape)) = Deserialize::deserialize(deserializer)?;
        let dtype = DType::from_code(code).ok_or_else(|| de::Error::custom("unknown dtype"))?;
        Self::new(dtype, shape).map_err(de::Error::custom)
    }
}

/// Reading one stops at the limit, whatever length it claims.
#[derive(Default)]
struct Shape(SmallVec<[usize; 6]>);

impl<'de> Deserialize<'de> for Shape {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_seq(Self::default())
    }
}

impl<'de> de::Visitor<'de> for Shape {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a shape")
    }

    fn visit_seq<A: de::SeqAccess<'de>>(mut self, mut lens: A) -> Result<Self, A::Error> {
        while let Some(len) = lens.next_element()? {
            limits::check_dimensions(self.0.len() + 1).map_err(de::Error::custom)?;
            self.0.push(len);
        }
        Ok(self)
    }
}
