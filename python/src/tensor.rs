//! A tensor in a pool, which other libraries view with no copy.

use std::ffi::c_int;
use std::sync::Arc;

use pyo3::exceptions::PyBufferError;
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::{PyCapsule, PyTuple};
use tensorverbs::{Gpu, Location};

use crate::array::{dlpack, format_of};
use crate::error::Result;

/// A tensor in the library's own memory. View it with `numpy.asarray` or any `from_dlpack`.
#[pyclass(frozen, module = "tensorverbs")]
pub struct Tensor(pub Arc<tensorverbs::Tensor>);

impl From<tensorverbs::Tensor> for Tensor {
    fn from(tensor: tensorverbs::Tensor) -> Self {
        Self(Arc::new(tensor))
    }
}

pub fn gpu_of(tensor: &tensorverbs::Tensor) -> Result<Option<Gpu>> {
    match tensor.location() {
        Location::Device(id) => Ok(Some(Gpu::with_id(id)?)),
        _ => Ok(None),
    }
}

/// Keeps a tensor for another library. The pool knows nothing of that library's streams, which may
/// still be working on the memory when it lets go.
struct Viewed(Arc<tensorverbs::Tensor>);

impl Drop for Viewed {
    fn drop(&mut self) {
        let idle = gpu_of(&self.0).map(|gpu| gpu.iter().try_for_each(Gpu::synchronize_all));
        if !matches!(idle, Ok(Ok(()))) {
            std::mem::forget(self.0.clone());
        }
    }
}

#[pymethods]
impl Tensor {
    /// The length of each dimension.
    #[getter]
    fn shape<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, self.0.shape())
    }

    /// The name of the elements' type, such as `"f32"`.
    #[getter]
    fn dtype(&self) -> &'static str {
        self.0.dtype().name()
    }

    /// The size in bytes.
    #[getter]
    fn nbytes(&self) -> usize {
        self.0.byte_len()
    }

    fn __repr__(&self) -> String {
        format!("{:?}", self.0)
    }

    fn __dlpack_device__(&self) -> Result<(i32, i32)> {
        Ok(gpu_of(&self.0)?.map_or((dlpack::CPU, 0), |gpu| (dlpack::CUDA, gpu.ordinal() as i32)))
    }

    #[pyo3(signature = (*, stream=None, max_version=None, dl_device=None, copy=None))]
    fn __dlpack__<'py>(
        &self,
        py: Python<'py>,
        stream: Option<isize>,
        max_version: Option<(u32, u32)>,
        dl_device: Option<(i32, i32)>,
        copy: Option<bool>,
    ) -> PyResult<Bound<'py, PyCapsule>> {
        // What the library has written is visible to every stream.
        let _ = stream;
        let device = self.__dlpack_device__()?;
        if copy == Some(true) || dl_device.is_some_and(|asked| asked != device) {
            return Err(PyBufferError::new_err(
                "a tensor is viewed only where it is, with no copy",
            ));
        }
        let is_versioned = max_version.is_some_and(|(major, _)| major >= 1);
        dlpack::export(
            py,
            (&self.0, Box::new(Viewed(self.0.clone()))),
            device.into(),
            is_versioned,
        )
    }

    unsafe fn __getbuffer__(
        this: Bound<'_, Self>,
        view: *mut ffi::Py_buffer,
        flags: c_int,
    ) -> PyResult<()> {
        let tensor = &this.get().0;
        tensor
            .as_bytes()
            .map_err(|error| PyBufferError::new_err(error.to_string()))?;
        let (start, len) = (tensor.as_ptr().cast(), tensor.byte_len() as isize);
        let is_typed = flags & ffi::PyBUF_FORMAT != 0 && flags & ffi::PyBUF_ND != 0;
        let format = format_of(tensor.dtype());
        if is_typed && format.is_none() {
            let dtype = tensor.dtype();
            return Err(PyBufferError::new_err(format!(
                "buffers have no {dtype}; use DLPack"
            )));
        }
        // SAFETY: Python passes a view to fill. It keeps this object, and so the memory and the
        // shape, whose lengths fit an `isize`. A buffer with no strides is dense.
        unsafe {
            let is_read_only = c_int::from(!tensor.is_writable());
            if ffi::PyBuffer_FillInfo(view, this.as_ptr(), start, len, is_read_only, flags) != 0 {
                return Err(PyErr::fetch(this.py()));
            }
            if let Some(format) = format.filter(|_| is_typed) {
                let view = &mut *view;
                (view.format, view.itemsize) =
                    (format.as_ptr().cast_mut(), tensor.dtype().size() as isize);
                (view.ndim, view.strides) = (tensor.shape().len() as c_int, std::ptr::null_mut());
                view.shape = tensor.shape().as_ptr().cast_mut().cast();
            }
        }
        Ok(())
    }
}
