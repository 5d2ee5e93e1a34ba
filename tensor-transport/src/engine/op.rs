//! One operation: what it is to do, and what it holds meanwhile.

use std::net::SocketAddr;
use std::ops::Range;
use std::task::Waker;
use std::time::{Duration, Instant};

use cm_endpoint::{Lease, Piece, Span};
use mr_registry::{Location, Pool};
use smallvec::SmallVec;

use super::{Id, Target, Topic};
use crate::idle::IdleTimer;
use crate::tensor::anywhere;
use crate::{Error, ErrorKind, Key, Layout, Peer, Tensor};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Direction {
    Read,
    Write,
}

pub(crate) enum Kind {
    /// The addresses that have not failed yet.
    Connect(Vec<SocketAddr>),
    /// Ends when there is a connection to the peer.
    Reach,
    Ping {
        retried: bool,
    },
    Notify(Vec<u8>),
    Take(Topic),

    /// `charged` is what it counts towards the peer's store of small tensors.
    Send {
        charged: usize,
    },
    /// `sender` is the send that it has met.
    Recv {
        sender: Option<Id>,
    },

    Export {
        writable: bool,
        shared: bool,
        expires: Option<Instant>,
    },
    Fetch {
        target: Target,
        range: Option<Range<usize>>,
    },
    Open(Target),
    Map(Target),
    /// Moves pieces of a window, and then gives its owner the notice.
    Move {
        direction: Direction,
        pieces: SmallVec<[Piece; 1]>,
        notice: Option<Vec<u8>>,
    },

    /// The reader's end of a paired buffer.
    Pair {
        broken: bool,
    },
    PairWrite,

    /// A loan to a member of a communicator.
    Lend,
    /// Ends with a tensor of so many bytes.
    Allocate(usize),
    /// Ends when its memory is registered for a loan to its peer.
    Register {
        writable: bool,
    },
}

/// The bytes that an operation reads or fills.
pub(crate) enum Memory {
    None,
    Owned(Tensor),
    /// The starter keeps it valid until the operation is done.
    Borrowed(Span, Layout),
}

impl Memory {
    pub fn layout(&self) -> Option<&Layout> {
        match self {
            Self::None => None,
            Self::Owned(tensor) => Some(&tensor.layout),
            Self::Borrowed(_, layout) => Some(layout),
        }
    }

    pub fn len(&self) -> usize {
        self.layout().map_or(0, Layout::byte_len)
    }

    pub fn as_ptr(&self) -> *mut u8 {
        match self {
            Self::None => std::ptr::dangling_mut(),
            Self::Owned(tensor) => tensor.as_ptr(),
            Self::Borrowed(span, _) => span.as_ptr(),
        }
    }

    pub fn is_on_device(&self) -> bool {
        matches!(self, Self::Owned(tensor) if tensor.location() != Location::Host)
    }

    pub fn span(&self) -> Span {
        match self {
            Self::None => Span::foreign(self.as_ptr(), 0),
            Self::Owned(tensor) => tensor.storage.span(),
            Self::Borrowed(span, _) => span.clone(),
        }
    }

    pub fn tensor(&mut self) -> Option<&mut Tensor> {
        match self {
            Self::Owned(tensor) => Some(tensor),
            _ => None,
        }
    }

    pub fn into_tensor(self) -> Option<Tensor> {
        match self {
            Self::Owned(tensor) => Some(tensor),
            _ => None,
        }
    }
}

/// What an operation gives besides its memory.
#[derive(Default)]
pub(crate) enum Value {
    #[default]
    None,
    /// Why a ping got no answer.
    Unanswered(ErrorKind),
    Notice(Vec<u8>),
    /// The pair whose buffer the operation's tensor shows.
    Arrival(Id),
    Version(u64),
    Window {
        id: Id,
        layout: Layout,
        writable: bool,
    },
}

pub(crate) struct Op {
    pub name: &'static str,
    pub kind: Kind,
    pub peer: Option<Peer>,
    pub key: Option<Key>,
    pub memory: Memory,
    /// Of the bytes to send, or of those expected.
    pub checksum: Option<u32>,
    /// Why it cannot start.
    pub refusal: Option<ErrorKind>,
    /// Where its tensor is made if it has none, unless that is the node's own pool.
    pub home: Option<Pool>,
    pub started: Instant,
    pub deadline: Option<Instant>,
    /// Unlike the deadline, it counts only time with no progress.
    pub idle: Option<IdleTimer>,
    pub(super) has_advanced: bool,
    pub window: Option<Id>,
    /// The communicator whose call it is a part of.
    pub communicator: Option<u64>,
    pub(super) value: Value,
    pub(super) span: tracing::Span,

    /// The link that it uses or waits for.
    pub(super) via: Option<Id>,
    pub(super) is_fenced: bool,
    /// Whether another thread is allocating or registering its memory.
    pub(super) is_preparing: bool,
    /// Its memory with the registration that was made for it.
    pub(super) registered: Option<Box<Span>>,
    /// Whether a transfer is using its memory.
    pub(super) moving: bool,
    /// A peer's lease that is this operation's to release.
    pub(super) lease: Option<Lease>,
    /// Loans of its memory. Once it has a verdict, only those that a peer may still write.
    pub(super) loans: SmallVec<[Id; 1]>,
    /// Whether an arrival shows its memory to the user.
    pub(super) viewed: bool,

    /// Fixed as soon as it is known. The operation is done when nothing uses its memory either.
    pub(super) verdict: Option<Result<(), ErrorKind>>,
    pub(super) done: bool,
    pub(super) waker: Option<Waker>,
    pub(super) waited: bool,
    /// Its handle has been dropped.
    pub(super) detached: bool,
}

impl Op {
    /// An operation that starts now and may take `timeout`.
    #[inline(always)]
    pub fn new(name: &'static str, kind: Kind, timeout: Option<Duration>) -> Self {
        let started = Instant::now();
        Self {
            name,
            kind,
            peer: None,
            key: None,
            memory: Memory::None,
            checksum: None,
            refusal: None,
            home: None,
            started,
            deadline: timeout.and_then(|timeout| started.checked_add(timeout)),
            idle: None,
            has_advanced: false,
            window: None,
            communicator: None,
            value: Value::None,
            span: tracing::Span::none(),
            via: None,
            is_fenced: false,
            is_preparing: false,
            registered: None,
            moving: false,
            lease: None,
            loans: SmallVec::new(),
            viewed: false,
            verdict: None,
            done: false,
            waker: None,
            waited: false,
            detached: false,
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

    pub fn over(mut self, memory: Memory) -> Self {
        self.memory = memory;
        self
    }

    pub fn check_by(&mut self, checksum: Result<Option<u32>, ErrorKind>) {
        match checksum {
            Ok(checksum) => self.checksum = checksum,
            Err(kind) => self.refusal = Some(kind),
        }
    }

    /// Its memory, for a transfer or a loan.
    #[inline]
    pub(super) fn span(&self) -> Span {
        (self.registered.as_deref().cloned()).unwrap_or_else(|| self.memory.span())
    }

    /// How many bytes it moves.
    pub(super) fn bytes(&self) -> usize {
        match &self.kind {
            Kind::Move { pieces, .. } => {
                let lengths = pieces.iter().map(|piece| piece.byte_len() as usize);
                lengths.fold(0, usize::saturating_add)
            }
            Kind::Allocate(_) | Kind::Register { .. } => 0,
            _ => self.memory.len(),
        }
    }

    pub(super) fn is_ready(&self) -> bool {
        !(self.is_fenced || self.is_preparing)
    }

    /// Whether a link or another thread has memory that it cannot be done without.
    pub(super) fn is_using_memory(&self) -> bool {
        self.moving || self.is_preparing && matches!(self.memory, Memory::Borrowed(..))
    }

    pub(super) fn step(&self) -> Option<u64> {
        self.key.as_ref()?.step
    }

    pub(super) fn route(&self) -> Option<super::Route> {
        Some((self.peer?.incarnation, self.key.clone()?))
    }

    /// Whether it takes data to a peer, and so goes on without its handle and holds up `close`.
    pub(super) fn is_outgoing(&self) -> bool {
        matches!(
            self.kind,
            Kind::Send { .. }
                | Kind::Notify(_)
                | Kind::PairWrite
                | Kind::Move {
                    direction: Direction::Write,
                    ..
                }
        )
    }

    /// Whether the peer's word is all that it needs to succeed.
    pub(super) fn awaits_answer(&self) -> bool {
        match &self.kind {
            Kind::Send { .. } | Kind::Notify(_) | Kind::Ping { .. } => true,
            Kind::Move { notice, .. } => notice.is_some() && !self.moving,
            _ => false,
        }
    }

    /// Whether it writes its memory, or lets a peer do so.
    pub(super) fn fills_memory(&self) -> bool {
        matches!(
            self.kind,
            Kind::Recv { .. }
                | Kind::Fetch { .. }
                | Kind::Pair { .. }
                | Kind::Export { writable: true, .. }
                | Kind::Move {
                    direction: Direction::Read,
                    ..
                }
        )
    }

    pub fn error(&self, kind: ErrorKind) -> Error {
        Error::from(kind)
            .during(self.name)
            .with(self.peer, self.key.clone())
    }
}

/// What is left of an operation that is done.
pub(crate) struct Ending {
    pub result: Result<(), Error>,
    pub peer: Option<Peer>,
    pub key: Option<Key>,
    pub tensor: Option<Tensor>,
    pub value: Value,
    name: &'static str,
    /// Dropping it may run the code of a region's owner, so that waits until the engine is unlocked.
    borrowed: Option<Span>,
    pub registered: Option<Box<Span>>,
    /// What the bytes that arrived are yet to be checked against.
    checksum: Option<u32>,
}

impl Ending {
    pub const NONE: Self = Self {
        result: Ok(()),
        peer: None,
        key: None,
        tensor: None,
        value: Value::None,
        name: "",
        borrowed: None,
        registered: None,
        checksum: None,
    };

    /// Fills in what `op` leaves.
    pub(super) fn take_from(&mut self, op: &mut Op) {
        match op.verdict.take().unwrap_or(Err(ErrorKind::Cancelled)) {
            Ok(()) => self.checksum = op.checksum.filter(|_| op.fills_memory()),
            Err(kind) => self.result = Err(op.error(kind)),
        }
        (self.name, self.peer, self.registered) = (op.name, op.peer, op.registered.take());
        std::mem::swap(&mut self.key, &mut op.key);
        std::mem::swap(&mut self.value, &mut op.value);
        match std::mem::replace(&mut op.memory, Memory::None) {
            Memory::Owned(tensor) => self.tensor = Some(tensor),
            Memory::Borrowed(span, _) => self.borrowed = Some(span),
            Memory::None => {}
        }
    }

    /// Checks what arrived against its checksum, which takes too long to do with the engine locked.
    #[inline]
    pub fn verify(&mut self) {
        let Some(sent) = self.checksum.take() else {
            return;
        };
        let owned = self.tensor.as_ref().map(|tensor| tensor.storage.span());
        let span = owned.or(self.borrowed.take());
        // SAFETY: the operation is done, so nothing else uses its memory, and the starter of a
        // borrowing one has not returned yet.
        let kind = match unsafe { anywhere::checksum(&span.unwrap_or(Memory::None.span())) } {
            Ok(arrived) if arrived == sent => return,
            Ok(arrived) => ErrorKind::Checksum { sent, arrived },
            Err(kind) => kind,
        };
        let error = Error::from(kind).during(self.name);
        self.result = Err(error.with(self.peer, self.key.clone()));
    }
}
