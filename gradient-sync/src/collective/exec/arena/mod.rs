//! Collectives through a group's [`Arena`], which need no lease, no message and no lock.
//!
//! Every call of such a group starts with a step there, which is its consistency check. A rank whose
//! buffers are better served by a schedule declines in that step, and then all ranks follow one.

mod copies;
mod reductions;

use std::sync::Arc;

use cm_endpoint::BulkWriter;
use smallvec::SmallVec;
use tensor_transport::Location;
use tensor_transport::communicator::{Arena, Slots};

use zerocopy::{FromBytes, IntoBytes};

use self::copies::Copies;
use self::reductions::{OneShot, Reducer, TwoShot};
use super::{Executor, Operand};
use crate::collective::call::Signatures;
use crate::collective::plan::Work;
use crate::collective::select::{ARENA_RANKS, prefers_mapping, prefers_one_shot};
use crate::collective::{ALIGNMENT, Call, Destination, Plan};
use crate::{Error, Result};

/// A slot starts with the call, and a flag that says whether its rank takes part.
const HEAD: usize = size_of::<Head>();
type Head = [u64; 3];
/// Where its data starts, unless all of that fits before.
const DATA: usize = Arena::FIRST_LINE;
/// The data in a slot, for each rank of the group. Two ranks' slots stay in the second-level cache.
const ROOM_PER_RANK: usize = 32 << 10;
/// The thread attends to its connections after so many steps.
const STEPS_PER_PASS: usize = 16;
/// Each step searches a list from its start, so a longer one is copied to one buffer first.
const LONGEST_LIST: usize = 64;

type List<T> = SmallVec<[T; ARENA_RANKS]>;

/// An executor's use of its group's arena.
pub(super) struct ArenaUser {
    arena: Arc<Arena>,
    /// For calls in which all ranks write, and for those in which one does.
    writers: [BulkWriter; 2],
}

impl ArenaUser {
    pub fn new(arena: Arc<Arena>) -> Self {
        let writers = Default::default();
        Self { arena, writers }
    }
}

/// An algorithm for the arena. Every rank makes the same number of steps.
trait Stepwise: Send {
    /// Where its data starts in a slot.
    fn start(&self) -> usize;

    /// Fills this rank's slot for the step with this index.
    fn write(&mut self, index: usize, slot: &mut [u8], writer: &mut BulkWriter);

    /// What it can do while the others' slots are on their way.
    fn meanwhile(&mut self, _index: usize) {}

    /// It may begin to fill its slot for the next step.
    fn read(&mut self, index: usize, slots: Slots<'_>, next: &mut [u8]) -> Progress;
}

enum Progress {
    Unfinished,
    Finished,
    Declined,
}

impl Progress {
    #[inline]
    fn is_finished(holds: bool) -> Self {
        match holds {
            true => Self::Finished,
            false => Self::Unfinished,
        }
    }
}

/// The consistency check alone.
struct Barrier;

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
fn data_start(len: usize) -> usize {
    if len <= DATA - HEAD { HEAD } else { DATA }
}

/// The bytes of each of so many equal parts of a slot.
#[inline]
fn lane_len(ranks: usize, lanes: usize) -> usize {
    (ROOM_PER_RANK * ranks / lanes) & !(ALIGNMENT - 1)
}

/// Which lane of its slot a rank fills for another. Its own is the last.
#[inline]
fn lane_between(from: usize, to: usize, ranks: usize) -> usize {
    (if to > from { to } else { to + ranks }) - from - 1
}

#[inline]
fn head_in(slot: &[u8]) -> Head {
    Head::read_from_prefix(slot).expect("a slot has a head").0
}

#[cold]
fn expect_same_calls(slots: Slots<'_>, size: usize) -> Result<()> {
    let of = |rank| Signatures::of(Call::from_words(head_in(slots.of(rank))), rank);
    let mut signatures = of(0);
    (1..size).for_each(|rank| signatures.merge(&of(rank)));
    match signatures.conflict() {
        Some([first, second]) => Err(Error::Mismatch { first, second }),
        None => Ok(()),
    }
}

impl Executor {
    /// Makes an arena if the group can have one. It is `None` on a rank that cannot map it.
    pub async fn map_arena(&self) -> Result<Option<Arena>> {
        let slot_len = DATA + ROOM_PER_RANK * self.topology.size;
        Ok(self.communicator.map_arena(slot_len).await?)
    }

    /// Says whether the call has been carried out, which is the same on every rank. It fails on every
    /// rank unless all make the same call. With no algorithm, this rank declines.
    #[inline]
    async fn step_through(
        &mut self,
        call: Call,
        algorithm: Option<&mut dyn Stepwise>,
        has_one_writer: bool,
    ) -> Result<bool> {
        let Some(ArenaUser { arena, writers }) = &mut self.arena else {
            return Ok(false);
        };
        let (mut steps, writer) = (arena.enter()?, &mut writers[usize::from(has_one_writer)]);
        let (rank, size, takes_part) =
            (self.topology.rank, self.topology.size, algorithm.is_some());
        let barrier = &mut Barrier;
        let (algorithm, head) = (algorithm.unwrap_or(barrier), call.to_words(takes_part));
        let mut index = 0;
        loop {
            let (_, slot) = steps.slots();
            algorithm.write(index, slot, writer);
            slot[..HEAD].copy_from_slice(head.as_bytes());
            let is_long = algorithm.start() == DATA;
            (steps.exchange(is_long, || algorithm.meanwhile(index))).await?;
            let (slots, next) = steps.slots();
            if (0..size).any(|it| it != rank && head_in(slots.of(it)) != head) {
                return expect_same_calls(slots, size).map(|()| false);
            }
            match algorithm.read(index, slots, next) {
                Progress::Unfinished => index += 1,
                Progress::Finished => return Ok(takes_part),
                Progress::Declined => return Ok(false),
            }
            if index.is_multiple_of(STEPS_PER_PASS) {
                self.communicator.yield_now().await;
            }
        }
    }

    /// The consistency check of a call that follows a schedule. Says whether the group has an arena.
    pub(super) async fn check_in_arena(&mut self, call: Call) -> Result<bool> {
        self.step_through(call, None, false).await?;
        Ok(self.arena.is_some())
    }

    /// Says whether the call has been carried out, which is the same on every rank.
    #[inline]
    pub(super) async fn run_in_arena(
        &mut self,
        plan: &Plan,
        inputs: &mut [Operand<'_>],
        outputs: &mut [Operand<'_>],
    ) -> Result<bool> {
        if self.arena.is_none() || matches!(plan.work, Work::Abort(_)) {
            return Ok(false);
        }
        let ranks @ (rank, size) = (self.topology.rank, self.topology.size);
        // A rank that works in place has only targets, unless it gets no result.
        let (mut sources, mut targets) = (List::new(), List::new());
        let takes_part = self.suits_arena(plan, inputs, outputs);
        if takes_part && plan.reads_input(rank) {
            for input in inputs {
                sources.push(input.bytes()?);
            }
        }
        if takes_part && plan.writes_output(rank) {
            for output in outputs {
                targets.push(output.bytes_mut()?);
            }
        } else if takes_part && plan.reads_output(rank) {
            for output in outputs {
                sources.push(output.bytes()?);
            }
        }
        let algorithm: Option<&mut dyn Stepwise> = match plan.work {
            _ if !takes_part => None,
            Work::Barrier => Some(&mut Barrier),
            Work::Reduce(reduction, ref shards, destination) => {
                let output = targets.pop().unwrap_or_default();
                let reducer = Reducer::new(reduction, sources.pop(), output, ranks);
                let is_whole = matches!(destination, Destination::Everyone | Destination::Root(_));
                match is_whole && prefers_one_shot(shards.len(), size) {
                    true => Some(&mut OneShot::new(reducer, shards.len(), destination)),
                    false => Some(&mut TwoShot::new(reducer, shards, destination)),
                }
            }
            _ => Some(&mut Copies::new(plan, &sources, &mut targets, ranks)),
        };
        let has_one_writer = matches!(plan.work, Work::Broadcast(..) | Work::Scatter(..));
        (self.step_through(plan.call, algorithm, has_one_writer)).await
    }

    #[inline]
    fn suits_arena(&self, plan: &Plan, inputs: &[Operand<'_>], outputs: &[Operand<'_>]) -> bool {
        let longest_list = match plan.work {
            Work::Refuse(_) => return false,
            Work::Reduce(..) => 1,
            _ => LONGEST_LIST,
        };
        let is_plain = |list: &[Operand<'_>]| {
            list.len() <= longest_list && list.iter().all(|it| it.location() == Location::Host)
        };
        let is_mapped = match if plan.is_in_place { outputs } else { inputs } {
            [source] if prefers_mapping(source.len()) => {
                let rank = self.topology.rank;
                (plan.reads_input(rank) || plan.reads_output(rank))
                    && !source.is_foreign(self.communicator.node())
            }
            _ => false,
        };
        const { assert!(ARENA_RANKS <= Arena::MOST_MEMBERS) };
        is_plain(inputs) && is_plain(outputs) && !is_mapped
    }
}
