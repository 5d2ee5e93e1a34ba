//! What a thread may call while another captures a graph in the global mode.

use std::cell::Cell;

use crate::settings::SETTINGS;
use crate::status::{Outcome, Status, require};

const GLOBAL: u32 = 0;
const RELAXED: u32 = 2;

/// CUDA does not list the calls that it refuses. These allocate, free, ask about work or wait.
const REFUSED: &[&str] = &[
    "cuEventQuery",
    "cuEventSynchronize",
    "cuMemAlloc_v2",
    "cuMemFree_v2",
    "cuMemHostRegister_v2",
    "cuMemHostUnregister",
    "cuStreamQuery",
    "cuStreamSynchronize",
];

thread_local! {
    static MODE: Cell<u32> = const { Cell::new(GLOBAL) };
}

pub(crate) fn admit(function: &str) -> Outcome {
    let is_refused = SETTINGS.is_capturing && MODE.get() == GLOBAL && REFUSED.contains(&function);
    require(!is_refused, Status::StreamCaptureUnsupported)
}

entry_points! {
    fn cuThreadExchangeStreamCaptureMode(mode: Option<&mut u32>) {
        let mode = mode.filter(|mode| **mode <= RELAXED).ok_or(Status::InvalidValue)?;
        *mode = MODE.replace(*mode);
        Ok(())
    }
}
