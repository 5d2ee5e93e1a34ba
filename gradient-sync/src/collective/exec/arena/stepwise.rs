//! What the arena's algorithms have in common: their steps, and the layout of a slot.

use cm_endpoint::BulkWriter;
use tensor_transport::communicator::{Arena, Slots};

use crate::collective::ALIGNMENT;

/// A slot starts with the call, and a flag that says whether its rank takes part.
pub(super) const HEAD: usize = size_of::<Head>();
pub(super) type Head = [u64; 3];
/// Where its data starts, unless all of that fits before.
pub(super) const DATA: usize = Arena::FIRST_LINE;
/// The data in a slot, for each rank of the group. Two ranks' slots stay in the second-level cache.
pub(super) const ROOM_PER_RANK: usize = 32 << 10;

/// An algorithm for the arena. Every rank makes the same number of steps.
pub(super) trait Stepwise: Send {
    /// Where its data starts in a slot.
    fn start(&self) -> usize;

    /// Fills this rank's slot for the step with this index.
    fn write(&mut self, index: usize, slot: &mut [u8], writer: &mut BulkWriter);

    /// What it can do while the others' slots are on their way.
    fn meanwhile(&mut self, _index: usize) {}

    /// It may begin to fill its slot for the next step.
    fn read(&mut self, index: usize, slots: Slots<'_>, next: &mut [u8]) -> Progress;
}

pub(super) enum Progress {
    Unfinished,
    Finished,
    Declined,
}

impl Progress {
    #[inline]
    pub fn is_finished(holds: bool) -> Self {
        match holds {
            true => Self::Finished,
            false => Self::Unfinished,
        }
    }
}

/// The consistency check alone.
pub(super) struct Barrier;

impl Stepwise for Barrier {
    fn start(&self) -> usize {
        HEAD
    }

    fn write(&mut self, _: usize, _: &mut [u8], _: &mut BulkWriter) {}

    fn read(&mut self, _: usize, _: Slots<'_>, _: &mut [u8]) -> Progress {
        Progress::Finished
    }
}

/// Where the data starts, if no slot has more than `len` bytes.
#[inline]
pub(super) fn data_start(len: usize) -> usize {
    if len <= DATA - HEAD { HEAD } else { DATA }
}

/// The bytes of each of so many equal parts of a slot.
#[inline]
pub(super) fn lane_len(ranks: usize, lanes: usize) -> usize {
    (ROOM_PER_RANK * ranks / lanes) & !(ALIGNMENT - 1)
}

/// Which lane of its slot a rank fills for another. Its own is the last.
#[inline]
pub(super) fn lane_between(from: usize, to: usize, ranks: usize) -> usize {
    (if to > from { to } else { to + ranks }) - from - 1
}
