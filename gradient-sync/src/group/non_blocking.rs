//! The collectives on tensors, which return at once.

use tensor_transport::Tensor;

use super::tensors::{Tensors, extent};
use crate::collective::Plan;
use crate::{Collective, Group, Parts, ReduceOp, Request};

/// Each of these starts the call that it is named after, on tensors of any dtype, and gives them
/// back at the end in the order of its arguments. A tensor that is only read may be read-only.
/// Ranks may mix the two forms in one call.
impl Group {
    /// Starts a [`barrier`](Self::barrier).
    pub fn start_barrier(&self) -> Collective<()> {
        Collective::start(self, Plan::BARRIER, Tensors::default(), |_| Some(()))
    }

    /// Starts a [`broadcast`](Self::broadcast).
    pub fn start_broadcast(&self, tensor: Tensor, root: usize) -> Collective<Tensor> {
        self.start_in_place(Request::Broadcast { root }, tensor)
    }

    /// Starts an [`all_reduce`](Self::all_reduce).
    pub fn start_all_reduce(&self, tensor: Tensor, op: ReduceOp) -> Collective<Tensor> {
        self.start_in_place(Request::AllReduce { op }, tensor)
    }

    /// Starts a [`reduce`](Self::reduce).
    pub fn start_reduce(&self, tensor: Tensor, op: ReduceOp, root: usize) -> Collective<Tensor> {
        self.start_in_place(Request::Reduce { op, root }, tensor)
    }

    /// Starts a [`reduce_scatter`](Self::reduce_scatter).
    pub fn start_reduce_scatter(
        &self,
        all: Tensor,
        own: Tensor,
        parts: Parts<'_>,
        op: ReduceOp,
    ) -> Collective<(Tensor, Tensor)> {
        self.start_apart(Request::ReduceScatter { parts, op }, all, own)
    }

    /// Starts an [`all_gather`](Self::all_gather).
    pub fn start_all_gather(
        &self,
        own: Tensor,
        all: Tensor,
        parts: Parts<'_>,
    ) -> Collective<(Tensor, Tensor)> {
        self.start_apart(Request::AllGather { parts }, own, all)
    }

    /// Starts a [`gather`](Self::gather). Except on the root, `all` may be empty.
    pub fn start_gather(
        &self,
        own: Tensor,
        all: Tensor,
        parts: Parts<'_>,
        root: usize,
    ) -> Collective<(Tensor, Tensor)> {
        self.start_apart(Request::Gather { parts, root }, own, all)
    }

    /// Starts a [`scatter`](Self::scatter). Except on the root, `all` may be empty.
    pub fn start_scatter(
        &self,
        all: Tensor,
        own: Tensor,
        parts: Parts<'_>,
        root: usize,
    ) -> Collective<(Tensor, Tensor)> {
        self.start_apart(Request::Scatter { parts, root }, all, own)
    }

    /// Starts an [`all_to_all`](Self::all_to_all).
    pub fn start_all_to_all(
        &self,
        send: Tensor,
        send_parts: Parts<'_>,
        receive: Tensor,
        receive_parts: Parts<'_>,
    ) -> Collective<(Tensor, Tensor)> {
        let request = Request::AllToAll {
            send_parts,
            receive_parts,
        };
        self.start_apart(request, send, receive)
    }

    fn start_in_place(&self, request: Request<'_>, tensor: Tensor) -> Collective<Tensor> {
        let plan = request.plan(self.planner(), extent(&tensor), extent(&tensor));
        let tensors = Tensors::new([], [tensor]);
        Collective::start(self, plan, tensors, |mut it| it.output.pop())
    }

    fn start_apart(
        &self,
        request: Request<'_>,
        input: Tensor,
        output: Tensor,
    ) -> Collective<(Tensor, Tensor)> {
        let plan = request.plan(self.planner(), extent(&input), extent(&output));
        Collective::start(self, plan, Tensors::new([input], [output]), |mut it| {
            it.input.pop().zip(it.output.pop())
        })
    }
}
