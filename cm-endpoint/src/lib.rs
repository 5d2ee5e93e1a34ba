#![doc = include_str!("../README.md")]

// The tests that reach inside a device share the helpers of those that do not.
#[cfg(test)]
extern crate self as cm_endpoint;
#[cfg(test)]
#[path = "../tests/connections/support/mod.rs"]
#[allow(unused, reason = "each test binary uses a part")]
mod support;

mod atomic;
pub mod cm;
mod config;
mod connection;
pub mod copy;
mod endpoint;
pub mod environment;
mod error;
mod fair_queue;
mod fork;
mod frame;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod lease;
mod link;
mod piece_list;
mod registration;
mod secret;
mod setup;
mod span;
mod standing;
pub mod suspension;
mod tagged_queue;
mod transfer;
mod vec_pool;

pub use config::{Config, RdmaConfig};
pub use connection::{Connection, ConnectionStats, Event, Refused};
pub use endpoint::{Endpoint, Incarnation, Listener, PeerInfo};
pub use error::{Error, Result};
pub use lease::{Lease, Rights};
pub use link::shm::{Mapping, SealedBytes, Straggler};
pub use link::{Link, LinkChoice, MESSAGE_LIMIT};
pub use registration::{Purpose, Registration};
pub use secret::Secret;
pub use setup::{Channel, Offer, Setup};
pub use span::Span;
pub use transfer::{Outcome, Piece, Transfer};
pub use vec_pool::VecPool;
pub use {mr_registry, verbs_core};
