//! Asynchronous copies and fills.

use std::ptr;

use crate::modules::Launch;
use crate::state::{State, current};
use crate::status::{Status, require};

/// What a stream does. The addresses are those where the double reaches the memory.
pub(crate) enum Work {
    Copy { from: usize, to: usize, len: usize },
    Fill { to: usize, byte: u8, len: usize },
    Launch(Launch),
}

impl Work {
    pub(crate) fn run(self, state: &mut State) {
        let pointer = ptr::with_exposed_provenance_mut::<u8>;
        // SAFETY: the ranges were checked when the work was queued, and freeing, closing or unpinning
        // memory first waits for all work.
        unsafe {
            match self {
                Self::Copy { from, to, len } => pointer(to).copy_from(pointer(from), len),
                Self::Fill { to, byte, len } => pointer(to).write_bytes(byte, len),
                Self::Launch(launch) => launch.run(state),
            }
        }
    }
}

entry_points! {
    fn cuMemcpyHtoDAsync_v2(to: usize, from: usize, len: usize, stream: usize) {
        let (mut state, device) = current()?;
        state.pinned_for(device, from, len)?;
        let to = state.on_device(device, to, len)?;
        state.enqueue(device, stream, Work::Copy { from, to, len })
    }

    fn cuMemcpyDtoHAsync_v2(to: usize, from: usize, len: usize, stream: usize) {
        let (mut state, device) = current()?;
        state.pinned_for(device, to, len)?;
        let from = state.on_device(device, from, len)?;
        state.enqueue(device, stream, Work::Copy { from, to, len })
    }

    fn cuMemcpyAsync(to: usize, from: usize, len: usize, stream: usize) {
        let (mut state, device) = current()?;
        require(from.abs_diff(to) >= len, Status::InvalidValue)?;
        let reach = |start| match state.allocation(start, len) {
            // The driver would go through the host, slowly.
            Ok(it) if it.device != device && !state.has_peer_access[device] => Err(Status::InvalidContext),
            Ok(allocation) => state.on_device(allocation.device, start, len),
            Err(_) => state.pinned_for(device, start, len).map(|_| start),
        };
        let work = Work::Copy { from: reach(from)?, to: reach(to)?, len };
        state.enqueue(device, stream, work)
    }

    fn cuMemsetD8Async(to: usize, byte: u8, len: usize, stream: usize) {
        let (mut state, device) = current()?;
        let to = state.on_device(device, to, len)?;
        state.enqueue(device, stream, Work::Fill { to, byte, len })
    }
}
