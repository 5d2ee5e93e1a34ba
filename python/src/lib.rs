//! The extension module of the Python package. It converts arguments, results and errors.

#![allow(
    missing_debug_implementations,
    unnameable_types,
    reason = "no Rust code links it"
)]

mod array;
mod blocking;
mod copy;
mod door;
mod error;
mod exit;
mod group;
mod join;
mod log;
mod node;
mod operation;
mod point_to_point;
mod program;
mod retrying;
mod server;
mod short;
mod sigint;
mod status;
mod stream_group;
mod tensor;
mod wakeups;
mod weights;

#[pyo3::pymodule]
mod _native {
    use pyo3::prelude::*;

    #[pymodule_export]
    use crate::{
        array::_carries,
        copy::_copy_part,
        group::Group,
        join::join,
        log::{_dropped_events, _open_log},
        node::{Descriptor, Export, Grant, Node, Peer, Remote, Version},
        operation::Operation,
        program::_run_program,
        server::Server,
        sigint::{_count_interrupts, _interrupts},
        status::{Status, status},
        stream_group::{_wants_streams, StreamGroup},
        tensor::Tensor,
        wakeups::Wakeups,
        weights::{Publisher, Subscriber},
    };

    #[pymodule_init]
    fn init(module: &Bound<'_, PyModule>) -> PyResult<()> {
        crate::blocking::heed_signals();
        crate::exit::register(module)?;
        module.add("__version__", env!("CARGO_PKG_VERSION"))
    }
}
