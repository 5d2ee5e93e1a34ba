//! The arguments of a collective that every rank must agree on.

use std::fmt;

use tensor_transport::DType;
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use crate::ReduceOp;

/// What a rank asked for. [`Error::Mismatch`](crate::Error::Mismatch) shows two that differ.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Call {
    operation: u8,
    dtype: u8,
    op: u8,
    count: u64,
    /// The root, or the number of a parameter server. The upper half is the fingerprint of
    /// the parts, or of the server's learning rates.
    subject: u64,
}

/// The numbers are those on the wire.
#[derive(Clone, Copy)]
pub(crate) enum CallKind {
    Barrier = 1,
    Broadcast,
    AllReduce,
    Join,
    Split,
    AllToAll,
    Reduce,
    Gather,
    Scatter,
    ReduceScatter,
    AllGather,
    Commit,
    Grow,
}

const NAMES: [&str; 13] = [
    "barrier",
    "broadcast",
    "all_reduce",
    "join",
    "split",
    "all_to_all",
    "reduce",
    "gather",
    "scatter",
    "reduce_scatter",
    "all_gather",
    "the end of a retried call",
    "grow",
];

/// What a parameter server does together with the others. Its count is that of the steps so far.
#[derive(Clone, Copy)]
pub(crate) enum ServerCall {
    Build = 32,
    Step,
    SumEarly,
    SumGradients,
    HandOutWeights,
    Save,
    Load,
    Rebalance,
    Admit,
}

const FIRST_OF_SERVER: u8 = ServerCall::Build as u8;
const SERVER_NAMES: [&str; 9] = [
    "build",
    "step",
    "mark_ready",
    "sum_gradients",
    "hand_out_weights",
    "save",
    "load",
    "rebalance",
    "admit",
];

impl Call {
    pub(crate) const BARRIER: Self = Self::plain(CallKind::Barrier as u8);
    pub(crate) const JOIN: Self = Self::plain(CallKind::Join as u8);
    pub(crate) const SPLIT: Self = Self::plain(CallKind::Split as u8);
    pub(crate) const COMMIT: Self = Self::plain(CallKind::Commit as u8);
    pub(crate) const GROW: Self = Self::plain(CallKind::Grow as u8);

    const fn plain(operation: u8) -> Self {
        Self {
            operation,
            dtype: 0,
            op: 0,
            count: 0,
            subject: 0,
        }
    }

    pub(crate) fn new(kind: CallKind, dtype: DType, count: usize) -> Self {
        Self {
            dtype: dtype.code(),
            count: count as u64,
            ..Self::plain(kind as u8)
        }
    }

    pub(crate) fn of_server(kind: ServerCall, server: u32, steps: u64) -> Self {
        Self {
            count: steps,
            subject: server.into(),
            ..Self::plain(kind as u8)
        }
    }

    /// As it lies in an arena, with a flag, and in the ring of a rank's latest calls.
    #[inline]
    pub(crate) fn to_words(self, flag: bool) -> [u64; 3] {
        let codes = u32::from_le_bytes([self.operation, self.dtype, self.op, flag.into()]);
        [codes.into(), self.count, self.subject]
    }

    pub(crate) fn from_words([codes, count, subject]: [u64; 3]) -> Self {
        let [operation, dtype, op, ..] = codes.to_le_bytes();
        Self {
            operation,
            dtype,
            op,
            count,
            subject,
        }
    }

    fn is(self, kind: CallKind) -> bool {
        self.operation == kind as u8
    }

    pub(crate) fn with_op(self, op: ReduceOp) -> Self {
        Self {
            op: op.code(),
            ..self
        }
    }

    pub(crate) fn with_root(self, root: usize) -> Self {
        Self {
            subject: self.subject | u64::from(u32::try_from(root).unwrap_or(u32::MAX)),
            ..self
        }
    }

    pub(crate) fn with_fingerprint(self, fingerprint: u32) -> Self {
        Self {
            subject: self.subject | u64::from(fingerprint) << 32,
            ..self
        }
    }

    pub(crate) fn name(self) -> &'static str {
        let (names, first) = match self.operation {
            FIRST_OF_SERVER.. => (&SERVER_NAMES[..], FIRST_OF_SERVER),
            _ => (&NAMES[..], CallKind::Barrier as u8),
        };
        let name = names.get(usize::from(self.operation.wrapping_sub(first)));
        name.unwrap_or(&"an unknown collective")
    }
}

impl fmt::Display for Call {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())?;
        if self.operation >= FIRST_OF_SERVER {
            write!(
                f,
                "(server {}, after {} steps",
                self.subject as u32, self.count
            )?;
            return match self.subject >> 32 {
                0 => f.write_str(")"),
                hash => write!(f, ", learning rates and loss scale with hash {hash:08x})"),
            };
        }
        let Some(dtype) = DType::from_code(self.dtype) else {
            return Ok(());
        };
        if self.is(CallKind::AllToAll) {
            return write!(f, "({dtype})");
        }
        write!(f, "({dtype}[{}]", self.count)?;
        if self.subject >> 32 != 0 {
            write!(f, ", uneven parts with hash {:08x}", self.subject >> 32)?;
        }
        if let Some(op) = ReduceOp::from_code(self.op) {
            write!(f, ", {op}")?;
        }
        let rooted = [
            CallKind::Broadcast,
            CallKind::Reduce,
            CallKind::Gather,
            CallKind::Scatter,
        ];
        match rooted.into_iter().any(|kind| self.is(kind)) {
            true => write!(f, ", root {})", self.subject as u32),
            false => f.write_str(")"),
        }
    }
}

impl fmt::Debug for Call {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// A call and the rank that made it, as they travel.
#[derive(Clone, Copy, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub(super) struct Signature {
    codes: [u8; 4],
    rank: U32,
    count: U64,
    subject: U64,
}

impl Signature {
    fn call(&self) -> Call {
        let [operation, dtype, op, _] = self.codes;
        Call {
            operation,
            dtype,
            op,
            count: self.count.get(),
            subject: self.subject.get(),
        }
    }

    fn has_call_of(&self, other: &Self) -> bool {
        (self.codes, self.count, self.subject) == (other.codes, other.count, other.subject)
    }

    fn rank(&self) -> usize {
        self.rank.get() as usize
    }
}

/// The least and the greatest call among some ranks, each with the lowest rank that made it.
///
/// They are equal exactly if all those ranks agree, and the order of merging does not matter.
#[derive(Clone, Copy, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub(super) struct Signatures {
    least: Signature,
    greatest: Signature,
}

impl Signatures {
    pub fn of(call: Call, rank: usize) -> Self {
        let signature = Signature {
            codes: [call.operation, call.dtype, call.op, 0],
            rank: U32::new(rank as u32),
            count: call.count.into(),
            subject: call.subject.into(),
        };
        Self {
            least: signature,
            greatest: signature,
        }
    }

    pub fn agree(&self) -> bool {
        self.least.has_call_of(&self.greatest)
    }

    pub fn merge(&mut self, other: &Self) {
        if self.agree() && other.agree() && self.least.has_call_of(&other.least) {
            self.least.rank = self.least.rank.min(other.least.rank);
            self.greatest = self.least;
            return;
        }
        if (other.least.call(), other.least.rank()) < (self.least.call(), self.least.rank()) {
            self.least = other.least;
        }
        let (theirs, ours) = (other.greatest, self.greatest);
        if (theirs.call(), ours.rank()) > (ours.call(), theirs.rank()) {
            self.greatest = theirs;
        }
    }

    /// Two ranks that disagree, the lower first, with their calls.
    pub fn conflict(&self) -> Option<[(usize, Call); 2]> {
        (!self.agree()).then(|| {
            let mut sides =
                [self.least, self.greatest].map(|signature| (signature.rank(), signature.call()));
            sides.sort();
            sides
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_order_of_merging_names_the_same_two_ranks() {
        let sum = |count| Call::new(CallKind::AllReduce, DType::F32, count).with_op(ReduceOp::Sum);
        let calls = [sum(8), sum(6), sum(8), sum(6), sum(7)];
        for first in 0..calls.len() {
            let mut signatures = Signatures::of(calls[first], first);
            assert_eq!(signatures.conflict(), None);
            for rank in (0..calls.len()).map(|offset| (first + offset) % calls.len()) {
                signatures.merge(&Signatures::of(calls[rank], rank));
            }
            assert_eq!(signatures.conflict(), Some([(0, sum(8)), (1, sum(6))]));
        }
    }

    #[test]
    fn a_call_shows_all_its_arguments() {
        let shown = [
            Call::BARRIER,
            Call::new(CallKind::Broadcast, DType::U8, 0).with_root(3),
            Call::new(CallKind::AllReduce, DType::BF16, 7).with_op(ReduceOp::Max),
            Call::of_server(ServerCall::Load, 1, 32),
        ];
        let expected = [
            "barrier",
            "broadcast(u8[0], root 3)",
            "all_reduce(bf16[7], max)",
            "load(server 1, after 32 steps)",
        ];
        assert_eq!(shown.map(|call| call.to_string()), expected);
    }
}
