//! Filling a long buffer part by part.

use pyo3::prelude::*;
use tensorverbs::cm_endpoint::copy::copy_part;

use crate::array::{Array, Shape};

/// Copies an array into a part of a buffer of `whole` bytes, past the cache if that cannot hold the
/// buffer. It returns false, and does nothing, unless both are dense, alike and on the host.
#[pyfunction]
pub fn _copy_part(source: &Bound<'_, PyAny>, target: &Bound<'_, PyAny>, whole: usize) -> bool {
    let [Ok(from), Ok(mut to)] = [source, target].map(|it| Array::of(it, Shape::Kept)) else {
        return false;
    };
    if from.layout != to.layout || from.overlaps(&to) {
        return false;
    }
    let (Some(from), Some(to)) = (from.as_bytes(), to.as_bytes_mut()) else {
        return false;
    };
    // SAFETY: the layouts, and so the lengths, are the same.
    (source.py()).detach(|| unsafe { copy_part(from.as_ptr(), to.as_mut_ptr(), to.len(), whole) });
    true
}
