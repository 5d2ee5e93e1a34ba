//! Collectives and a sharded parameter server.

mod kernels;
mod optimizer;
mod reduce_op;
mod tree;

pub use optimizer::{AdamW, Optimizer, Sgd};
pub use reduce_op::ReduceOp;
