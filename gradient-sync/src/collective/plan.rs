//! A call of the public API with its arguments checked, whether it blocks or not.

use tensor_transport::{DType, ErrorKind};

use super::parts::expect_len;
use super::{Call, Division, Operand, Parts, Spread, Workspace, reduction_of};
use crate::channel::Communicator;
use crate::kernels::Reduction;
use crate::{Error, ReduceOp, Result};

/// The dtype and the number of elements of a buffer.
pub(crate) type Extent = (DType, usize);

pub(crate) struct Plan {
    pub call: Call,
    /// Arguments may be wrong on this rank alone, so their error ends the group for every rank.
    work: Result<Work>,
}

enum Work {
    Barrier,
    Broadcast(usize),
    AllReduce(DType, ReduceOp),
    Reduce(Reduction, usize),
    ReduceScatter(Reduction, Division),
    ReduceScatterInPlace(Reduction, Division),
    Gather(Division, Option<usize>),
    AllGatherInPlace(Division),
    Scatter(Division, usize),
    /// What is sent, and what is expected.
    AllToAll([Division; 2]),
}

/// Makes one rank's plans.
#[derive(Clone, Copy)]
pub(crate) struct Planner {
    pub rank: usize,
    pub size: usize,
}

impl Plan {
    pub const BARRIER: Self = Self {
        call: Call::BARRIER,
        work: Ok(Work::Barrier),
    };

    pub fn broadcast((dtype, count): Extent, root: usize) -> Self {
        Self {
            call: Call::broadcast(dtype, count, root),
            work: Ok(Work::Broadcast(root)),
        }
    }

    pub fn all_reduce((dtype, count): Extent, op: ReduceOp) -> Self {
        Self {
            call: Call::all_reduce(dtype, count, op),
            work: Ok(Work::AllReduce(dtype, op)),
        }
    }

    /// The form of a reduce-scatter or an all-gather whose part lies in its whole.
    pub fn in_place(self) -> Self {
        let work = self.work.map(|work| match work {
            Work::ReduceScatter(reduction, parts) => Work::ReduceScatterInPlace(reduction, parts),
            Work::Gather(parts, None) => Work::AllGatherInPlace(parts),
            other => other,
        });
        Self { work, ..self }
    }

    /// Refuses a list whose tensors differ in dtype.
    #[inline]
    pub fn expecting(mut self, dtype: DType, mut actual: impl Iterator<Item = DType>) -> Self {
        if let Err(error) = actual.try_for_each(|actual| expect_dtype(dtype, actual)) {
            self.work = Err(error);
        }
        self
    }

    /// Whether the output is the input too.
    pub(super) fn is_in_place(&self) -> bool {
        use Work::{AllGatherInPlace, Reduce, ReduceScatterInPlace};
        self.bounces()
            || matches!(
                self.work,
                Ok(Reduce(..) | ReduceScatterInPlace(..) | AllGatherInPlace(_))
            )
    }

    /// Whether it copies a short slice through the pool by itself.
    pub(super) fn bounces(&self) -> bool {
        matches!(self.work, Ok(Work::Broadcast(_) | Work::AllReduce(..)))
    }

    pub(super) fn writes_output(&self, rank: usize) -> bool {
        match self.work {
            Ok(Work::Broadcast(root)) => rank != root,
            Ok(Work::Reduce(_, root) | Work::Gather(_, Some(root))) => rank == root,
            _ => true,
        }
    }

    /// A call that works in place has only an output.
    pub async fn carry_out(
        &self,
        communicator: &Communicator,
        space: &mut Workspace,
        input: Operand<'_>,
        output: Operand<'_>,
    ) -> Result<()> {
        let call = self.call;
        let work = self.work.as_ref().map_err(|error| {
            communicator.abort(call.name(), &error.to_string());
            error.clone()
        })?;
        match *work {
            Work::Barrier => space.agree_on(communicator, call).await,
            Work::Broadcast(root) => space.broadcast(communicator, call, output, root).await,
            Work::AllReduce(dtype, op) => {
                space
                    .all_reduce(communicator, call, output, dtype, op)
                    .await
            }
            Work::Reduce(reduction, root) => {
                space
                    .reduce(communicator, call, output, reduction, root)
                    .await
            }
            Work::ReduceScatter(reduction, ref parts) => {
                space
                    .reduce_scatter(communicator, call, (input, output), parts, reduction)
                    .await
            }
            Work::ReduceScatterInPlace(reduction, ref parts) => {
                (space.reduce_scatter_in_place(communicator, call, output, parts, reduction)).await
            }
            Work::AllGatherInPlace(ref parts) => {
                (space.all_gather_in_place(communicator, call, output, parts)).await
            }
            Work::Gather(ref parts, root) => {
                space
                    .gather(communicator, call, (input, output), parts, root)
                    .await
            }
            Work::Scatter(ref parts, root) => {
                space
                    .scatter(communicator, call, (input, output), parts, root)
                    .await
            }
            Work::AllToAll(ref parts) => {
                space
                    .all_to_all(communicator, call, (input, output), parts)
                    .await
            }
        }
    }
}

impl Planner {
    pub fn reduce(self, (dtype, count): Extent, op: ReduceOp, root: usize) -> Plan {
        let reduction = self.check_rank(root).and_then(|()| reduction_of(dtype, op));
        Plan {
            call: Call::spread(Spread::Reduce, dtype, count)
                .with_op(op)
                .with_root(root),
            work: reduction.map(|reduction| Work::Reduce(reduction, root)),
        }
    }

    pub fn reduce_scatter(self, all: Extent, own: Extent, parts: Parts<'_>, op: ReduceOp) -> Plan {
        let (call, parts) = self.divide(Spread::ReduceScatter, parts, own, all, None);
        Plan {
            call: call.with_op(op),
            work: parts.and_then(|parts| Ok(Work::ReduceScatter(reduction_of(own.0, op)?, parts))),
        }
    }

    /// With no root, it is an all-gather.
    pub fn gather(self, own: Extent, all: Extent, parts: Parts<'_>, root: Option<usize>) -> Plan {
        let kind = root.map_or(Spread::AllGather, |_| Spread::Gather);
        let (call, parts) = self.divide(kind, parts, own, all, root);
        let work = parts.map(|parts| Work::Gather(parts, root));
        Plan { call, work }
    }

    pub fn scatter(self, all: Extent, own: Extent, parts: Parts<'_>, root: usize) -> Plan {
        let (call, parts) = self.divide(Spread::Scatter, parts, own, all, Some(root));
        let work = parts.map(|parts| Work::Scatter(parts, root));
        Plan { call, work }
    }

    pub fn all_to_all(self, send: (Extent, Parts<'_>), receive: (Extent, Parts<'_>)) -> Plan {
        let dtype = send.0.0;
        let divide = |what, ((actual, count), parts): (Extent, Parts<'_>)| {
            expect_dtype(dtype, actual)?;
            let parts = Division::new(parts, count / self.size, dtype.size(), self.size)?;
            expect_len(what, count, parts.count()).map(|()| parts)
        };
        let work = divide("the buffer to send", send).and_then(|sent| {
            Ok(Work::AllToAll([
                sent,
                divide("the buffer to receive into", receive)?,
            ]))
        });
        let call = Call::all_to_all(dtype);
        Plan { call, work }
    }

    /// This rank's part of `all`, if the parts are sound.
    pub fn own_part(self, (dtype, count): Extent, parts: Parts<'_>) -> Extent {
        match parts {
            Parts::Even => (dtype, count / self.size),
            Parts::Of(counts) => (dtype, counts.get(self.rank).copied().unwrap_or(0)),
        }
    }

    pub fn check_rank(self, rank: usize) -> Result<()> {
        match self.size {
            size if rank >= size => Err(Error::NoSuchRank { rank, size }),
            _ => Ok(()),
        }
    }

    /// Checks `parts` against this rank's part and, unless another rank is the root, the whole.
    fn divide(
        self,
        kind: Spread,
        parts: Parts<'_>,
        (dtype, own): Extent,
        all: Extent,
        root: Option<usize>,
    ) -> (Call, Result<Division>) {
        let parts = Division::new(parts, own, dtype.size(), self.size).and_then(|parts| {
            self.check_rank(root.unwrap_or(0))?;
            expect_len("this rank's part", own, parts.elements_of(self.rank).len())?;
            if root.is_none_or(|root| root == self.rank) {
                expect_dtype(dtype, all.0)?;
                expect_len("the whole", all.1, parts.count())?;
            }
            Ok(parts)
        });
        let (count, fingerprint) = parts
            .as_ref()
            .map_or((0, 0), |it| (it.count(), it.fingerprint()));
        let call = Call::spread(kind, dtype, count).with_fingerprint(fingerprint);
        (call.with_root(root.unwrap_or(0)), parts)
    }
}

fn expect_dtype(asked: DType, actual: DType) -> Result<()> {
    match asked == actual {
        true => Ok(()),
        false => Err(Error::Transport(
            ErrorKind::WrongType { asked, actual }.into(),
        )),
    }
}
