//! The crate's behaviour, through its public interface.

mod adopt;
mod growth;
mod hooks;
mod lookup;
mod loopback;
mod names;
mod placement;
mod pool;
mod pool_model;
mod rdma;
mod region;
#[path = "../../../verbs-core/tests/device/simulation.rs"]
mod simulation;
mod support;
