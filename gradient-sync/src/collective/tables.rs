//! What a pipeline keeps track of.

use std::collections::VecDeque;
use std::ops::Range;

use crate::channel::{Communicator, Exposed, Transfer, Window};
use crate::{Error, Result};

#[derive(Default)]
pub(super) struct Tables {
    /// Reads of inputs, oldest first.
    pub fetches: VecDeque<Transfer>,
    /// Writes and pulls of results, oldest first.
    pub deliveries: VecDeque<Transfer>,
    /// Starting with the next rank, so that the ranks do not all turn to the same one at once.
    pub partners: Vec<Partner>,
    /// In the same order, those of the outputs first.
    pub loans: Vec<Exposed>,
    pub pointers: Pointers,
}

impl Tables {
    /// Ends the transfers and then the leases, and keeps the tables' capacity.
    pub fn emptied(self) -> Tables {
        Tables {
            fetches: emptied(self.fetches.into()).into(),
            deliveries: emptied(self.deliveries.into()).into(),
            partners: emptied(self.partners),
            loans: emptied(self.loans),
            pointers: self.pointers,
        }
    }
}

/// Changes the lifetime in an element type. Collecting reuses the allocation, as the layouts match.
pub(super) fn emptied<T, U>(items: Vec<T>) -> Vec<U> {
    items.into_iter().filter_map(|_| None).collect()
}

#[derive(Default)]
pub(super) struct Pointers {
    pub sources: Vec<*const u8>,
    pub targets: Vec<*mut u8>,
}

// SAFETY: the lists are filled anew before each use, so they carry no pointer between threads.
unsafe impl Send for Pointers {}

/// Another rank, and its operands.
pub(super) struct Partner {
    pub rank: usize,
    pub output: Window,
    /// Unless the output is the input too.
    pub apart: Option<Window>,
    pub input: Input,
    pub delivery: Delivery,
    /// The bytes of its shard that this rank has yet to pull.
    pub unpulled: Range<usize>,
}

/// How this rank gets at a partner's input.
#[derive(Clone, Copy)]
pub(super) enum Input {
    Unused,
    Mapped,
    /// By transfers into this row of the scratch memory.
    Staged(usize),
    /// By transfers into the result, which it is.
    Adopted,
}

/// How a partner gets this rank's shard of the result.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Delivery {
    Unused,
    /// The stage stores it there, in the same pass.
    Stored,
    Written,
    /// It is told, and reads for itself.
    Announced,
}

impl Partner {
    pub fn source(&self) -> &Window {
        self.apart.as_ref().unwrap_or(&self.output)
    }
}

pub(super) fn address(memory: &Window, offset: usize) -> *mut u8 {
    let mapping = memory.mapping().expect("only mapped memory is addressed");
    mapping.as_ptr().wrapping_add(offset)
}

/// Takes a lease, which must have `len` bytes.
pub(super) async fn borrow(
    communicator: &Communicator,
    rank: usize,
    tag: u64,
    len: usize,
) -> Result<Window> {
    let memory = communicator.attach(rank, tag).await?;
    match memory.lease().len() == len {
        true => Ok(memory),
        false => Err(Error::Garbled { rank }),
    }
}
