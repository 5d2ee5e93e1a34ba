//! Waking every rank when any one of them has news.

use std::future::poll_fn;
use std::task::Poll;

use super::butterfly::Step;
use super::{Workspace, lane};
use crate::Result;
use crate::channel::Channel;

impl Workspace {
    /// Ends once some rank that is in this call `has_news`.
    ///
    /// A rank that wakes nudges those whom it tells in an agreement, which reaches everyone. Each
    /// nudge is taken within the call, so none is left over for the next.
    pub async fn rouse(&mut self, channel: &Channel, has_news: impl Fn() -> bool) -> Result<()> {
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
                if channel.try_take(from, lane::NUDGES, |_| ())?.is_some() {
                    return Poll::Ready(Ok(Some(index)));
                }
            }
            Poll::Pending
        })
        .await?;
        for &step in steps {
            if let Step::Tell(to) = step {
                channel.post(to, lane::NUDGES, &[], &[]).await?;
            }
        }
        for (_, from) in tellers().filter(|&(index, _)| Some(index) != taken) {
            channel.take(from, lane::NUDGES, |_| ()).await?;
        }
        Ok(())
    }
}
