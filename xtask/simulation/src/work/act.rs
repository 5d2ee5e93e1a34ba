//! One exchange between two ranks, and what its two sides have in common.

use std::fmt::Display;
use std::sync::OnceLock;
use std::thread::sleep;
use std::time::Duration;

use fastrand::Rng;
use tensor_transport::{Descriptor, Failure, Node, Operation, Peer, Tensor};

use crate::canaries::Memory;
use crate::job::TIMEOUT;
use crate::rank::{Rank, expect_same};
use crate::run::pick;
use crate::{os, verdict};

/// The timeout of both sides, where one is going to give up.
const IMPATIENT: Duration = Duration::from_millis(40);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Send,
    /// More small sends under one key than a link has room for.
    Burst,
    Export,
    Batch,
    /// Writes through a grant, which its owner revokes in their midst.
    Grant,
    Pair,
    Publish,
}

/// What a side does with the handle of an operation.
#[derive(Clone, Copy, Debug)]
pub enum Manner {
    Wait,
    /// It leaves the driving to the background thread.
    Await,
    Cancel(Duration),
    Expire(Duration),
    Drop(Duration),
    /// It aborts the step, which ends the sends and receives of both sides.
    Abort(Duration),
}

#[derive(Debug)]
pub struct Act {
    pub id: usize,
    pub kind: Kind,
    /// The sender or the memory's owner, and the other side. They may be one.
    pub ranks: [usize; 2],
    pub len: usize,
    manners: [Manner; 2],
    uses_heap: [bool; 2],
    delays: [Duration; 2],
    pub descriptor: OnceLock<Descriptor>,
    pub has_begun_to_write: OnceLock<()>,
    has_succeeded: [OnceLock<bool>; 2],
}

impl Act {
    pub fn new(random: &mut Rng, id: usize, size: usize, may_give_up: bool) -> Self {
        use Kind::*;
        let first = random.usize(..size);
        let step = if random.u8(..16) == 0 {
            0
        } else {
            random.usize(1..size)
        };
        let mut moment = || {
            let most = Duration::from_micros(pick(random, [100, 1000, 4000, 20_000]));
            os::up_to(random, most)
        };
        let (delays, moments) = ([moment() / 4, moment() / 4], [moment(), moment()]);
        let manner = |moment| match random.u8(if may_give_up { 0..16 } else { 0..8 }) {
            0..6 => Manner::Wait,
            6..8 => Manner::Await,
            8..12 => Manner::Cancel(moment),
            12..14 => Manner::Expire(moment),
            14 => Manner::Abort(moment),
            _ => Manner::Drop(moment),
        };
        Self {
            id,
            manners: moments.map(manner),
            kind: pick(
                random,
                [
                    Send, Send, Send, Send, Burst, Export, Batch, Grant, Pair, Publish,
                ],
            ),
            ranks: [first, (first + step) % size],
            len: super::any_len(random),
            uses_heap: [random.u8(..3) == 0, random.u8(..3) == 0],
            delays,
            descriptor: OnceLock::new(),
            has_begun_to_write: OnceLock::new(),
            has_succeeded: Default::default(),
        }
    }

    pub fn name(&self) -> String {
        format!("act-{}.", self.id)
    }

    /// Each part of an act has its own.
    pub fn bytes(&self, part: usize, len: usize) -> Vec<u8> {
        let mut bytes = vec![0; len];
        Rng::with_seed((self.id * 1000 + part) as u64).fill(&mut bytes);
        bytes
    }

    fn gives_up(&self) -> bool {
        (self.manners.iter()).any(|it| !matches!(it, Manner::Wait | Manner::Await))
    }

    /// A send ends well only if the receiver has accepted it.
    pub fn audit(&self) {
        let outcomes = self.has_succeeded.each_ref().map(|it| it.get().copied());
        let is_heard = !matches!(self.manners[1], Manner::Drop(_));
        if self.kind == Kind::Send && is_heard && outcomes == [Some(true), Some(false)] {
            verdict::fail(format_args!("{} was sent and never received", self.name()));
        }
    }
}

pub struct Side<'a> {
    pub act: &'a Act,
    pub rank: &'a Rank,
    pub node: Node,
    pub peer: Peer,
    pub manner: Manner,
    pub uses_heap: bool,
    end: usize,
}

impl<'a> Side<'a> {
    pub fn new(act: &'a Act, end: usize, rank: &'a Rank, node: &Node, peer: Peer) -> Self {
        let side = Self {
            act,
            rank,
            node: match act.manners[end] {
                Manner::Expire(timeout) => node.with_timeout(timeout),
                _ if act.gives_up() => node.with_timeout(IMPATIENT),
                // These wait for good for a peer that has failed and stays.
                _ if matches!(act.kind, Kind::Pair | Kind::Publish) => node.with_timeout(TIMEOUT),
                _ => node.with_idle_timeout(rank.patience(TIMEOUT)),
            },
            peer,
            manner: act.manners[end],
            uses_heap: act.uses_heap[end],
            end,
        };
        side.dawdle();
        side
    }

    pub fn dawdle(&self) {
        sleep(self.act.delays[self.end]);
    }

    pub fn conclude(&self, has_succeeded: bool) {
        self.act.has_succeeded[self.end].get_or_init(|| has_succeeded);
    }

    pub fn is_excused(&self) -> bool {
        self.act.gives_up() || self.rank.job.is_disturbed()
    }

    pub fn judge<T>(&self, result: Result<T, impl Display>) -> Option<T> {
        self.rank.judge(result, self.act.gives_up())
    }

    pub fn timed<T>(&self, call: impl FnOnce() -> T) -> T {
        self.rank.timed(self.act.name(), self.node.timeout(), call)
    }

    pub fn tensor(&self, bytes: &[u8]) -> Option<Tensor> {
        self.judge(self.node.tensor_from(bytes, [bytes.len()]))
    }

    pub fn zeros(&self) -> Option<Tensor> {
        self.judge(self.node.zeros::<u8>([self.act.len]))
    }

    pub fn expect(&self, actual: &[u8], part: usize) {
        expect_same(self.act.name(), actual, &self.act.bytes(part, self.act.len));
    }

    /// Ends the operation in this side's manner. A handle that is dropped has no result.
    pub fn end<T>(&self, operation: Operation<T>) -> Option<Result<T, Failure>> {
        if let Manner::Cancel(moment) | Manner::Drop(moment) | Manner::Abort(moment) = self.manner {
            sleep(moment);
        }
        self.timed(|| match self.manner {
            Manner::Wait | Manner::Expire(_) => Some(operation.wait()),
            Manner::Await => Some(pollster::block_on(operation)),
            Manner::Cancel(_) => Some(operation.cancel()),
            Manner::Drop(_) => None,
            Manner::Abort(_) => {
                self.node.abort_step(self.act.id as u64, "a change of mind");
                Some(operation.wait())
            }
        })
    }

    pub fn wait<T>(&self, operation: Operation<T>) -> Option<T> {
        self.settle(Some(self.timed(|| operation.wait())))
    }

    /// Judges a result. The memory of a call that failed goes to another use at once.
    pub fn settle<T>(&self, result: Option<Result<T, Failure>>) -> Option<T> {
        let tensor = match result {
            Some(Ok(value)) => return Some(value),
            Some(Err(failure)) => self.judge(Err(&failure)).or(failure.into_tensor()),
            None => None,
        };
        match tensor {
            Some(tensor) => self.rank.canaries.reuse(Memory::Pool(tensor), true),
            None => self.rank.canaries.reuse_any(&self.node, self.act.len),
        }
        None
    }

    pub fn finish<T>(&self, operation: Operation<T>) -> Option<T> {
        self.settle(self.end(operation))
    }

    /// Checks what has come, and overwrites it.
    pub fn consume(&self, tensor: Tensor, part: usize) {
        self.expect(tensor.as_bytes().expect("it is the host's"), part);
        self.recycle(tensor);
    }

    pub fn recycle(&self, tensor: Tensor) {
        self.rank.canaries.reuse(Memory::Pool(tensor), false);
    }

    /// Makes a blocking call on the heap, after which the bytes are those of `part`.
    pub fn on_heap(
        &self,
        mut bytes: Vec<u8>,
        call: impl FnOnce(&mut [u8]) -> tensor_transport::Result<()>,
        part: usize,
    ) -> Option<()> {
        let outcome = self.judge(self.timed(|| call(&mut bytes)));
        if outcome.is_some() {
            self.expect(&bytes, part);
        }
        self.rank
            .canaries
            .reuse(Memory::Heap(bytes), outcome.is_none());
        outcome
    }
}
