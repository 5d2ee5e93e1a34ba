//! One operation: what it is to do, and what it holds meanwhile.

use std::task::{Poll, Waker};
use std::time::{Duration, Instant};

use cm_endpoint::{Lease, Span};
use smallvec::SmallVec;

use super::{Kind, LocalMemory};
use crate::engine::message::Message;
use crate::engine::resources::Resources;
use crate::engine::{Id, PeerKey};
use crate::idle::IdleTimer;
use crate::tensor::anywhere;
use crate::{Error, ErrorKind, Key, Layout, Peer};

/// What a step of a protocol has made of an operation. If it is ready, the engine ends it so.
pub(crate) type OpPoll = Poll<Result<(), ErrorKind>>;

/// The protocols see what it is to do and what it has of its peer's. Its timers, its phase and the
/// uses of its memory belong to this module.
pub(crate) struct Op {
    pub name: &'static str,
    pub kind: Kind,
    pub peer: Option<Peer>,
    pub key: Option<Key>,
    pub memory: LocalMemory,
    /// Of the bytes to send, or of those expected.
    pub checksum: Option<u32>,

    pub(in crate::engine) id: Id,
    pub(in crate::engine) output: Output,
    /// The connection that it uses or waits for.
    pub(in crate::engine) via: Option<Id>,
    /// A peer's lease that is this operation's to release.
    pub(in crate::engine) lease: Option<Lease>,

    pub(super) phase: Phase,
    pub(super) handle: Handle,
    pub(super) timers: Timers,
    pub(super) memory_use: MemoryUse,
    /// Of its memory. Once it has ended, only those that a peer may still write.
    pub(super) exposures: SmallVec<[Id; 1]>,
    /// Its memory with the registration that was made for it.
    pub(super) registered: Option<Box<Span>>,
    pub(super) span: tracing::Span,
}

pub(super) enum Phase {
    Running,
    /// Its result is fixed, and something still uses its memory.
    Ended(Result<(), ErrorKind>),
    Done(Result<(), ErrorKind>),
}

pub(super) enum Handle {
    Held {
        waker: Option<Waker>,
        /// Whether a thread has blocked on it.
        is_waited_for: bool,
    },
    Dropped,
}

pub(crate) struct Timers {
    pub(super) started: Instant,
    pub(super) deadline: Option<Instant>,
    /// Unlike the deadline, it counts only time with no progress.
    pub(super) idle: Option<IdleTimer>,
    /// Since the idle timer's last tick.
    pub(super) has_advanced: bool,
}

impl Timers {
    /// From now, it may take `timeout`, and may go without progress for `idle_timeout`.
    #[inline(always)]
    pub fn start(timeout: Option<Duration>, idle_timeout: Option<Duration>) -> Self {
        let started = Instant::now();
        Self {
            started,
            deadline: timeout.and_then(|timeout| started.checked_add(timeout)),
            idle: idle_timeout.and_then(|timeout| IdleTimer::start(timeout, started)),
            has_advanced: false,
        }
    }
}

/// What this node is doing with an operation's memory.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum MemoryUse {
    Idle,
    /// Another thread is allocating or registering it.
    Preparing,
    Transferring,
}

/// What an operation gives besides its memory.
#[derive(Default)]
pub(crate) enum Output {
    #[default]
    None,
    /// Why a ping got no answer.
    Unanswered(ErrorKind),
    Notice(Vec<u8>),
    /// The pair whose buffer the operation's tensor shows.
    Arrival(Id),
    Version(u64),
    /// With its layout, and whether it may be written.
    Window(Id, Layout, bool),
}

impl Op {
    /// An operation that starts now and may take `timeout`.
    #[inline(always)]
    pub fn new(name: &'static str, kind: Kind, timeout: Option<Duration>) -> Self {
        Self::timed(name, kind, Timers::start(timeout, None))
    }

    /// It calls nothing, so the compiler can write it straight to where it stays.
    #[inline(always)]
    pub fn timed(name: &'static str, kind: Kind, timers: Timers) -> Self {
        Self {
            name,
            kind,
            peer: None,
            key: None,
            memory: LocalMemory::Unallocated(None),
            checksum: None,
            id: Id::NONE,
            output: Output::None,
            via: None,
            lease: None,
            phase: Phase::Running,
            handle: Handle::Held {
                waker: None,
                is_waited_for: false,
            },
            timers,
            memory_use: MemoryUse::Idle,
            exposures: SmallVec::new(),
            registered: None,
            span: tracing::Span::none(),
        }
    }

    pub fn with(mut self, peer: Peer) -> Self {
        self.peer = Some(peer);
        self
    }

    pub fn keyed(mut self, key: Key) -> Self {
        self.key = Some(key);
        self
    }

    pub fn over(mut self, memory: LocalMemory) -> Self {
        self.memory = memory;
        self
    }

    /// As the three above, for a new one that is in its place. By value, each would be copied thrice.
    #[inline(always)]
    pub fn take_in(&mut self, peer: Peer, key: &mut Option<Key>, memory: &mut LocalMemory) {
        self.peer = Some(peer);
        std::mem::swap(&mut self.key, key);
        std::mem::swap(&mut self.memory, memory);
    }

    /// An error fails the operation before it starts.
    #[inline]
    pub fn check_by(&mut self, checksum: Result<Option<u32>, ErrorKind>) {
        match checksum {
            Ok(checksum) => self.checksum = checksum,
            Err(kind) => self.fix_result(Err(kind)),
        }
    }

    /// Gives it its result and stops nothing: it has not started, or will end by itself.
    #[inline]
    pub fn fix_result(&mut self, result: Result<(), ErrorKind>) {
        (self.phase, self.timers.idle) = (Phase::Ended(result), None);
    }

    #[inline]
    pub fn is_running(&self) -> bool {
        matches!(self.phase, Phase::Running)
    }

    #[inline]
    pub fn is_done(&self) -> bool {
        matches!(self.phase, Phase::Done(_))
    }

    pub fn result(&self) -> Option<&Result<(), ErrorKind>> {
        match &self.phase {
            Phase::Running => None,
            Phase::Ended(result) | Phase::Done(result) => Some(result),
        }
    }

    pub fn is_waited_for(&self) -> bool {
        matches!(self.handle, Handle::Held { is_waited_for, .. } if is_waited_for)
    }

    pub fn step(&self) -> Option<u64> {
        self.key.as_ref()?.step
    }

    pub fn peer_key(&self) -> Option<PeerKey> {
        Some((self.peer?.incarnation, self.key.clone()?))
    }

    /// Sends a message to its peer, if that is connected.
    pub fn tell_peer(&self, message: &Message<'_>, payload: &[u8], res: &mut Resources) {
        if let Some(via) = self.via {
            res.links.send(via, message, payload);
        }
    }

    #[cold]
    pub fn error(&self, kind: ErrorKind) -> Error {
        (Error::from(kind).during(self.name)).with(self.peer, self.key.clone())
    }
}

/// What is left of an operation that is done.
pub(crate) struct Completion {
    pub result: Result<(), Error>,
    pub peer: Option<Peer>,
    pub key: Option<Key>,
    /// Dropping it may run the code of a region's owner, so that waits until the engine is unlocked.
    pub memory: LocalMemory,
    pub output: Output,
    name: &'static str,
    pub registered: Option<Box<Span>>,
    /// What the bytes that arrived are yet to be checked against.
    checksum: Option<u32>,
}

impl Completion {
    /// A constant would be copied whole, where this sets only a few words.
    #[inline(always)]
    pub fn empty() -> Self {
        Self {
            result: Ok(()),
            peer: None,
            key: None,
            memory: LocalMemory::Unallocated(None),
            output: Output::None,
            name: "",
            registered: None,
            checksum: None,
        }
    }

    /// Fills in what `op` leaves.
    pub(super) fn take_from(&mut self, op: &mut Op, res: &Resources) {
        match op.result().unwrap_or(&Err(ErrorKind::Cancelled)) {
            Ok(()) => self.checksum = op.checksum.filter(|_| op.kind.fills_memory()),
            Err(kind) => self.result = Err(res.links.with_rank(op.error(kind.clone()))),
        }
        (self.name, self.peer, self.registered) = (op.name, op.peer, op.registered.take());
        self.key = op.key.take();
        if !matches!(op.output, Output::None) {
            self.output = std::mem::take(&mut op.output);
        }
        std::mem::swap(&mut self.memory, &mut op.memory);
    }

    /// Checks what arrived against its checksum, which takes too long to do with the engine locked.
    #[inline]
    pub fn verify(&mut self) {
        let Some(sent) = self.checksum.take() else {
            return;
        };
        // SAFETY: the operation is done, so nothing else uses its memory, and the starter of a
        // borrowing one has not returned yet.
        let kind = match unsafe { anywhere::checksum(&self.memory.span()) } {
            Ok(arrived) if arrived == sent => return,
            Ok(arrived) => ErrorKind::Checksum { sent, arrived },
            Err(kind) => kind,
        };
        let error = Error::from(kind).during(self.name);
        self.result = Err(error.with(self.peer, self.key.clone()));
    }
}
