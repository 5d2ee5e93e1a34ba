//! Moves tensors between processes and keeps a model in sync, over RDMA, shared memory or TCP.
//!
//! Start this in several processes, for instance with `tensorverbs launch --ranks 4 -- PROGRAM`:
//!
//! ```no_run
//! use tensorverbs::{AdamW, ParameterServer, ReduceOp};
//!
//! fn main() -> Result<(), tensorverbs::Error> {
//!     let group = tensorverbs::join_from_env()?;
//!
//!     let mut values = [group.rank() as f32; 8];
//!     group.all_reduce(&mut values, ReduceOp::Avg)?;
//!
//!     let mut server = ParameterServer::builder(&group)
//!         .parameter("w", vec![1f32; 1000])
//!         .optimizer(AdamW::new(1e-3))
//!         .build()?;
//!     let (weights, mut gradients) = server.split()?;
//!     gradients.get_mut("w")?.copy_from_slice(weights.get("w")?);
//!     server.step()?;
//!     server.save("checkpoint")
//! }
//! ```
//!
//! This crate only gathers the others. The everyday types are at its top; the rest are in the
//! crates themselves, from [`gradient_sync`] down to [`verbs_core`].

#[cfg(feature = "candle")]
pub mod candle;

pub use gradient_sync::{
    Adam, AdamW, Collective, Error, Gradients, Group, GroupBuilder, JoinError, Optimizer, OwnPart,
    ParameterServer, Parts, RawPart, ReduceOp, Result, ServerBuilder, Sgd, Step, StepReport, Store,
    Weight, Weights,
};
pub use half::{bf16, f16};
pub use tensor_transport::{
    Arrival, Batch, Config, DType, Descriptor, Element, Error as TransportError,
    ErrorKind as TransportErrorKind, Export, ExportOptions, Failure, Health, Key, Layout, Link,
    LinkChoice, LinkReport, Location, Node, NodeBuilder, Notice, Operation, PairedBuffer, Peer,
    Piece, Pool, Publication, RdmaConfig, Remote, Secret, Tensor, Version, View,
};
#[cfg(feature = "cuda")]
pub use tensor_transport::{Gpu, gpu_direct};
pub use {cm_endpoint, gradient_sync, mr_registry, tensor_transport, verbs_core};

/// Joins the job that the launcher's variables describe, with the `TENSORVERBS_` settings.
///
/// # Errors
/// As [`Group::from_env`].
pub fn join_from_env() -> Result<Group> {
    Group::from_env()
}
