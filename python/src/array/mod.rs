//! Other libraries' arrays as tensors, with no copy.

mod buffer;
pub mod dlpack;
pub mod owner;
mod torch;

use std::ops::Range;
use std::ptr::{self, NonNull};

use pyo3::exceptions::PyTypeError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyList, PyTuple};
use smallvec::SmallVec;
use tensorverbs::mr_registry::{Access, Buffer, Region, Registry, Subregion};
use tensorverbs::{Element, Gpu, Layout, Tensor};

pub use self::buffer::format_of;
use self::owner::Owner;
pub use self::torch::_carries;
use crate::error::{Error, Result};

/// Dense memory in row-major order, which stays allocated for as long as `owner` lives.
pub struct Array {
    start: *mut u8,
    pub layout: Layout,
    pub is_writable: bool,
    device: Option<OnDevice>,
    owner: Py<PyAny>,
}

struct OnDevice {
    ordinal: usize,
    /// Work that has been put in it so far may be using the memory.
    stream: usize,
}

pub type Arrays = SmallVec<[Array; 1]>;

/// How much of an array a call needs, since each part costs time to read.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Shape {
    Kept,
    Flat,
}

fn not_dense() -> Error {
    Error::layout("the array has gaps, or is not in row-major order; make a contiguous copy")
}

fn no_memory() -> Error {
    Error::layout("the array has no memory of its own")
}

impl Array {
    pub fn of(object: &Bound<'_, PyAny>, shape: Shape) -> Result<Self> {
        Self::for_stream(object, shape, None)
    }

    /// The producer of a DLPack array has `stream` wait for its work, in place of the default stream.
    pub fn for_stream(
        object: &Bound<'_, PyAny>,
        shape: Shape,
        stream: Option<usize>,
    ) -> Result<Self> {
        if let Some(array) = torch::read(object, shape)? {
            return Ok(array);
        }
        if let Ok(tensor) = object.cast::<crate::tensor::Tensor>() {
            return Self::of_own(tensor);
        }
        match buffer::read(object)? {
            Some(array) => Ok(array),
            None if object.hasattr(intern!(object.py(), "__dlpack__"))? => {
                // DLPack has no stream 0.
                dlpack::read(
                    object,
                    stream
                        .filter(|&it| it != 0)
                        .unwrap_or(dlpack::DEFAULT_STREAM),
                )
            }
            None => Err(PyTypeError::new_err(format!(
                "{} is no array: it has neither the buffer protocol nor DLPack",
                object.get_type()
            ))
            .into()),
        }
    }

    fn of_own(object: &Bound<'_, crate::tensor::Tensor>) -> Result<Self> {
        let tensor = &object.get().0;
        let ordinal = crate::tensor::gpu_of(tensor)?.map(|gpu| gpu.ordinal());
        Ok(Self {
            start: tensor.as_ptr(),
            layout: tensor.layout().clone(),
            is_writable: tensor.is_writable(),
            device: ordinal.map(|ordinal| OnDevice {
                ordinal,
                stream: dlpack::DEFAULT_STREAM,
            }),
            owner: object.clone().into_any().unbind(),
        })
    }

    /// Takes one array, a list or a tuple of them, or `None` for none.
    pub fn each_of(object: &Bound<'_, PyAny>) -> Result<Arrays> {
        let mut arrays = Arrays::new();
        let mut add = |it: &Bound<'_, PyAny>| Self::of(it, Shape::Flat).map(|it| arrays.push(it));
        if let Ok(list) = object.cast::<PyList>() {
            list.iter().try_for_each(|it| add(&it))?;
        } else if let Ok(tuple) = object.cast::<PyTuple>() {
            tuple.iter().try_for_each(|it| add(&it))?;
        } else if !object.is_none() {
            add(object)?;
        }
        Ok(arrays)
    }

    pub fn addresses(&self) -> Range<usize> {
        self.start.addr()..self.start.addr() + self.layout.byte_len()
    }

    /// The stream that may be using it. It must be on `gpu`, unless it is empty.
    pub fn stream_on(&self, gpu: &Gpu) -> Result<usize> {
        match &self.device {
            Some(device) if device.ordinal == gpu.ordinal() => Ok(device.stream),
            None if self.layout.byte_len() == 0 => Ok(dlpack::DEFAULT_STREAM),
            other => Err(Error::argument(format!(
                "the array is on {}, and must be on GPU {}",
                other
                    .as_ref()
                    .map_or("the host".into(), |it| format!("GPU {}", it.ordinal)),
                gpu.ordinal()
            ))),
        }
    }

    pub fn overlaps(&self, other: &Self) -> bool {
        let [own, other] = [self, other].map(Self::addresses);
        own.start.max(other.start) < own.end.min(other.end)
    }

    /// The memory as elements of any type. `None` unless the host can read those where they are.
    fn memory<T: Element>(&self) -> Option<NonNull<[T]>> {
        let (start, len) = (
            NonNull::new(self.start.cast::<T>())?,
            self.layout.byte_len(),
        );
        (self.device.is_none() && start.is_aligned())
            .then(|| NonNull::slice_from_raw_parts(start, len / size_of::<T>()))
    }

    fn view<T: Element>(&self) -> Option<&[T]> {
        // SAFETY: as in `into_tensor`, and any bytes make an element.
        self.memory().map(|it| unsafe { it.as_ref() })
    }

    fn view_mut<T: Element>(&mut self) -> Option<&mut [T]> {
        let memory = self.memory().filter(|_| self.is_writable);
        // SAFETY: as in `view`. Callers borrow no other array that overlaps this one.
        memory.map(|mut it| unsafe { it.as_mut() })
    }

    pub fn as_bytes(&self) -> Option<&[u8]> {
        self.view()
    }

    pub fn as_bytes_mut(&mut self) -> Option<&mut [u8]> {
        self.view_mut()
    }

    pub fn as_slice<T: Element>(&self) -> Option<&[T]> {
        (self.layout.dtype() == T::DTYPE).then(|| self.view())?
    }

    pub fn as_mut_slice<T: Element>(&mut self) -> Option<&mut [T]> {
        (self.layout.dtype() == T::DTYPE).then(|| self.view_mut())?
    }

    pub fn into_input(mut self) -> Result<Tensor> {
        self.is_writable = false;
        self.into_tensor()
    }

    /// Memory that is in no pool makes a transient tensor.
    pub fn into_tensor(self) -> Result<Tensor> {
        let Self {
            layout,
            is_writable,
            owner,
            ..
        } = self;
        let (owner, len) = (Owner::new(owner), layout.byte_len());
        // An empty array may have any address, and is on no device.
        let start = if len == 0 {
            NonNull::<u64>::dangling().as_ptr().cast()
        } else {
            self.start
        };
        if start.is_null() {
            return Err(no_memory());
        }
        let device = self.device.filter(|_| len > 0);
        let gpu = device.as_ref().map(|it| Gpu::new(it.ordinal)).transpose()?;
        // Any other listed region lasts only as long as the call that it was made for.
        let region = Registry::global()
            .find(start, len)
            .filter(Region::is_pooled);
        let is_transient = region.is_none();
        // SAFETY: the owner keeps the memory. Leaving an array alone while a call has it is up to
        // the program, as with every library that Python gives one to.
        let buffer = unsafe {
            match (&gpu, region) {
                (Some(gpu), None) => gpu.adopt(start, len, owner)?,
                (_, region) => {
                    let own = || Region::from_raw(start, len, Access::Local, is_writable);
                    let region = region.unwrap_or_else(own);
                    let offset = start.addr() - region.as_ptr().addr();
                    Buffer::from_subregion(&Subregion::new(region, offset..offset + len)?, owner)
                }
            }
        };
        let buffer = if is_writable {
            buffer
        } else {
            buffer.into_read_only()
        };
        let mut tensor = Tensor::from_buffer(buffer, layout)?;
        if let Some((gpu, device)) = gpu.zip(device) {
            // SAFETY: the array's library named the stream as one of this device.
            tensor =
                tensor.after(unsafe { gpu.fence(ptr::without_provenance_mut(device.stream)) }?);
        }
        Ok(if is_transient {
            tensor.transient()
        } else {
            tensor
        })
    }
}
