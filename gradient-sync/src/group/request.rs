//! Any collective, on lists of tensors. It is the form for binding a framework.

use tensor_transport::{DType, Tensor};

use super::tensors::Tensors;
use crate::collective::{Extent, Plan, Planner};
use crate::{Collective, Failure, Group, Parts, ReduceOp};

/// Which collective [`Group::call`] makes. Each is the method of the same name, whose first buffer
/// is the input and whose second is the output. One that works in place has only an output.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
#[allow(missing_docs, reason = "they are the methods and their arguments")]
pub enum Request<'a> {
    Barrier,
    Broadcast {
        root: usize,
    },
    AllReduce {
        op: ReduceOp,
    },
    Reduce {
        op: ReduceOp,
        root: usize,
    },
    ReduceScatter {
        parts: Parts<'a>,
        op: ReduceOp,
    },
    /// The result takes the place of this rank's part, and the other parts stay as they are.
    ReduceScatterInPlace {
        parts: Parts<'a>,
        op: ReduceOp,
    },
    AllGather {
        parts: Parts<'a>,
    },
    /// This rank's part is in its place already.
    AllGatherInPlace {
        parts: Parts<'a>,
    },
    Gather {
        parts: Parts<'a>,
        root: usize,
    },
    Scatter {
        parts: Parts<'a>,
        root: usize,
    },
    AllToAll {
        send_parts: Parts<'a>,
        receive_parts: Parts<'a>,
    },
}

impl Request<'_> {
    /// Each form of each collective gets its plan here. Inlining leaves a caller only its own arm.
    #[inline(always)]
    pub(super) fn plan(self, planner: Planner, input: Extent, output: Extent) -> Plan {
        match self {
            Self::Barrier => Plan::BARRIER,
            Self::Broadcast { root } => planner.broadcast(output, root),
            Self::AllReduce { op } => planner.all_reduce(output, op),
            Self::Reduce { op, root } => planner.reduce(output, op, root),
            Self::ReduceScatter { parts, op } => planner.reduce_scatter(input, output, parts, op),
            Self::ReduceScatterInPlace { parts, op } => {
                let own = planner.own_part(output, parts);
                planner.reduce_scatter(output, own, parts, op).in_place()
            }
            Self::AllGather { parts } => planner.gather(input, output, parts, None),
            Self::AllGatherInPlace { parts } => {
                let own = planner.own_part(output, parts);
                planner.gather(own, output, parts, None).in_place()
            }
            Self::Gather { parts, root } => planner.gather(input, output, parts, Some(root)),
            Self::Scatter { parts, root } => planner.scatter(input, output, parts, root),
            Self::AllToAll {
                send_parts,
                receive_parts,
            } => planner.all_to_all((input, send_parts), (output, receive_parts)),
        }
    }

    fn plan_on_lists(self, planner: Planner, inputs: &[Tensor], outputs: &[Tensor]) -> Plan {
        let mut dtypes = inputs.iter().chain(outputs).map(Tensor::dtype);
        let dtype = dtypes.next().unwrap_or(DType::U8);
        let extent = |list: &[Tensor]| (dtype, list.iter().map(Tensor::element_count).sum());
        let mut plan = self.plan(planner, extent(inputs), extent(outputs));
        plan.expect(dtype, dtypes);
        plan
    }
}

impl Group {
    /// Makes a collective, and gives back the inputs and then the outputs. Each list stands for its
    /// tensors laid end to end, which have one dtype. Ranks may cut their lists differently, and
    /// may use the call's other forms.
    ///
    /// # Errors
    /// As the method that the request names, with the tensors unless a frozen peer may still write
    /// to them.
    pub fn call(
        &self,
        request: Request<'_>,
        inputs: impl IntoIterator<Item = Tensor>,
        outputs: impl IntoIterator<Item = Tensor>,
    ) -> Result<Vec<Tensor>, Failure> {
        let mut all = Vec::with_capacity(2);
        all.extend(inputs);
        let count = all.len();
        all.extend(outputs);
        let (inputs, outputs) = all.split_at_mut(count);
        let plan = request.plan_on_lists(self.planner(), inputs, outputs);
        match self.carry_out_on(&plan, inputs, outputs) {
            Ok(()) => Ok(all),
            Err((error, true)) => Err(Failure::new(error, all)),
            Err((error, false)) => Err(Failure::new(error, [])),
        }
    }

    /// Starts a [`call`](Self::call).
    pub fn start_call(
        &self,
        request: Request<'_>,
        inputs: impl IntoIterator<Item = Tensor>,
        outputs: impl IntoIterator<Item = Tensor>,
    ) -> Collective<Vec<Tensor>> {
        let tensors = Tensors::new(inputs, outputs);
        let plan = request.plan_on_lists(self.planner(), &tensors.input, &tensors.output);
        Collective::start(self, plan, tensors, |it| Some(it.into_all().collect()))
    }
}
