//! The reader's side of a published set of arrays.

use std::collections::BTreeMap;

use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyDict, PyTuple};

use super::{output, started, wrapped};
use crate::error::Result;
use crate::operation::{Operation, nothing};
use crate::tensor::Tensor;

/// One version of a publication. All that is fetched through it belongs to this version.
///
/// A read that the publisher has granted finishes. One that comes after a newer version raises `WithdrawnError`.
#[pyclass(frozen, module = "tensorverbs")]
pub struct Version(tensorverbs::Version);

impl From<tensorverbs::Version> for Version {
    fn from(version: tensorverbs::Version) -> Self {
        Self(version)
    }
}

/// It becomes a dictionary, in the same order.
struct Named(Vec<(String, Tensor)>);

impl<'py> IntoPyObject<'py> for Named {
    type Target = PyDict;
    type Output = Bound<'py, PyDict>;
    type Error = PyErr;

    fn into_pyobject(self, py: Python<'py>) -> PyResult<Self::Output> {
        self.0.into_py_dict(py)
    }
}

#[pymethods]
impl Version {
    /// Its number, from 1.
    #[getter]
    fn number(&self) -> u64 {
        self.0.number()
    }

    /// The publisher's metadata.
    #[getter]
    fn metadata(&self) -> &BTreeMap<String, String> {
        self.0.metadata()
    }

    /// The dtype and the shape of each tensor, by name, in the publisher's order.
    #[getter]
    fn tensors<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let all = PyDict::new(py);
        for (name, layout) in self.0.tensors() {
            all.set_item(
                name,
                (layout.dtype().name(), PyTuple::new(py, layout.shape())?),
            )?;
        }
        Ok(all)
    }

    /// Starts to read one tensor into the pool.
    fn fetch(&self, py: Python<'_>, name: &str) -> Operation {
        started(py, || self.0.fetch(name), wrapped::<_, Tensor>)
    }

    /// Starts to read one tensor into an array of its dtype and number of elements.
    fn fetch_into(&self, name: &str, array: &Bound<'_, PyAny>) -> Result<Operation> {
        let tensor = output(array)?;
        Ok(started(
            array.py(),
            || self.0.fetch_into(name, tensor),
            nothing,
        ))
    }

    /// Starts to read these tensors side by side. The result has them by name.
    fn fetch_many(&self, py: Python<'_>, names: Vec<String>) -> Operation {
        let fetching = py.detach(|| self.0.fetch_many(&names));
        Operation::new(fetching, |tensors| {
            let tensors = tensors.into_iter().map(Tensor::from);
            Ok(Named(names.into_iter().zip(tensors).collect()))
        })
    }

    /// Like `fetch_many`, for every tensor.
    fn fetch_all(&self, py: Python<'_>) -> Operation {
        self.fetch_many(py, self.0.tensors().map(|it| it.0.into()).collect())
    }

    /// One tensor, read-only, in the publisher's own memory. It needs shared memory and a mappable publication.
    fn map(&self, py: Python<'_>, name: &str) -> Operation {
        started(py, || self.0.map(name), wrapped::<_, Tensor>)
    }

    /// The newest version, once there is one after this. It has no timeout.
    fn next(&self, py: Python<'_>) -> Operation {
        started(py, || self.0.next(), wrapped::<_, Self>)
    }

    fn __repr__(&self) -> String {
        format!("Version(number={})", self.0.number())
    }
}
