//! Tensors that are kept beside the parameters, and that no step touches.

use std::collections::HashMap;
use std::fmt;
use std::ops::Range;

use tensor_transport::weights::Shard;
use tensor_transport::{DType, Element, ErrorKind, Layout, Pool, Tensor};
use zerocopy::FromBytes;

use super::buckets::zeros;
use crate::collective::{ALIGNMENT, expect_len};
use crate::device_slice::{DeviceSlice, DeviceSliceMut};
use crate::{Error, Result};

/// A server's untrained tensors, in one buffer. Peers write it only while the server is built.
pub(super) struct UntrainedTensors {
    /// Each with its bytes in the buffer.
    entries: Vec<(String, Layout, Range<usize>)>,
    indices: HashMap<String, usize>,
    pub buffer: Tensor,
}

impl UntrainedTensors {
    /// The names all differ. The tensors start as zeros.
    pub fn new(pool: &Pool, tensors: impl Iterator<Item = (String, Layout)>) -> Result<Self> {
        let mut end = 0usize;
        let entries = Vec::from_iter(tensors.map(|(name, layout)| {
            let start = end.next_multiple_of(ALIGNMENT);
            end = start + layout.byte_len();
            (name, layout, start..end)
        }));
        let names = entries.iter().map(|(name, ..)| name.clone());
        Ok(Self {
            indices: names.zip(0..).collect(),
            entries,
            buffer: zeros(pool, DType::U8, end)?,
        })
    }

    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&str, Untrained<'_>)> {
        (0..self.entries.len()).map(|index| (self.entries[index].0.as_str(), self.at(index)))
    }

    pub fn get(&self, name: &str) -> Result<Untrained<'_>> {
        let tensor = self.indices.get(name).map(|&index| self.at(index));
        tensor.ok_or_else(|| Error::NoSuchUntrained { name: name.into() })
    }

    fn at(&self, index: usize) -> Untrained<'_> {
        let (_, layout, bytes) = &self.entries[index];
        Untrained {
            layout,
            buffer: &self.buffer,
            bytes: bytes.clone(),
        }
    }

    /// Overwrites a tensor from its element `first` on.
    pub fn write(&mut self, name: &str, first: usize, bytes: &[u8]) -> Result<()> {
        let tensor = self.get(name)?;
        let start = tensor.bytes.start + first * tensor.layout.dtype().size();
        let end = start + bytes.len();
        assert!(end <= tensor.bytes.end, "the bytes lie in the tensor");
        DeviceSliceMut::of(&mut self.buffer, start..end)?.write(bytes)
    }

    /// Overwrites a whole tensor. `dtype` is that of the bytes, if the caller knows it.
    pub fn set(&mut self, name: &str, dtype: Option<DType>, bytes: &[u8]) -> Result<()> {
        let layout = self.get(name)?.layout;
        dtype.map_or(Ok(()), |dtype| expect_dtype(dtype, layout))?;
        let unit = dtype.map_or(1, DType::size);
        let (len, expected) = (bytes.len() / unit, layout.byte_len() / unit);
        expect_len("the new value", len, expected)?;
        self.write(name, 0, bytes)
    }
}

fn expect_dtype(asked: DType, layout: &Layout) -> Result<()> {
    match layout.dtype() {
        actual if actual == asked => Ok(()),
        actual => Err(tensor_transport::Error::from(ErrorKind::WrongType { asked, actual }).into()),
    }
}

/// This rank's values of an [untrained](crate::ServerBuilder::untrained) tensor.
#[derive(Clone)]
pub struct Untrained<'a> {
    layout: &'a Layout,
    buffer: &'a Tensor,
    bytes: Range<usize>,
}

impl<'a> Untrained<'a> {
    /// The dtype and the shape.
    pub fn layout(&self) -> &'a Layout {
        self.layout
    }

    /// The bytes, whatever the dtype.
    ///
    /// # Errors
    /// If they are on a GPU.
    pub fn as_bytes(&self) -> Result<&'a [u8]> {
        Ok(&self.buffer.as_bytes()?[self.bytes.clone()])
    }

    /// The elements.
    ///
    /// # Errors
    /// If the dtype is not `E`, or they are on a GPU.
    pub fn as_slice<E: Element>(&self) -> Result<&'a [E]> {
        expect_dtype(E::DTYPE, self.layout)?;
        Ok(<[E]>::ref_from_bytes(self.as_bytes()?).unwrap_or_default())
    }

    /// A copy of the elements on the heap, wherever the server is.
    ///
    /// # Errors
    /// If the dtype is not `E`, or a device fails.
    pub fn to_vec<E: Element>(&self) -> Result<Vec<E>> {
        expect_dtype(E::DTYPE, self.layout)?;
        self.slice()?.to_vec()
    }

    /// The first byte's address, for a kernel to read.
    pub fn as_ptr(&self) -> *const u8 {
        self.buffer.as_ptr().wrapping_add(self.bytes.start)
    }

    pub(super) fn shard(&self, name: &str) -> Shard<'a> {
        Shard::in_buffer(name, self.buffer, self.bytes.start, self.layout)
    }

    pub(super) fn slice(&self) -> Result<DeviceSlice<'a>> {
        DeviceSlice::of(self.buffer, self.bytes.clone())
    }
}

impl fmt::Debug for Untrained<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Untrained({})", self.layout)
    }
}
