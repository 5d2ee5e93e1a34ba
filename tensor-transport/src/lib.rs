//! Typed tensors between two peers, over RDMA, shared memory or TCP.

mod dtype;

pub use dtype::{DType, Element};
