//! What [`Gpu::reduce`], [`Gpu::update`], [`Gpu::sum_squares`] and [`Gpu::compress`] take.
//!
//! The kernels give the same bits as those that `gradient-sync` runs on the host: each operation
//! rounds once, to nearest, subnormals are kept, and every NaN that is stored is the positive quiet one.
//!
//! # Safety
//!
//! Each call adds a kernel to `stream`, which is a live `CUstream` of the GPU's primary context, or
//! null for its default stream. Every array is memory of that GPU, or was
//! opened by it from another process, and has the elements
//! that the call says. Until the kernel is done, the arrays stay allocated, nothing else writes
//! them, and nothing else reads those that it writes. Arrays do not overlap unless the call allows it.
//!
//! An array that is not aligned to its element is refused. Where all are aligned to 16 bytes, the
//! kernels use accesses of that size.
//!
//! [`Gpu::reduce`]: crate::Gpu::reduce
//! [`Gpu::update`]: crate::Gpu::update
//! [`Gpu::sum_squares`]: crate::Gpu::sum_squares
//! [`Gpu::compress`]: crate::Gpu::compress

mod batch;
mod copies;
mod dtype;
mod gradients;
mod launch;
mod reduce;
mod table;
mod update;

pub use dtype::DType;
pub use gradients::{Compression, SQUARES_PER_SUM};
pub(crate) use launch::Module;
pub use reduce::{Operands, ReduceOp, Reduction};
pub(crate) use table::Table;
pub use update::{Rounding, Shard, Update};
