//! The owner's side of an exported array.

use parking_lot::Mutex;
use pyo3::exceptions::PyException;
use pyo3::prelude::*;
use pyo3::types::{PyTuple, PyType};

use super::grant::Grant;
use super::peer::{Peer, Pickled, pickled};
use crate::error::{Error, Result};
use crate::operation::{Operation, nothing};

/// Names an exported array. Pickle it, or send it as bytes. It is of no use without the key.
#[pyclass(frozen, eq, hash, module = "tensorverbs")]
#[derive(PartialEq, Eq, Hash)]
pub struct Descriptor(pub tensorverbs::Descriptor);

#[pymethods]
impl Descriptor {
    /// The node that exported the array.
    #[getter]
    fn owner(&self) -> Peer {
        Peer(self.0.owner())
    }

    /// At most 48 bytes.
    fn to_bytes(&self) -> Vec<u8> {
        self.0.to_bytes()
    }

    /// The inverse of `to_bytes`.
    #[classmethod]
    fn from_bytes(_class: &Bound<'_, PyType>, data: &[u8]) -> Result<Self> {
        Ok(Self(tensorverbs::Descriptor::from_bytes(data)?))
    }

    fn __reduce__<'py>(this: &Bound<'py, Self>) -> PyResult<Pickled<'py>> {
        pickled(this)
    }

    fn __repr__(&self) -> String {
        format!("Descriptor(owner={})", self.0.owner())
    }
}

/// An array that is open to whoever holds its descriptor.
///
/// Dropping it withdraws the array. So does leaving its `with` block, which also waits for that,
/// and raises if the lease had failed.
#[pyclass(frozen, module = "tensorverbs")]
pub struct Export {
    descriptor: tensorverbs::Descriptor,
    export: Mutex<Option<tensorverbs::Export>>,
}

impl From<tensorverbs::Export> for Export {
    fn from(export: tensorverbs::Export) -> Self {
        Self {
            descriptor: export.descriptor(),
            export: Mutex::new(Some(export)),
        }
    }
}

impl Export {
    fn take(&self) -> Result<tensorverbs::Export> {
        self.export.lock().take().ok_or_else(|| {
            Error::argument("an export is withdrawn or waited for once; use that call's operation")
        })
    }
}

#[pymethods]
impl Export {
    /// What to give to a holder.
    #[getter]
    fn descriptor(&self) -> Descriptor {
        Descriptor(self.descriptor)
    }

    /// Makes a `Grant`, which opens a shared export to one request.
    fn grant(&self, py: Python<'_>) -> Result<Grant> {
        py.detach(|| {
            let export = self.export.lock();
            let export =
                (export.as_ref()).ok_or_else(|| Error::argument("the export has ended"))?;
            Ok(Grant(export.grant()?))
        })
    }

    /// Ends when the holder has released the array, and fails if the holder dies or the lease expires.
    ///
    /// The lease runs its course even if the operation is dropped. Cancelling the operation ends the lease.
    fn released(&self, py: Python<'_>) -> Result<Operation> {
        py.detach(|| Ok(Operation::new(self.take()?.released(), nothing)))
    }

    /// Ends the lease now. The operation ends once no holder can write to the array.
    fn withdraw(&self, py: Python<'_>) -> Result<Operation> {
        py.detach(|| Ok(Operation::new(self.take()?.withdraw(), nothing)))
    }

    fn __enter__(this: Py<Self>) -> Py<Self> {
        this
    }

    #[pyo3(signature = (kind, *_exception))]
    fn __exit__(&self, kind: &Bound<'_, PyAny>, _exception: &Bound<'_, PyTuple>) -> PyResult<()> {
        let py = kind.py();
        let Ok(withdrawal) = self.withdraw(py) else {
            return Ok(());
        };
        match Bound::new(py, withdrawal)?.call_method0("wait") {
            // The block's own exception says more than a lease that failed with it.
            Err(error) if !kind.is_none() && error.is_instance_of::<PyException>(py) => Ok(()),
            outcome => outcome.map(drop),
        }
    }
}
