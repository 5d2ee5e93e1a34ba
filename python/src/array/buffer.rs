//! The buffer protocol.

use std::ffi::{CStr, CString};

use pyo3::buffer::{ElementType, PyUntypedBuffer};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyMemoryView;
use tensorverbs::{DType, Layout};

use super::{Array, not_dense};
use crate::error::{Error, Result};

const FORMATS: [(DType, &CStr); 13] = [
    (DType::Bool, c"?"),
    (DType::U8, c"B"),
    (DType::I8, c"b"),
    (DType::U16, c"H"),
    (DType::I16, c"h"),
    (DType::U32, c"I"),
    (DType::I32, c"i"),
    (DType::U64, c"L"),
    (DType::I64, c"l"),
    (DType::F16, c"e"),
    (DType::F32, c"f"),
    (DType::F64, c"d"),
    (DType::C64, c"Zf"),
];

pub fn format_of(dtype: DType) -> Option<&'static CStr> {
    FORMATS.iter().find(|it| it.0 == dtype).map(|it| it.1)
}

fn dtype_of(format: &CStr) -> Option<DType> {
    if let Some(&(dtype, _)) = FORMATS.iter().find(|it| it.1 == format) {
        return Some(dtype);
    }
    let element = ElementType::from_format(format);
    let is_same = |own: &CStr| match element {
        ElementType::Unknown => own == format,
        _ => ElementType::from_format(own) == element,
    };
    let is_big_endian = matches!(format.to_bytes().first(), Some(b'>' | b'!'));
    FORMATS
        .iter()
        .find(|it| !is_big_endian && is_same(it.1))
        .map(|it| it.0)
}

/// `None` if the object exports no buffer.
pub fn read(object: &Bound<'_, PyAny>) -> Result<Option<Array>> {
    // The view keeps the export open, and unlike a raw buffer it can be dropped without the GIL.
    let Ok(view) = PyMemoryView::from(object) else {
        return Ok(None);
    };
    let (buffer, shape, dtype);
    // A scalar's buffer has no shape to read, and its bytes have no format.
    if view.getattr(intern!(view.py(), "ndim"))?.is_truthy()? {
        buffer = PyUntypedBuffer::get(&view)?;
        (shape, dtype) = (buffer.shape(), dtype_named(buffer.format())?);
    } else {
        buffer = PyUntypedBuffer::get(&view.call_method1("cast", ("B",))?)?;
        let format = CString::new(view.getattr("format")?.extract::<String>()?);
        (shape, dtype) = (&[], dtype_named(&format.unwrap_or_default())?);
    }
    if !buffer.is_c_contiguous() {
        return Err(not_dense());
    }
    let array = Array {
        start: buffer.buf_ptr().cast(),
        layout: Layout::new(dtype, shape)?,
        is_writable: !buffer.readonly(),
        device: None,
        owner: view.into_any().unbind(),
    };
    buffer.release(object.py());
    Ok(Some(array))
}

fn dtype_named(format: &CStr) -> Result<DType> {
    dtype_of(format).ok_or_else(|| {
        Error::argument(format!(
            "the array's format, {format:?}, is no dtype of a tensor"
        ))
    })
}
