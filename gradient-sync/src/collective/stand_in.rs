//! Pool tensors that take the place of a call's own, where peers cannot or should not reach those.

use tensor_transport::communicator::{Span, copy, span_of};
use tensor_transport::{ErrorKind, Link, Location, Tensor};

use super::bounce::{BOUNCE_LIMIT, links};
use super::{Operand, Plan, Site, Workspace, chunks};
use crate::Result;
use crate::channel::Communicator;

/// The most that the host copies between two passes over its connections.
const COPY_BYTES: usize = 1 << 20;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Role {
    Input,
    Output,
    InPlace,
}

impl Workspace {
    /// Carries `plan` out on lists of tensors, which no work on a device is still using.
    pub async fn with_stand_ins(
        &mut self,
        communicator: &Communicator,
        plan: &Plan,
        input: &mut [Tensor],
        output: &mut [Tensor],
    ) -> Result<()> {
        let role = if plan.is_in_place() {
            Role::InPlace
        } else {
            Role::Output
        };
        let mut source = self
            .stand_in(communicator, plan, input, Role::Input)
            .await?;
        let mut target = self.stand_in(communicator, plan, output, role).await?;
        let is_written = plan.writes_output(communicator.rank());
        if target.is_some() && is_written && !output.iter().all(Tensor::is_writable) {
            return Err(tensor_transport::Error::from(ErrorKind::ReadOnly).into());
        }
        if let Some(source) = &source {
            copy_between(communicator, input, source, Role::Input).await?;
        }
        if let Some(target) = target.as_ref().filter(|_| role == Role::InPlace) {
            copy_between(communicator, output, target, Role::Input).await?;
        }
        let [from, to] = [
            source.as_mut().or(input.first_mut()),
            target.as_mut().or(output.first_mut()),
        ]
        .map(Operand::of);
        plan.carry_out(communicator, self, from, to).await?;
        match target.filter(|_| is_written) {
            Some(target) => copy_between(communicator, output, &target, Role::Output).await,
            None => Ok(()),
        }
    }

    async fn stand_in(
        &mut self,
        communicator: &Communicator,
        plan: &Plan,
        list: &[Tensor],
        role: Role,
    ) -> Result<Option<Tensor>> {
        let Some(first) = list.first() else {
            return Ok(None);
        };
        let len = list.iter().map(Tensor::byte_len).sum();
        let (rides, is_host) = (len <= self.ride_limit(), first.location() == Location::Host);
        let is_needed = match (list.len(), is_host) {
            (2.., _) => true,
            // What rides along with the agreement must be the host's.
            (_, false) => rides || first.is_transient(),
            (_, true) if rides || !first.is_transient() => false,
            (_, true) if plan.bounces() && len <= BOUNCE_LIMIT => false,
            // A NIC reaches only registered memory. On shared memory, a reader maps the pool and
            // copies to wherever it likes, and a long source does better through the ring.
            (_, true) => links(communicator).any(|link| match link {
                Link::Rdma => true,
                Link::Shm => role != Role::Output && len <= BOUNCE_LIMIT,
                _ => false,
            }),
        };
        if !is_needed {
            return Ok(None);
        }
        let site = match rides {
            true => Site::Host,
            false => self.scratch.site_of(&span_of(first))?,
        };
        Ok(Some(site.allocate(communicator, len).await?))
    }
}

/// Copies a list that is the `role` of a call to its stand-in, or from it.
async fn copy_between(
    communicator: &Communicator,
    list: &mut [Tensor],
    whole: &Tensor,
    role: Role,
) -> Result<()> {
    let part = |span: &Span, start, len| span.part(start, len).expect("the lengths add up");
    let (whole, mut start, mut unpaused) = (span_of(whole), 0, 0);
    for tensor in list.iter().map(span_of) {
        let step = tensor.device().map_or(COPY_BYTES, |_| tensor.len().max(1));
        for bytes in chunks(0..tensor.len(), step) {
            if unpaused >= COPY_BYTES {
                unpaused = 0;
                communicator.yield_now().await;
            }
            let own = part(&tensor, bytes.start, bytes.len());
            let place = part(&whole, start + bytes.start, bytes.len());
            let (from, to) = if role == Role::Output {
                (place, own)
            } else {
                (own, place)
            };
            // SAFETY: the list is borrowed exclusively, and is writable if it is an output. No peer
            // has the stand-in before the call or after its success.
            unsafe { copy(&from, &to) }?;
            unpaused += bytes.len();
        }
        start += tensor.len();
    }
    Ok(())
}
