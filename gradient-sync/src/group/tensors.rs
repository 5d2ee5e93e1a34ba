//! The tensors of a call, wherever they are.

use std::time::Duration;

use smallvec::SmallVec;
use tensor_transport::communicator::fences_passed;
use tensor_transport::{DType, Location, Tensor};

use crate::channel::Communicator;
use crate::collective::{Extent, Plan, Workspace};
use crate::{Error, Failure, Result};

/// It stands for its tensors laid end to end.
type List = SmallVec<[Tensor; 1]>;

pub(super) fn extent(tensor: &Tensor) -> Extent {
    (tensor.dtype(), tensor.element_count())
}

pub(super) fn extent_of(list: &[Tensor], dtype: DType) -> Extent {
    (dtype, list.iter().map(Tensor::element_count).sum())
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

    /// Whether each list is at most one tensor, on the host and unfenced, that needs no stand-in.
    #[inline]
    pub fn are_plain(&self, space: &Workspace) -> bool {
        let is_plain = |tensor: &Tensor| {
            tensor.location() == Location::Host
                && (!tensor.is_transient() || tensor.byte_len() <= space.ride_limit())
                && tensor.synchronize(Duration::ZERO).is_ok()
        };
        self.input.len() <= 1 && self.output.len() <= 1 && self.all().all(is_plain)
    }

    pub async fn carry_out(
        &mut self,
        plan: &Plan,
        communicator: &Communicator,
        space: &mut Workspace,
    ) -> Result<()> {
        let Self { input, output } = self;
        for tensor in input.iter().chain(&*output) {
            fences_passed(tensor).await?;
        }
        space
            .with_stand_ins(communicator, plan, input, output)
            .await
    }
}
