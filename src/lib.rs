//! Moves tensors between processes and keeps a model in sync, over RDMA, shared memory or TCP.
//!
//! Start this in several processes, for instance with `tensorverbs launch --ranks 4 -- PROGRAM`:
//!
//! ```
//! use tensorverbs::{AdamW, ParameterServer, ReduceOp};
//!
//! fn main() -> Result<(), tensorverbs::Error> {
//! #   // A job of one rank. No other thread is running yet.
//! #   for (name, value) in [("RANK", "0"), ("WORLD_SIZE", "1"), ("TENSORVERBS_KEY", "example")] {
//! #       unsafe { std::env::set_var(name, value) };
//! #   }
//! #   let folder = tempfile::tempdir().unwrap();
//! #   std::env::set_current_dir(&folder).unwrap();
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
//! | to | start at |
//! |---|---|
//! | reduce, broadcast, gather or scatter among the ranks of a job | [`Group`] |
//! | do so in the order of a CUDA stream | `StreamGroup` |
//! | train, with each rank updating its own shard | [`ParameterServer`] |
//! | read or write safetensors files, and export checkpoints | [`model`] |
//! | send, publish or fetch tensors, with or without a job | [`Node`] |
//! | see which rank is late, frozen or dead | [`Group::status`], [`status`] |
//! | work with connections, registered memory or verbs | [`cm_endpoint`], [`mr_registry`], [`verbs_core`] |
//!
//! This crate gathers the others, and has their everyday types at its top. A group's calls fail
//! with an [`Error`], and a node's with a [`TransportError`]. Those that take tensors fail with a
//! [`GroupFailure`] or a [`Failure`], which gives the tensors back. `?` turns each into an [`Error`].
//!
//! # Features
//!
//! | feature | what it adds |
//! |---|---|
//! | `cli` (default) | The `tensorverbs` program, the `cli` module that runs it, and `cuda`. A library sets `default-features = false`. |
//! | `cuda` | Tensors on NVIDIA GPUs. It builds with no CUDA toolkit, and runs with no driver. |
//! | `candle` | The `candle` module, which trains the models of candle 0.11 and sends its tensors. |
//! | `ndarray` | Conversions between a [`Tensor`] and the arrays of ndarray 0.17. |
//! | `simulated-nic` | `verbs_core::simulated`, a strict NIC for your own tests. |
//!
//! RDMA has run only on Soft-RoCE and the simulated NIC, and the GPU code only against a test
//! double of the driver.
#![cfg_attr(docsrs, feature(doc_cfg))]

#[cfg(feature = "candle")]
pub mod candle;
#[cfg(feature = "cli")]
pub mod cli;

#[cfg(feature = "cuda")]
pub use gradient_sync::StreamGroup;
pub use gradient_sync::{
    Adam, AdamW, Collective, Error, Failure as GroupFailure, Gradients, Group, GroupBuilder,
    JoinError, Optimizer, OwnPart, ParameterServer, Parts, RawPart, RawShard, RawState, ReduceOp,
    Request, Result, ServerBuilder, Sgd, Step, StepReport, Store, Unmatched, Untrained, Weight,
    Weights, model,
};
pub use half::{bf16, f16};
pub use tensor_transport::status::{self, Status};
pub use tensor_transport::weights::{self, WeightPublisher, WeightSubscriber};
pub use tensor_transport::{
    Arrival, Batch, Config, DType, Descriptor, Element, Error as TransportError,
    ErrorKind as TransportErrorKind, Export, ExportOptions, Failure, Grant, Health, Key, Layout,
    Link, LinkChoice, LinkReport, Location, Node, NodeBuilder, Notice, Operation, Pages,
    PairedBuffer, Peer, Piece, Pool, Publication, RdmaConfig, Remote, Secret, Tensor, Version,
    View,
};
#[cfg(feature = "cuda")]
pub use tensor_transport::{Gpu, gpu_direct};
pub use {cm_endpoint, gradient_sync, mr_registry, tensor_transport, verbs_core};

#[cfg(doctest)]
mod manual;

/// Joins the job that the launcher's variables describe, with the `TENSORVERBS_` settings.
///
/// # Errors
/// As [`Group::from_env`].
pub fn join_from_env() -> Result<Group> {
    Group::from_env()
}
