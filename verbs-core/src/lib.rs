//! Thin safe wrappers over libibverbs, loaded at run time.
//!
//! A program that uses this crate builds with only Rust installed and starts on a host without
//! RDMA, where [`devices`] returns [`Error::Unavailable`] with the reason.
//!
//! Every object keeps its parents alive, so they can be dropped in any order. There are two ways to
//! post work:
//!
//! - [`BufferedQueuePair`] is safe. It takes a [`RegisteredBuffer`] by value and gives it back with
//!   the completion.
//! - [`QueuePair::post_send`] and [`QueuePair::post_receive`] are `unsafe`, allocate nothing and
//!   take chains of requests, for callers that track buffer ownership themselves.
//!
//! ```no_run
//! use verbs_core::{BufferedQueuePair, Capacity, Context};
//!
//! let context = Context::open("mlx5_0")?;
//! let domain = context.create_protection_domain()?;
//! let queue_pair: BufferedQueuePair = BufferedQueuePair::new(&domain, Capacity::new(16, 16))?;
//! let buffer = domain.register(vec![0; 4096])?;
//! # Ok::<(), verbs_core::Error>(())
//! ```

mod async_event;
mod buffer;
mod completion;
mod completion_channel;
mod completion_queue;
mod context;
mod device;
mod error;
mod fork;
mod gid;
mod memory_region;
mod port;
mod protection_domain;
mod queue_pair;
pub mod raw;
#[cfg(feature = "simulated-nic")]
pub mod simulated;

#[cfg(all(doctest, feature = "simulated-nic"))]
#[doc = include_str!("../README.md")]
struct Readme;

pub use async_event::{AsyncEvent, AsyncEvents};
pub use buffer::{ExposedBuffer, RegisteredBuffer};
pub use completion::{Completed, CompletionError, CompletionStatus, Opcode, WorkCompletion};
pub use completion_channel::CompletionChannel;
pub use completion_queue::{CompletionQueue, CompletionQueueId};
pub use context::{Context, DeviceAttributes};
pub use device::{Device, TransportType, devices};
pub use error::{Error, Result, Unavailable};
pub use fork::{ForkStatus, fork_status};
pub use gid::{Gid, GidEntry, GidType};
pub use memory_region::{AccessFlags, MemoryRegion, RemoteAddress};
pub use port::{LinkLayer, Mtu, PortAttributes, PortState};
pub use protection_domain::ProtectionDomain;
pub use queue_pair::{
    BufferedQueuePair, Capacity, ConnectParams, Finished, PostError, QueuePair, QueuePairAddress,
    QueuePairState, ReceiveRequest, Refused, RequestId, Segment, SendRequest,
};
