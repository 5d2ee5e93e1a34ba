#![doc = include_str!("../README.md")]

mod affinity;
mod copies;
mod device;
mod driver;
mod error;
mod foreign;
mod gpu;
mod ipc;
pub mod kernels;
mod memory;
pub mod ordered;
mod pin;
mod probe;
mod queue;
mod reach;
mod route;
mod sharing;
mod stream;

pub use affinity::{Distance, Nic, nics_near};
pub use error::{Error, Result};
pub use gpu::Gpu;
pub use route::{Path, Route};
pub use stream::{Event, Stream};
pub use {mr_registry, verbs_core};
