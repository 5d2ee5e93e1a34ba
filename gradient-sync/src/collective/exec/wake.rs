//! Waking every rank when any one of them is ready.

use std::future::poll_fn;
use std::task::Poll;

use super::{Executor, send, tag};
use crate::Result;
use crate::collective::algorithms::recursive_doubling::Hop;

impl Executor {
    /// Ends once some rank that is in this call `is_ready`.
    ///
    /// A rank that wakes tells its partners of the consistency check, which reaches everyone. Each
    /// wake-up is received within the call, so none is left over for the next.
    pub async fn wait_any_ready(&mut self, is_ready: impl Fn() -> bool) -> Result<()> {
        let communicator = &*self.communicator;
        let senders = self.topology.hops.iter().filter_map(|&hop| match hop {
            Hop::Combine(from) | Hop::Replace(from) => Some(from),
            Hop::Send(_) => None,
        });
        let received = poll_fn(|context| -> Poll<Result<_>> {
            if is_ready() {
                return Poll::Ready(Ok(None));
            }
            for (index, from) in senders.clone().enumerate() {
                if communicator
                    .poll_recv(context, from, tag::WAKE, |_| ())?
                    .is_ready()
                {
                    return Poll::Ready(Ok(Some(index)));
                }
            }
            Poll::Pending
        })
        .await?;
        for to in self.topology.partners() {
            send(communicator, to, tag::WAKE, &[], &[]).await?;
        }
        for (_, from) in senders.enumerate().filter(|it| Some(it.0) != received) {
            communicator.recv(from, tag::WAKE, |_| ()).await?;
        }
        Ok(())
    }
}
