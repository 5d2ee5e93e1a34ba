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
    /// The root, or the number of a parameter server. The upper half is the fingerprint of a
    /// [`Spread`]'s parts, or of the server's learning rates.
    subject: u64,
}

const BARRIER: u8 = 1;
const BROADCAST: u8 = 2;
const ALL_REDUCE: u8 = 3;
const JOIN: u8 = 4;
const SPLIT: u8 = 5;
const ALL_TO_ALL: u8 = 6;

/// The collectives whose ranks all give the same parts.
#[derive(Clone, Copy)]
pub(crate) enum Spread {
    Reduce = 7,
    Gather,
    Scatter,
    ReduceScatter,
    AllGather,
}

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
}

const FIRST_OF_SERVER: u8 = ServerCall::Build as u8;
const SERVER_NAMES: [&str; 7] = [
    "build",
    "step",
    "mark_ready",
    "sum_gradients",
    "hand_out_weights",
    "save",
    "load",
];

const REDUCE: u8 = Spread::Reduce as u8;
const GATHER: u8 = Spread::Gather as u8;
const SCATTER: u8 = Spread::Scatter as u8;
const REDUCE_SCATTER: u8 = Spread::ReduceScatter as u8;
const ALL_GATHER: u8 = Spread::AllGather as u8;

impl Call {
    pub(crate) const BARRIER: Self = Self {
        operation: BARRIER,
        dtype: 0,
        op: 0,
        count: 0,
        subject: 0,
    };

    pub(crate) const JOIN: Self = Self {
        operation: JOIN,
        ..Self::BARRIER
    };

    pub(crate) const SPLIT: Self = Self {
        operation: SPLIT,
        ..Self::BARRIER
    };

    pub(crate) fn broadcast(dtype: DType, count: usize, root: usize) -> Self {
        Self {
            operation: BROADCAST,
            dtype: dtype.code(),
            op: 0,
            count: count as u64,
            subject: root as u64,
        }
    }

    pub(crate) fn all_reduce(dtype: DType, count: usize, op: ReduceOp) -> Self {
        Self {
            operation: ALL_REDUCE,
            dtype: dtype.code(),
            op: op.code(),
            count: count as u64,
            subject: 0,
        }
    }

    pub(crate) fn of_server(kind: ServerCall, server: u32, steps: u64) -> Self {
        Self {
            operation: kind as u8,
            count: steps,
            subject: server.into(),
            ..Self::BARRIER
        }
    }

    pub(crate) fn all_to_all(dtype: DType) -> Self {
        Self {
            operation: ALL_TO_ALL,
            dtype: dtype.code(),
            ..Self::BARRIER
        }
    }

    pub(crate) fn spread(kind: Spread, dtype: DType, count: usize) -> Self {
        Self {
            operation: kind as u8,
            ..Self::broadcast(dtype, count, 0)
        }
    }

    pub(crate) fn with_op(self, op: ReduceOp) -> Self {
        Self {
            op: op.code(),
            ..self
        }
    }

    pub(crate) fn with_root(self, root: usize) -> Self {
        Self {
            subject: self.subject | u64::from(root as u32),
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
        match self.operation {
            BARRIER => "barrier",
            BROADCAST => "broadcast",
            ALL_REDUCE => "all_reduce",
            JOIN => "join",
            SPLIT => "split",
            ALL_TO_ALL => "all_to_all",
            REDUCE => "reduce",
            GATHER => "gather",
            SCATTER => "scatter",
            REDUCE_SCATTER => "reduce_scatter",
            ALL_GATHER => "all_gather",
            other => (SERVER_NAMES.get(other.wrapping_sub(FIRST_OF_SERVER) as usize))
                .unwrap_or(&"an unknown collective"),
        }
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
        if self.operation == ALL_TO_ALL {
            return write!(f, "({dtype})");
        }
        write!(f, "({dtype}[{}]", self.count)?;
        if self.operation >= REDUCE && self.subject >> 32 != 0 {
            write!(f, ", uneven parts with hash {:08x}", self.subject >> 32)?;
        }
        if let Some(op) = ReduceOp::from_code(self.op) {
            write!(f, ", {op}")?;
        }
        match self.operation {
            BROADCAST => write!(f, ", root {})", self.subject),
            REDUCE | GATHER | SCATTER => write!(f, ", root {})", self.subject as u32),
            _ => f.write_str(")"),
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
pub(super) struct Claim {
    codes: [u8; 4],
    rank: U32,
    count: U64,
    subject: U64,
}

impl Claim {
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
pub(super) struct Extremes {
    least: Claim,
    greatest: Claim,
}

impl Extremes {
    pub fn of(call: Call, rank: usize) -> Self {
        let claim = Claim {
            codes: [call.operation, call.dtype, call.op, 0],
            rank: U32::new(rank as u32),
            count: call.count.into(),
            subject: call.subject.into(),
        };
        Self {
            least: claim,
            greatest: claim,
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
            let mut sides = [self.least, self.greatest].map(|claim| (claim.rank(), claim.call()));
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
        let sum = |count| Call::all_reduce(DType::F32, count, ReduceOp::Sum);
        let calls = [sum(8), sum(6), sum(8), sum(6), sum(7)];
        for first in 0..calls.len() {
            let mut extremes = Extremes::of(calls[first], first);
            assert_eq!(extremes.conflict(), None);
            for rank in (0..calls.len()).map(|offset| (first + offset) % calls.len()) {
                extremes.merge(&Extremes::of(calls[rank], rank));
            }
            assert_eq!(extremes.conflict(), Some([(0, sum(8)), (1, sum(6))]));
        }
    }

    #[test]
    fn a_call_shows_all_its_arguments() {
        let shown = [
            Call::BARRIER,
            Call::broadcast(DType::U8, 0, 3),
            Call::all_reduce(DType::BF16, 7, ReduceOp::Max),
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
