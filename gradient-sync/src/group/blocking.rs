//! The collectives which return when they are over.

use tensor_transport::{Element, Tensor};
use zerocopy::IntoBytes;

use super::tensors;
use crate::collective::{Extent, Plan};
use crate::{Error, Failure, Group, Parts, ReduceOp, Request, Result};

fn extent<T: Element>(values: &[T]) -> Extent {
    (T::DTYPE, values.len())
}

impl Group {
    /// Waits until every rank has called it.
    ///
    /// # Errors
    /// If the ranks disagree, or one of them dies, leaves or keeps the others waiting for the timeout.
    pub fn barrier(&self) -> Result<()> {
        self.guard()?.carry_out(&Plan::BARRIER, &[], &mut [])
    }

    /// Copies `root`'s values over those of every other rank.
    ///
    /// # Errors
    /// As [`barrier`](Self::barrier), and [`Error::NoSuchRank`].
    pub fn broadcast<T: Element>(&self, values: &mut [T], root: usize) -> Result<()> {
        self.on_slices(Request::Broadcast { root }, &[], values)
    }

    /// Combines every rank's values, element by element, and gives each rank the result in place.
    ///
    /// The bits of the result depend only on the inputs, the number of ranks and, in the
    /// [two-level mode](Self::is_two_level), which ranks share a host.
    ///
    /// # Errors
    /// As [`barrier`](Self::barrier), and [`Error::Unsupported`].
    pub fn all_reduce<T: Element>(&self, values: &mut [T], op: ReduceOp) -> Result<()> {
        self.on_slices(Request::AllReduce { op }, &[], values)
    }

    /// Like [`all_reduce`](Self::all_reduce), for a tensor of any dtype, on the host or a GPU. This
    /// is the fastest form: it owns the tensor, so peers may write their results straight into it.
    ///
    /// # Errors
    /// As `all_reduce`, with the tensor unless a frozen peer may still write to it.
    pub fn all_reduce_tensor(&self, tensor: Tensor, op: ReduceOp) -> Result<Tensor, Failure> {
        let plan = self.planner().all_reduce(tensors::extent(&tensor), op);
        self.in_place(&plan, tensor)
    }

    /// Like [`all_reduce_tensor`](Self::all_reduce_tensor), for a [`broadcast`](Self::broadcast).
    /// The root's tensor may be read-only.
    ///
    /// # Errors
    /// As `broadcast`, with the tensor unless a frozen peer may still write to it.
    pub fn broadcast_tensor(&self, tensor: Tensor, root: usize) -> Result<Tensor, Failure> {
        let plan = self.planner().broadcast(tensors::extent(&tensor), root);
        self.in_place(&plan, tensor)
    }

    #[inline]
    fn in_place(&self, plan: &Plan, mut tensor: Tensor) -> Result<Tensor, Failure> {
        match self.carry_out_on(plan, &mut [], std::slice::from_mut(&mut tensor)) {
            Ok(()) => Ok(tensor),
            Err((error, is_released)) => Err(Failure::new(error, is_released.then_some(tensor))),
        }
    }

    /// A failure also says whether the tensors may be used again, since no peer can write them.
    pub(super) fn carry_out_on(
        &self,
        plan: &Plan,
        inputs: &mut [Tensor],
        outputs: &mut [Tensor],
    ) -> Result<(), (Error, bool)> {
        let mut guard = self.guard().map_err(|error| (error, true))?;
        let outcome = guard.run(plan.call, async |executor| {
            (inputs.iter().chain(&*outputs)).try_for_each(|it| it.synchronize(self.timeout()))?;
            tensors::carry_out(plan, executor, inputs, outputs).await
        });
        outcome.map_err(|error| (error, guard.await_release()))
    }

    /// Like [`all_reduce`](Self::all_reduce), with the same bits, but only `root` gets the result.
    /// The others' values stay as they are.
    ///
    /// # Errors
    /// As `all_reduce`, and [`Error::NoSuchRank`].
    pub fn reduce<T: Element>(&self, values: &mut [T], op: ReduceOp, root: usize) -> Result<()> {
        self.on_slices(Request::Reduce { op, root }, &[], values)
    }

    /// Combines every rank's `all`, with the bits of [`all_reduce`](Self::all_reduce), and gives each
    /// rank its part of the result in `own`.
    ///
    /// # Errors
    /// As `all_reduce`, and [`Error::Length`].
    pub fn reduce_scatter<T: Element>(
        &self,
        all: &[T],
        own: &mut [T],
        parts: Parts<'_>,
        op: ReduceOp,
    ) -> Result<()> {
        self.on_slices(Request::ReduceScatter { parts, op }, all, own)
    }

    /// Puts every rank's `own` into its part of every rank's `all`.
    ///
    /// # Errors
    /// As [`barrier`](Self::barrier), and [`Error::Length`].
    pub fn all_gather<T: Element>(&self, own: &[T], all: &mut [T], parts: Parts<'_>) -> Result<()> {
        self.on_slices(Request::AllGather { parts }, own, all)
    }

    /// Like [`all_gather`](Self::all_gather), to `root` alone. The others' `all` is not used.
    ///
    /// # Errors
    /// As `all_gather`, and [`Error::NoSuchRank`].
    pub fn gather<T: Element>(
        &self,
        own: &[T],
        all: &mut [T],
        parts: Parts<'_>,
        root: usize,
    ) -> Result<()> {
        self.on_slices(Request::Gather { parts, root }, own, all)
    }

    /// Gives each rank its part of `root`'s `all`, in `own`. The others' `all` is not used.
    ///
    /// # Errors
    /// As [`gather`](Self::gather).
    pub fn scatter<T: Element>(
        &self,
        all: &[T],
        own: &mut [T],
        parts: Parts<'_>,
        root: usize,
    ) -> Result<()> {
        self.on_slices(Request::Scatter { parts, root }, all, own)
    }

    /// Gives each rank its part of `send`, and fills each rank's part of `receive` with what that
    /// rank has for this one.
    ///
    /// # Errors
    /// As [`all_gather`](Self::all_gather), and [`Error::PartsDiffer`].
    pub fn all_to_all<T: Element>(
        &self,
        send: &[T],
        send_parts: Parts<'_>,
        receive: &mut [T],
        receive_parts: Parts<'_>,
    ) -> Result<()> {
        let request = Request::AllToAll {
            send_parts,
            receive_parts,
        };
        self.on_slices(request, send, receive)
    }

    /// Like [`all_to_all`](Self::all_to_all), where no rank knows how much it will get. Returns what
    /// every rank had for this one, in rank order, and how many elements came from each.
    ///
    /// # Errors
    /// As `all_to_all`.
    pub fn all_to_all_counted<T: Element>(
        &self,
        send: &[T],
        counts: &[usize],
    ) -> Result<(Vec<T>, Vec<usize>)> {
        let (mut guard, planner) = (self.guard()?, self.planner());
        let (ones, mut expected) = (vec![1; self.size()], vec![0u64; self.size()]);
        let sent = Vec::from_iter(counts.iter().map(|&count| count as u64));
        let plan = planner.all_to_all(
            (extent(&sent), Parts::Of(&ones)),
            (extent(&expected), Parts::Even),
        );
        guard.carry_out(&plan, sent.as_bytes(), expected.as_mut_bytes())?;

        let expected = Vec::from_iter(expected.into_iter().map(|count| count as usize));
        let total = expected
            .iter()
            .fold(0usize, |sum, &it| sum.saturating_add(it));
        // A total that cannot be had fails the call on every rank, as a length that does not fit.
        let mut received = Vec::new();
        if received.try_reserve_exact(total).is_ok() {
            received.resize(total, T::new_zeroed());
        }
        let plan = planner.all_to_all(
            (extent(send), Parts::Of(counts)),
            (extent(&received), Parts::Of(&expected)),
        );
        guard.carry_out(&plan, send.as_bytes(), received.as_mut_bytes())?;
        Ok((received, expected))
    }

    #[inline(always)]
    fn on_slices<T: Element>(
        &self,
        call: Request<'_>,
        input: &[T],
        output: &mut [T],
    ) -> Result<()> {
        let plan = call.plan(self.planner(), extent(input), extent(output));
        (self.guard()?).carry_out(&plan, input.as_bytes(), output.as_mut_bytes())
    }
}
