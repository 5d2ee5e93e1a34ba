#![doc = include_str!("../README.md")]
#![cfg_attr(docsrs, feature(doc_cfg))]

mod checkpoint;
mod collective;
mod device_slice;
mod disk;
mod error;
mod failure;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod group;
mod join;
mod kernels;
pub mod model;
mod optimizer;
mod reduce_op;
mod server;
#[cfg(feature = "cuda")]
mod stream_group;
mod tensor_file;
#[cfg(test)]
mod tests;
mod tree;

pub use collective::{Call, Parts};
pub use error::{Error, JoinError, Result};
pub use failure::Failure;
pub use group::{Collective, Group, Request};
pub use join::{GroupBuilder, Store};
pub use kernels::instruction_set;
pub use optimizer::{Adam, AdamW, Optimizer, Sgd, Step};
pub use reduce_op::ReduceOp;
pub use server::{
    Gradients, OwnPart, ParameterServer, RawPart, RawShard, RawState, ServerBuilder, StepReport,
    Unmatched, Untrained, Weight, Weights,
};
#[cfg(feature = "cuda")]
pub use stream_group::StreamGroup;
pub use tensor_transport;
