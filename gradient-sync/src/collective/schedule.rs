//! What one rank does in a collective, as plain data.
//!
//! A schedule reads as a sequential program: an action sees the effects of the actions before it. The
//! executor lets a transfer go on beside later actions that do not touch its bytes. Between ranks,
//! only the schedule orders things, so it must not overwrite bytes that another rank may yet read.

use std::ops::Range;

/// The most [fetches](Action::Fetch) from one buffer that may await their reduction. Four chunks are
/// 2 MiB, which covers 400 Gb/s for 40 µs.
pub(super) const DEPTH: usize = 4;

pub(super) trait Schedule: Sync {
    /// The bytes of [`BufferId::Scratch`].
    fn scratch_len(&self) -> usize {
        0
    }

    /// The actions up to the [check](Action::Check), and those that attach.
    fn setup(&self, round: &mut Round);

    fn rounds(&self) -> usize;

    /// The thread attends to its connections between two rounds, so each should be about a chunk.
    fn round(&self, index: usize, round: &mut Round);
}

/// The numbers are the tags of the messages about each.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum BufferId {
    /// In a call that works in place, it lies in the output.
    Input = 1,
    Output,
    Scratch,
}

/// Bytes of a rank's buffer. Another rank's count from the start of what it has exposed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Slice {
    pub rank: usize,
    pub buffer: BufferId,
    pub start: usize,
    pub len: usize,
}

impl BufferId {
    pub fn of(self, rank: usize, bytes: Range<usize>) -> Slice {
        Slice {
            rank,
            buffer: self,
            start: bytes.start,
            len: bytes.len(),
        }
    }
}

impl Slice {
    /// The same bytes of another rank's buffer.
    pub fn on(self, rank: usize) -> Self {
        Self { rank, ..self }
    }
}

#[derive(Clone, Debug)]
pub(super) enum Action {
    /// Opens a slice to a rank until the call ends, and for writing too if true. This rank must
    /// then not use what it receives there.
    Expose(Slice, usize, bool),
    /// The consistency check. It also fails unless the ranks' checksums add up to 0.
    Check(Option<u64>),
    /// Takes what a rank has exposed. No fetch from it is longer than so many bytes.
    Attach(usize, BufferId, usize),
    /// The bytes travel in messages unless their buffer is exposed to the receiver. They are then
    /// written if the receiver allows it, and otherwise it is told that it may read them. What a
    /// rank sends another from one buffer is a stream, which the two may cut differently.
    Send {
        from: Slice,
        to: Slice,
    },
    Recv {
        from: Slice,
        to: Slice,
    },
    /// Reads exposed bytes that have been ready since the call began, and so need no send.
    Read {
        from: Slice,
        to: Slice,
    },
    /// Names such bytes as a coming source, so that they are on their way if they are not mapped.
    Fetch(Slice),
    Copy {
        from: Slice,
        to: Slice,
    },
    Reduce(Reduce),
    /// An empty message to this rank, and the wait for one from it.
    Signal(usize),
    Await(usize),
}

impl Action {
    /// The rank that an action of the setup needs a connection to.
    pub fn peer(&self) -> Option<usize> {
        match *self {
            Self::Expose(_, rank, _) | Self::Attach(rank, ..) => Some(rank),
            Self::Send { to, .. } => Some(to.rank),
            _ => None,
        }
    }
}

/// One pass from many sources to many targets.
#[derive(Clone, Debug)]
pub(super) struct Reduce {
    /// Which elements of the whole these are.
    pub elements: Range<usize>,
    pub takes: Values,
    pub gives: Values,
    /// Indices of [`Round::slices`]. Sources combine in their order. The first target is this
    /// rank's, and each other one stands for a send of that.
    pub sources: Range<usize>,
    pub targets: Range<usize>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Values {
    /// Ranks' inputs, or the result.
    Final,
    /// Those of some ranks combined, and not yet rounded.
    Partial,
}

/// Actions in order. The executor reuses one, so that no round allocates.
#[derive(Default)]
pub(super) struct Round {
    pub actions: Vec<Action>,
    pub slices: Vec<Slice>,
}

impl Round {
    pub fn clear(&mut self) {
        self.actions.clear();
        self.slices.clear();
    }

    /// Whether the action after this send continues its stream.
    pub fn has_sequel(&self, position: usize) -> bool {
        let stream = |position: usize| match self.actions.get(position)? {
            Action::Send { from, to } => Some((from.buffer, to.rank)),
            _ => None,
        };
        stream(position) == stream(position + 1)
    }

    pub fn push(&mut self, action: Action) {
        self.actions.push(action);
    }

    pub fn expose(&mut self, slice: Slice, to: usize, is_writable: bool) {
        self.push(Action::Expose(slice, to, is_writable));
    }

    pub fn check(&mut self) {
        self.push(Action::Check(None));
    }

    pub fn attach(&mut self, from: usize, buffer: BufferId, fetch_len: usize) {
        self.push(Action::Attach(from, buffer, fetch_len));
    }

    /// Sends to the same place on `rank`.
    pub fn send(&mut self, from: Slice, rank: usize) {
        let to = from.on(rank);
        self.actions
            .extend((from.len > 0).then_some(Action::Send { from, to }));
    }

    pub fn recv(&mut self, from: Slice, to: Slice) {
        self.actions
            .extend((to.len > 0).then_some(Action::Recv { from, to }));
    }

    pub fn copy(&mut self, from: Slice, to: Slice) {
        self.actions
            .extend((to.len > 0).then_some(Action::Copy { from, to }));
    }

    pub fn reduce(
        &mut self,
        elements: Range<usize>,
        (takes, sources): (Values, impl IntoIterator<Item = Slice>),
        (gives, targets): (Values, impl IntoIterator<Item = Slice>),
    ) {
        if elements.is_empty() {
            return;
        }
        let start = self.slices.len();
        self.slices.extend(sources);
        let middle = self.slices.len();
        self.slices.extend(targets);
        self.push(Action::Reduce(Reduce {
            elements,
            takes,
            gives,
            sources: start..middle,
            targets: middle..self.slices.len(),
        }));
    }
}
