//! The holder's side of an exported array.

use parking_lot::RwLock;
use pyo3::prelude::*;
use pyo3::types::PyTuple;
use tensorverbs::{Batch, Layout, Piece};

use super::{Peer, input, output};
use crate::error::{Error, Result};
use crate::operation::{Operation, nothing};

/// A peer's exported array, held open. Dropping it, or leaving its `with` block, releases it.
///
/// A batch's `pieces` are triples of an offset in the local array, an offset in the remote one and a
/// length, all in bytes. They move in no fixed order, and if one is out of range, none moves. Once
/// all have moved, the owner gets the notice `notify`, if there is one.
#[pyclass(frozen, module = "tensorverbs")]
pub struct Remote {
    owner: Peer,
    layout: Layout,
    is_writable: bool,
    remote: RwLock<Option<tensorverbs::Remote>>,
}

impl From<tensorverbs::Remote> for Remote {
    fn from(remote: tensorverbs::Remote) -> Self {
        Self {
            owner: Peer(remote.owner()),
            layout: remote.layout().clone(),
            is_writable: remote.is_writable(),
            remote: RwLock::new(Some(remote)),
        }
    }
}

fn batch_of(pieces: &Bound<'_, PyAny>, notice: Option<&[u8]>) -> PyResult<Batch> {
    let piece = |piece: Bound<'_, PyAny>| {
        let [local, remote, len] = piece.extract().map_err(|_| {
            Error::argument(format!(
                "a piece is a local offset, a remote offset and a length, each from 0, not {piece:?}"
            ))
        })?;
        Ok(Piece::new(local, remote, len))
    };
    let pieces = pieces.try_iter()?.map(|it| piece(it?));
    let batch = Batch::new(pieces.collect::<PyResult<Vec<_>>>()?);
    Ok(match notice {
        Some(notice) => batch.notify(notice),
        None => batch,
    })
}

impl Remote {
    fn start(
        &self,
        py: Python<'_>,
        start: impl FnOnce(&tensorverbs::Remote) -> tensorverbs::Operation<tensorverbs::Tensor> + Send,
    ) -> Result<Operation> {
        let started = py.detach(|| self.remote.read().as_ref().map(start));
        let started = started.ok_or_else(|| Error::argument("the remote has been released"))?;
        Ok(Operation::new(started, nothing))
    }
}

#[pymethods]
impl Remote {
    /// The node that exported the array.
    #[getter]
    fn owner(&self) -> Peer {
        self.owner
    }

    /// The length of each dimension.
    #[getter]
    fn shape<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, self.layout.shape())
    }

    /// The name of the elements' type, such as `"f32"`.
    #[getter]
    fn dtype(&self) -> &'static str {
        self.layout.dtype().name()
    }

    /// Whether it may be written.
    #[getter]
    fn is_writable(&self) -> bool {
        self.is_writable
    }

    /// Starts to read a batch into `local`.
    #[pyo3(signature = (pieces, local, *, notify=None))]
    fn read(
        &self,
        pieces: &Bound<'_, PyAny>,
        local: &Bound<'_, PyAny>,
        notify: Option<&[u8]>,
    ) -> Result<Operation> {
        let (batch, local) = (batch_of(pieces, notify)?, output(local)?);
        self.start(pieces.py(), |remote| remote.read(batch, local))
    }

    /// Starts to write a batch from `local`. The operation ends when all of it is in the owner's memory.
    #[pyo3(signature = (pieces, local, *, notify=None))]
    fn write(
        &self,
        pieces: &Bound<'_, PyAny>,
        local: &Bound<'_, PyAny>,
        notify: Option<&[u8]>,
    ) -> Result<Operation> {
        let (batch, local) = (batch_of(pieces, notify)?, input(local)?);
        self.start(pieces.py(), |remote| remote.write(batch, local))
    }

    /// Gives the lease back, once the batches that have started are over.
    fn release(&self, py: Python<'_>) {
        py.detach(|| drop(self.remote.write().take()));
    }

    fn __enter__(this: Py<Self>) -> Py<Self> {
        this
    }

    #[pyo3(signature = (*_exception))]
    fn __exit__(&self, py: Python<'_>, _exception: &Bound<'_, PyTuple>) {
        self.release(py);
    }
}
