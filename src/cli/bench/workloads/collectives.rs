//! The collectives. A reduction is a sum, and the root is rank 0.

use std::time::{Duration, Instant};

use anyhow::Result;

use super::Workload;
use crate::Parts::Even;
use crate::ReduceOp::Sum;
use crate::cli::bench::buffer::{Buffer, Operand, Place};
use crate::cli::bench::data::{Number, Pattern, check};
use crate::{Group, Request};

#[derive(Clone, Copy)]
pub enum Update {
    AllReduce,
    Broadcast,
}

pub struct InPlace<'a, T> {
    group: &'a Group,
    kind: Update,
    pattern: Pattern<T>,
    buffer: Buffer<T>,
}

impl<'a, T: Number> InPlace<'a, T> {
    pub fn new(kind: Update, place: &Place<'a>, count: usize) -> Result<Self> {
        let terms = match kind {
            Update::AllReduce => place.group.size(),
            Update::Broadcast => 1,
        };
        Ok(Self {
            group: place.group,
            kind,
            pattern: Pattern::new(terms)?,
            buffer: place.buffer(count)?,
        })
    }
}

impl<T: Number> Workload for InPlace<'_, T> {
    fn prepare(&mut self, run: usize) -> Result<()> {
        (self.buffer).write(|values| self.pattern.fill(run, self.group.rank(), values))
    }

    fn time(&mut self, _run: usize) -> Result<Duration> {
        let (group, operand) = (self.group, self.buffer.operand());
        let start = Instant::now();
        match (self.kind, operand) {
            (Update::AllReduce, Operand::Slice(values)) => group.all_reduce(values, Sum)?,
            (Update::Broadcast, Operand::Slice(values)) => group.broadcast(values, 0)?,
            (Update::AllReduce, Operand::Tensor(slot)) => {
                slot.0 = Some(group.all_reduce_tensor(slot.take()?, Sum)?);
            }
            (Update::Broadcast, Operand::Tensor(slot)) => {
                slot.0 = Some(group.broadcast_tensor(slot.take()?, 0)?);
            }
        }
        Ok(start.elapsed())
    }

    fn check(&mut self, run: usize) -> Result<()> {
        check(run, self.buffer.read()?, self.pattern.sum(run))
    }
}

#[derive(Clone, Copy)]
pub enum Exchange {
    AllGather,
    ReduceScatter,
    AllToAll,
}

impl Exchange {
    fn request(self) -> Request<'static> {
        match self {
            Self::AllGather => Request::AllGather { parts: Even },
            Self::ReduceScatter => Request::ReduceScatter {
                parts: Even,
                op: Sum,
            },
            Self::AllToAll => Request::AllToAll {
                send_parts: Even,
                receive_parts: Even,
            },
        }
    }
}

pub struct OutOfPlace<'a, T> {
    group: &'a Group,
    kind: Exchange,
    pattern: Pattern<T>,
    /// The elements of one rank's part.
    part: usize,
    input: Buffer<T>,
    output: Buffer<T>,
}

impl<'a, T: Number> OutOfPlace<'a, T> {
    pub fn new(kind: Exchange, place: &Place<'a>, count: usize) -> Result<Self> {
        let ranks = place.group.size();
        let part = count / ranks;
        let (inputs, outputs, terms) = match kind {
            Exchange::AllGather => (1, ranks, 1),
            Exchange::ReduceScatter => (ranks, 1, ranks),
            Exchange::AllToAll => (ranks, ranks, 1),
        };
        Ok(Self {
            group: place.group,
            kind,
            pattern: Pattern::new(terms)?,
            part,
            input: place.buffer(inputs * part)?,
            output: place.buffer(outputs * part)?,
        })
    }
}

impl<T: Number> Workload for OutOfPlace<'_, T> {
    fn prepare(&mut self, run: usize) -> Result<()> {
        (self.input).write(|values| self.pattern.fill(run, self.group.rank(), values))
    }

    fn time(&mut self, _run: usize) -> Result<Duration> {
        let (group, operands) = (self.group, (self.input.operand(), self.output.operand()));
        let start = Instant::now();
        match operands {
            (Operand::Slice(input), Operand::Slice(output)) => match self.kind {
                Exchange::AllGather => group.all_gather(input, output, Even)?,
                Exchange::ReduceScatter => group.reduce_scatter(input, output, Even, Sum)?,
                Exchange::AllToAll => group.all_to_all(input, Even, output, Even)?,
            },
            (Operand::Tensor(input), Operand::Tensor(output)) => {
                let mut both = group.call(self.kind.request(), input.0.take(), output.0.take())?;
                (output.0, input.0) = (both.pop(), both.pop());
            }
            _ => unreachable!("both buffers are from one place"),
        }
        Ok(start.elapsed())
    }

    fn check(&mut self, run: usize) -> Result<()> {
        let (output, own) = (self.output.read()?, self.group.rank() * self.part);
        let first = match self.kind {
            Exchange::ReduceScatter => {
                let sum = self.pattern.sum(run);
                return check(run, output, |index| sum(own + index));
            }
            Exchange::AllGather => 0,
            Exchange::AllToAll => own,
        };
        for (rank, part) in output.chunks(self.part.max(1)).enumerate() {
            let sent = self.pattern.of_rank(run, rank);
            check(run, part, |index| sent(first + index))?;
        }
        Ok(())
    }
}
