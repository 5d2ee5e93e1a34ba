//! The crate's behaviour, through its public interface.

mod lookup;
mod placement;
mod pool;
mod pool_model;
mod region;
mod support;
