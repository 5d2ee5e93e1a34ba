//! A node, and its peers.

use std::sync::Arc;

use pyo3::prelude::*;
use tensorverbs::{DType, Gpu, Layout};

use crate::blocking::blocking;
use crate::error::{Error, Result};
use crate::tensor::Tensor;

/// One life of a node.
#[pyclass(frozen, eq, hash, from_py_object, module = "tensorverbs")]
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Peer(pub tensorverbs::Peer);

/// One end of transfers between processes.
#[pyclass(frozen, module = "tensorverbs")]
pub struct Node(pub Arc<tensorverbs::Node>);

#[pymethods]
impl Node {
    /// So many bytes of a pool, which hold anything.
    fn _bytes(&self, py: Python<'_>, count: usize, gpu: Option<usize>) -> Result<Tensor> {
        blocking(py, || -> Result<_> {
            let gpu = gpu.map(Gpu::new).transpose()?;
            let buffer = gpu.as_ref().map_or(self.0.pool(), Gpu::pool).alloc(count)?;
            Ok(tensorverbs::Tensor::from_buffer(buffer, Layout::new(DType::U8, [count])?)?.into())
        })
    }

    /// A tensor of zeros in the pool, which is the fastest memory to move. `gpu` is a device's number.
    #[pyo3(signature = (shape, dtype="f32", *, gpu=None))]
    fn zeros(
        &self,
        py: Python<'_>,
        shape: Vec<usize>,
        dtype: &str,
        gpu: Option<usize>,
    ) -> Result<Tensor> {
        let known = DType::ALL.iter().find(|it| it.name() == dtype);
        let dtype = *known.ok_or_else(|| Error::argument(format!("{dtype:?} is no dtype")))?;
        blocking(py, || -> Result<_> {
            let gpu = gpu.map(Gpu::new).transpose()?;
            let node = gpu.map_or_else(|| (*self.0).clone(), |gpu| self.0.with_pool(gpu.pool()));
            Ok(node.zeros_of(Layout::new(dtype, shape)?)?.into())
        })
    }
}
