//! The collectives.
//!
//! A [`Plan`] is a call with its arguments checked. [`select`] picks its algorithm, which is a pure
//! function that yields a [schedule](schedule::Schedule), and the [`Executor`] runs that.

mod algorithms;
mod call;
mod exec;
mod partition;
mod pieces;
mod plan;
mod schedule;
mod select;
mod topology;

pub(crate) use self::algorithms::Destination;
pub use self::call::Call;
pub(crate) use self::call::ServerCall;
#[cfg(feature = "cuda")]
pub(crate) use self::exec::Bucket;
pub(crate) use self::exec::{
    Arithmetic, Backend, ChunkKernel, Executor, Operand, Operands, Read, ReduceOnly, ReduceSpec,
    Sources,
};
pub use self::partition::Parts;
pub(crate) use self::partition::{ALIGNMENT, Partition, bytes_of, chunks, expect_len, hash};
#[cfg(feature = "cuda")]
pub(crate) use self::plan::reduction_of;
pub(crate) use self::plan::{Extent, Plan, Planner};
pub(crate) use self::select::has_arena;
pub(crate) use self::topology::{LinkKinds, NO_HOST, Topology};
