//! The holder's side of an exported array.

use std::fmt::Debug;

use parking_lot::RwLock;
use pyo3::prelude::*;
use pyo3::types::{PyList, PyTuple};
use tensorverbs::{Batch, Layout, Piece};

use super::{Peer, input, output};
use crate::array::{Array, Shape};
use crate::error::{Error, Result};
use crate::operation::{Operation, nothing};

/// A peer's exported array, held open. Dropping it, or leaving its `with` block, releases it.
///
/// A batch's `pieces` are triples of an offset in the local array, an offset in the remote one and a
/// length, all in bytes. The quickest form is an array of 64-bit integers with a row for each. They
/// move in no fixed order, and if one is out of range, none moves. Once all have moved, the owner
/// gets the notice `notify`, if there is one.
///
/// A batch touches only its own pieces of the local array, so the rest may stay in use. On a GPU it
/// begins after the work that the array's stream has been given so far.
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

fn bad_piece(piece: impl Debug) -> Error {
    Error::argument(format!(
        "a piece is a local offset, a remote offset and a length, each from 0, not {piece:?}"
    ))
}

/// `None` unless `pieces` is a dense array of 64-bit integers with three columns.
fn rows_of(pieces: &Bound<'_, PyAny>) -> Option<Result<Vec<Piece>>> {
    fn each<T: Copy + Debug + TryInto<usize>>(numbers: &[T]) -> Result<Vec<Piece>> {
        let mut pieces = Vec::with_capacity(numbers.len() / 3);
        for row in numbers.as_chunks::<3>().0 {
            let [Ok(local), Ok(remote), Ok(len)] = row.map(T::try_into) else {
                return Err(bad_piece(row));
            };
            pieces.push(Piece::new(local, remote, len));
        }
        Ok(pieces)
    }
    if pieces.is_instance_of::<PyList>() || pieces.is_instance_of::<PyTuple>() {
        return None;
    }
    let array = Array::of(pieces, Shape::Kept).ok()?;
    let [_, 3] = array.layout.shape() else {
        return None;
    };
    (array.as_slice::<i64>().map(each)).or_else(|| array.as_slice::<u64>().map(each))
}

fn triples_of(pieces: &Bound<'_, PyAny>) -> Result<Vec<Piece>> {
    let piece = |piece: Bound<'_, PyAny>| {
        let numbers = match piece.is_instance_of::<PyTuple>() {
            true => piece.extract::<(usize, usize, usize)>().map(Into::into),
            false => piece.extract::<[usize; 3]>(),
        };
        let [local, remote, len] = numbers.map_err(|_| bad_piece(piece))?;
        Ok(Piece::new(local, remote, len))
    };
    pieces.try_iter()?.map(|it| piece(it?)).collect()
}

fn batch_of(pieces: &Bound<'_, PyAny>, notice: Option<&[u8]>) -> Result<Batch> {
    let batch = Batch::new(rows_of(pieces).unwrap_or_else(|| triples_of(pieces))?);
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
