//! A subscriber lends each chunk of its targets, as soon as it has it, to the next that wants the same.
//!
//! That lasts only for its update, since the program may change the tensors afterwards.

use std::collections::VecDeque;

use super::reading::Reading;
use super::waiting::{until, within};
use crate::communicator::Access;
use crate::{ErrorKind, Node, Peer, Result};

const TAG: u64 = 0;
/// It leaves most of a connection's leases to others.
const MOST_LENT: usize = 64;

pub(super) async fn lead(
    node: &Node,
    (follower, id): (Peer, u64),
    reading: &Reading<'_>,
) -> Result<()> {
    let communicator = node.communicator(id, vec![node.peer(), follower])?;
    let mut lent = VecDeque::new();
    for chunk in 0..reading.plan.len() {
        until(|| reading.done.get() > chunk).await;
        let span = reading.span(reading.plan.extent(chunk));
        // SAFETY: the targets outlast the lease, and the follower reads only this chunk, which is whole.
        lent.push_back(unsafe { communicator.expose(1, TAG, span, Access::Read) }.await?);
        if lent.len() > MOST_LENT
            && let Some(oldest) = lent.pop_front()
        {
            oldest.await?;
        }
    }
    for lease in lent {
        lease.await?;
    }
    Ok(())
}

/// After a failure, the chunks that are not done must come from elsewhere.
pub(super) async fn follow(
    node: &Node,
    (leader, id): (Peer, u64),
    reading: &Reading<'_>,
) -> Result<()> {
    let communicator = node.communicator(id, vec![leader, node.peer()])?;
    let timeout = node.timeout();
    let start = async |chunk| {
        let window = within(timeout, communicator.attach(0, TAG)).await;
        let window = window.ok_or(ErrorKind::Timeout(timeout))??;
        let local = reading.span(reading.plan.extent(chunk));
        // SAFETY: the targets are borrowed for longer than the read, and no other chunk has its pieces.
        let read = unsafe { window.read(local, &reading.plan.relayed(chunk)) };
        Ok(async move {
            within(timeout, read)
                .await
                .ok_or(ErrorKind::Timeout(timeout))??;
            window.release()
        })
    };
    reading.pipeline(start).await
}
