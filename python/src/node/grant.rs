//! One request's way into an exported array.

use pyo3::prelude::*;
use pyo3::types::PyTuple;

use super::Descriptor;
use crate::operation::{Operation, nothing};

/// Access to a shared export that ends by itself, such as one request's access to a KV cache.
///
/// Leaving its `with` or `async with` block revokes it and waits for that, so the request's pages
/// are free afterwards. If a holder may still write them, it raises, whatever the block raised.
/// Dropping the grant revokes it without waiting.
#[pyclass(frozen, module = "tensorverbs")]
pub struct Grant(pub tensorverbs::Grant);

#[pymethods]
impl Grant {
    /// What to give to the request's sender, who opens it as it would the export's own.
    #[getter]
    fn descriptor(&self) -> Descriptor {
        Descriptor(self.0.descriptor())
    }

    /// Ends the grant now. Its holders' operations raise `WithdrawnError`, and other grants go on.
    ///
    /// The operation succeeds only once no more bytes can land through this grant. A frozen holder
    /// can make it time out. After any error, keep the pages aside and call this again.
    fn revoke(&self, py: Python<'_>) -> Operation {
        Operation::new(py.detach(|| self.0.revoke()), nothing)
    }

    fn __enter__(this: Py<Self>) -> Py<Self> {
        this
    }

    #[pyo3(signature = (*_exception))]
    fn __exit__(&self, py: Python<'_>, _exception: &Bound<'_, PyTuple>) -> PyResult<()> {
        (Bound::new(py, self.revoke(py))?.call_method0("wait")).map(drop)
    }

    fn __aenter__<'py>(this: &Bound<'py, Self>) -> PyResult<Bound<'py, PyAny>> {
        (this.py().import("asyncio")?).call_method1("sleep", (0, this))
    }

    #[pyo3(signature = (*_exception))]
    fn __aexit__(&self, py: Python<'_>, _exception: &Bound<'_, PyTuple>) -> Operation {
        self.revoke(py)
    }
}
