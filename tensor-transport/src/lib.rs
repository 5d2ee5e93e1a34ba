#![doc = include_str!("../README.md")]
#![cfg_attr(docsrs, feature(doc_cfg))]

pub mod communicator;
mod driver;
mod engine;
mod error;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod idle;
mod inspection;
pub mod interrupt;
mod journal;
mod key;
pub mod limits;
mod node;
mod one_sided;
mod operation;
mod peer;
pub mod status;
mod tensor;
mod waker;
pub mod weights;

pub use cm_endpoint::{
    Config, Error as ConnectionError, Incarnation, Link, LinkChoice, Piece, RdmaConfig, Secret,
};
pub use engine::LinkReport;
pub use error::{Error, ErrorKind, Failure, Result};
#[cfg(feature = "cuda")]
pub use gpu_direct::{self, Gpu};
pub use key::Key;
pub use mr_registry::{Buffer, DeviceId, Fence, Location, Pool};
#[cfg(feature = "ndarray")]
pub use ndarray;
pub use node::{Health, Node, NodeBuilder, Notice};
pub use one_sided::{
    Arrival, Batch, Descriptor, Export, ExportOptions, Grant, Pages, PairedBuffer, Publication,
    Remote, Version,
};
pub use operation::Operation;
pub use peer::Peer;
pub use tensor::{DType, Element, Layout, Tensor, View};
