//! The handle to another node.

use pyo3::prelude::*;
use pyo3::types::PyType;

use crate::error::{Error, Result};

/// One life of a node. It can be pickled, and needs no connection: one is made on first use.
#[pyclass(frozen, eq, hash, from_py_object, module = "tensorverbs")]
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Peer(pub tensorverbs::Peer);

/// What `__reduce__` returns.
pub type Pickled<'py> = (Bound<'py, PyAny>, (Vec<u8>,));

/// For a class with `to_bytes` and `from_bytes`.
pub fn pickled<'py>(object: &Bound<'py, PyAny>) -> PyResult<Pickled<'py>> {
    let bytes = object.call_method0("to_bytes")?.extract()?;
    Ok((object.get_type().getattr("from_bytes")?, (bytes,)))
}

#[pymethods]
impl Peer {
    /// The host and the port at which the node accepts connections, if it does.
    #[getter]
    fn address(&self) -> Option<(String, u16)> {
        self.0.address().map(|it| (it.ip().to_string(), it.port()))
    }

    /// A few bytes that stand for the peer in any process.
    #[expect(clippy::wrong_self_convention, reason = "Python lends the object")]
    fn to_bytes(&self) -> Vec<u8> {
        postcard::to_stdvec(&self.0).unwrap_or_default()
    }

    /// The inverse of `to_bytes`.
    #[classmethod]
    fn from_bytes(_class: &Bound<'_, PyType>, data: &[u8]) -> Result<Self> {
        match postcard::take_from_bytes(data) {
            Ok((peer, [])) => Ok(Self(peer)),
            _ => Err(Error::argument("the bytes are not those of a peer")),
        }
    }

    fn __reduce__<'py>(this: &Bound<'py, Self>) -> PyResult<Pickled<'py>> {
        pickled(this)
    }

    fn __repr__(&self) -> String {
        format!("Peer({})", self.0)
    }
}
