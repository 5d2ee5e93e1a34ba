//! The tensors of a call, wherever they are.

use tensor_transport::channel::fences_passed;
use tensor_transport::{Location, Tensor};

use crate::channel::Channel;
use crate::collective::{Extent, Operand, Plan, Workspace};
use crate::{Error, Failure, Result};

pub(super) fn extent(tensor: &Tensor) -> Extent {
    (tensor.dtype(), tensor.element_count())
}

/// A call that works in place has only an output, and a barrier has neither.
#[derive(Default)]
pub(super) struct Tensors {
    pub input: Option<Tensor>,
    pub output: Option<Tensor>,
}

impl Tensors {
    pub fn fail(self, error: Error) -> Failure {
        Failure::new(error, self.input.into_iter().chain(self.output))
    }

    pub async fn carry_out(
        &mut self,
        plan: &Plan,
        channel: &Channel,
        space: &mut Workspace,
    ) -> Result<()> {
        for tensor in self.input.iter().chain(&self.output) {
            fences_passed(tensor).await?;
        }
        carry_out_on(
            plan,
            channel,
            space,
            self.input.as_mut(),
            self.output.as_mut(),
        )
        .await
    }
}

/// No work on a device is still using the tensors. One that is short enough to ride along with the
/// agreement goes through a copy on the host.
pub(super) async fn carry_out_on(
    plan: &Plan,
    channel: &Channel,
    space: &mut Workspace,
    input: Option<&mut Tensor>,
    mut output: Option<&mut Tensor>,
) -> Result<()> {
    let limit = space.ride_limit();
    let mirror = |tensor: Option<&Tensor>| {
        let rides = |it: &&Tensor| it.location() != Location::Host && it.byte_len() <= limit;
        tensor
            .filter(rides)
            .map(|tensor| copy_to_host(channel, tensor))
            .transpose()
    };
    let mut mirrors = Tensors {
        input: mirror(input.as_deref())?,
        output: mirror(output.as_deref())?,
    };
    let [source, target] = [
        mirrors.input.as_mut().or(input),
        mirrors.output.as_mut().or(output.as_deref_mut()),
    ]
    .map(|tensor| tensor.map_or(Operand::none(), Operand::all_of));
    plan.carry_out(channel, space, source, target).await?;
    match (output, &mirrors.output) {
        (Some(output), Some(mirror)) if output.is_writable() => Ok(output.copy_from(mirror)?),
        _ => Ok(()),
    }
}

/// The copy is read-only if the tensor is.
fn copy_to_host(channel: &Channel, tensor: &Tensor) -> Result<Tensor> {
    let mut copy = channel.node().zeros_of(tensor.layout().clone())?;
    copy.copy_from(tensor)?;
    Ok(if tensor.is_writable() {
        copy
    } else {
        copy.share()
    })
}
