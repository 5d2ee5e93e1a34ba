//! The tensors of a call, wherever they are.

use smallvec::SmallVec;
use tensor_transport::Tensor;

use crate::collective::{Executor, Extent, Operand, Plan};
use crate::{Error, Failure, Result};

/// It stands for its tensors laid end to end.
type List = SmallVec<[Tensor; 1]>;

pub(super) fn extent(tensor: &Tensor) -> Extent {
    (tensor.dtype(), tensor.element_count())
}

/// A call that works in place has only an output, and a barrier has neither.
#[derive(Default)]
pub(super) struct Tensors {
    pub input: List,
    pub output: List,
}

impl Tensors {
    #[inline]
    pub fn new(
        input: impl IntoIterator<Item = Tensor>,
        output: impl IntoIterator<Item = Tensor>,
    ) -> Self {
        Self {
            input: input.into_iter().collect(),
            output: output.into_iter().collect(),
        }
    }

    pub fn all(&self) -> impl Iterator<Item = &Tensor> {
        self.input.iter().chain(&self.output)
    }

    pub fn into_all(self) -> impl Iterator<Item = Tensor> {
        self.input.into_iter().chain(self.output)
    }

    pub fn fail(self, error: Error) -> Failure {
        Failure::new(error, self.into_all())
    }

    pub async fn carry_out(&mut self, plan: &Plan, executor: &mut Executor) -> Result<()> {
        for tensor in self.all() {
            executor.communicator().fences_passed(tensor).await?;
        }
        carry_out(plan, executor, &mut self.input, &mut self.output).await
    }
}

/// The tensors' fences have passed.
#[inline]
pub(super) async fn carry_out(
    plan: &Plan,
    executor: &mut Executor,
    inputs: &mut [Tensor],
    outputs: &mut [Tensor],
) -> Result<()> {
    // A framework's input may be a view of its output, and an earlier call may have written it.
    let mut copy = None;
    if (inputs.iter()).any(|it| outputs.iter().any(|other| overlap(it, other))) {
        copy = Some(executor.copy_of(&mut operands(inputs)).await?);
    }
    let inputs = &mut operands(copy.as_mut().map_or(inputs, std::slice::from_mut));
    (executor.execute(plan, inputs, &mut operands(outputs))).await
}

#[inline]
fn operands(list: &mut [Tensor]) -> SmallVec<[Operand<'_>; 1]> {
    match list {
        [] => SmallVec::new(),
        [only] => SmallVec::from_buf([Operand::of(only)]),
        _ => list.iter_mut().map(Operand::of).collect(),
    }
}

fn overlap(a: &Tensor, b: &Tensor) -> bool {
    let end = |tensor: &Tensor| tensor.as_ptr().wrapping_add(tensor.byte_len());
    a.as_ptr() < end(b) && b.as_ptr() < end(a)
}
