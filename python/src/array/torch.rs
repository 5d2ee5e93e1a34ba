//! PyTorch's tensors. Reading their attributes takes a fifth of the time of DLPack.

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyDict, PyType};
use tensorverbs::{DType, Layout};

use super::{Array, OnDevice, Shape, no_memory, not_dense};
use crate::error::{Error, Result};

const NAMES: [(DType, &str); 19] = [
    (DType::F32, "float32"),
    (DType::BF16, "bfloat16"),
    (DType::F16, "float16"),
    (DType::I64, "int64"),
    (DType::U8, "uint8"),
    (DType::I32, "int32"),
    (DType::F64, "float64"),
    (DType::Bool, "bool"),
    (DType::I8, "int8"),
    (DType::I16, "int16"),
    (DType::U16, "uint16"),
    (DType::U32, "uint32"),
    (DType::U64, "uint64"),
    (DType::C64, "complex64"),
    (DType::F8E4M3, "float8_e4m3fn"),
    (DType::F8E5M2, "float8_e5m2"),
    (DType::F8E8M0, "float8_e8m0fnu"),
    (DType::F8E4M3Fnuz, "float8_e4m3fnuz"),
    (DType::F8E5M2Fnuz, "float8_e5m2fnuz"),
];

struct Torch {
    tensor: Py<PyType>,
    dtypes: Vec<(Py<PyAny>, DType)>,
}

/// `None` until the program has imported torch.
fn torch(py: Python<'_>) -> PyResult<Option<&Torch>> {
    static TORCH: PyOnceLock<Torch> = PyOnceLock::new();
    if let Some(torch) = TORCH.get(py) {
        return Ok(Some(torch));
    }
    static MODULES: PyOnceLock<Py<PyDict>> = PyOnceLock::new();
    let modules = MODULES.import(py, "sys", "modules")?;
    let Some(torch) = modules.get_item(intern!(py, "torch"))? else {
        return Ok(None);
    };
    let Some(tensor) = torch.getattr_opt(intern!(py, "Tensor"))? else {
        return Ok(None);
    };
    let known = |&(dtype, name): &(DType, &str)| Some((torch.getattr(name).ok()?.unbind(), dtype));
    let (tensor, dtypes) = (
        tensor.cast_into()?.unbind(),
        NAMES.iter().filter_map(known).collect(),
    );
    Ok(Some(TORCH.get_or_init(py, || Torch { tensor, dtypes })))
}

impl Torch {
    fn dtype_of(&self, theirs: &Bound<'_, PyAny>) -> Option<DType> {
        self.dtypes.iter().find(|it| it.0.is(theirs)).map(|it| it.1)
    }
}

/// Whether tensors can have this dtype of torch's.
#[pyfunction]
pub fn _carries(dtype: &Bound<'_, PyAny>) -> PyResult<bool> {
    Ok(torch(dtype.py())?.is_some_and(|torch| torch.dtype_of(dtype).is_some()))
}

/// `None` if the object is not torch's.
pub fn read(tensor: &Bound<'_, PyAny>, shape: Shape) -> Result<Option<Array>> {
    let py = tensor.py();
    let Some(torch) = torch(py)? else {
        return Ok(None);
    };
    let class = tensor.get_type();
    let is_plain = class.is(&torch.tensor);
    if !(is_plain || class.is_subclass(torch.tensor.bind(py))?) {
        return Ok(None);
    }
    let holds = |method| tensor.call_method0(method)?.is_truthy();
    // A sparse tensor refuses the first question or the second.
    let start = match holds(intern!(py, "is_contiguous")) {
        Ok(true) => tensor
            .call_method0(intern!(py, "data_ptr"))
            .map_err(|_| not_dense())?,
        _ => return Err(not_dense()),
    };
    let theirs = tensor.getattr(intern!(py, "dtype"))?;
    let Some(dtype) = torch.dtype_of(&theirs) else {
        return Err(Error::layout(format!(
            "{theirs} is no dtype of a tensor; view it as another"
        )));
    };
    let count: usize = tensor.call_method0(intern!(py, "numel"))?.extract()?;
    // Only the imaginary part of a conjugate is negated lazily, and more than one has gaps.
    if dtype == DType::C64 && holds(intern!(py, "is_conj"))?
        || count == 1 && holds(intern!(py, "is_neg"))?
    {
        return Err(Error::layout(
            "the tensor is conjugated or negated lazily; resolve that",
        ));
    }
    let layout = match shape {
        Shape::Flat => Layout::new(dtype, [count])?,
        Shape::Kept => Layout::new(
            dtype,
            tensor
                .getattr(intern!(py, "shape"))?
                .extract::<Vec<usize>>()?,
        )?,
    };
    // An assignment to `data`, as in `model.half()`, would free the memory under a tensor.
    let owner = tensor.call_method0(intern!(py, "untyped_storage"))?;
    // A view of a wrapper, such as a functional collective's result, has an offset from nothing.
    let base = || owner.call_method0(intern!(py, "data_ptr"))?.is_truthy();
    if !is_plain && count > 0 && !base().unwrap_or(false) {
        return Err(no_memory());
    }
    let is_on_host = tensor.getattr(intern!(py, "is_cpu"))?.is_truthy()?;
    Ok(Some(Array {
        start: std::ptr::with_exposed_provenance_mut(start.extract()?),
        layout,
        is_writable: true,
        device: (!is_on_host).then(|| device_of(tensor)).transpose()?,
        owner: owner.unbind(),
    }))
}

fn device_of(tensor: &Bound<'_, PyAny>) -> Result<OnDevice> {
    static STREAM: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    let py = tensor.py();
    if !tensor.getattr(intern!(py, "is_cuda"))?.is_truthy()? {
        let device = tensor.getattr("device")?;
        return Err(Error::argument(format!(
            "the tensor is on {device}, and must be on the CPU or CUDA"
        )));
    }
    let ordinal = tensor.call_method0(intern!(py, "get_device"))?.extract()?;
    let stream = STREAM.import(py, "torch._C", "_cuda_getCurrentRawStream")?;
    let stream = stream.call1((ordinal,))?.extract()?;
    Ok(OnDevice { ordinal, stream })
}
