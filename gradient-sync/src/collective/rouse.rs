//! Waking every rank when any one of them has news.

use std::future::poll_fn;
use std::task::Poll;

use super::butterfly::Step;
use super::{Workspace, tag};
use crate::Result;
use crate::channel::Communicator;

impl Workspace {
    /// Ends once some rank that is in this call `has_news`.
    ///
    /// A rank that wakes nudges those whom it tells in an agreement, which reaches everyone. Each
    /// nudge is taken within the call, so none is left over for the next.
    pub async fn rouse(
        &mut self,
        communicator: &Communicator,
        has_news: impl Fn() -> bool,
    ) -> Result<()> {
        let steps = &self.route.steps;
        let tellers = || {
            steps
                .iter()
                .enumerate()
                .filter_map(|(index, step)| match *step {
                    Step::Merge(from) | Step::Adopt(from) => Some((index, from)),
                    Step::Tell(_) => None,
                })
        };
        let taken = poll_fn(|_| -> Poll<Result<_>> {
            if has_news() {
                return Poll::Ready(Ok(None));
            }
            for (index, from) in tellers() {
                if communicator.try_recv(from, tag::NUDGES, |_| ())?.is_some() {
                    return Poll::Ready(Ok(Some(index)));
                }
            }
            Poll::Pending
        })
        .await?;
        for &step in steps {
            if let Step::Tell(to) = step {
                communicator.send(to, tag::NUDGES, &[], &[]).await?;
            }
        }
        for (_, from) in tellers().filter(|&(index, _)| Some(index) != taken) {
            communicator.recv(from, tag::NUDGES, |_| ()).await?;
        }
        Ok(())
    }
}
