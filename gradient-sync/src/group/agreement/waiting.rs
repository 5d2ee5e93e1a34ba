//! A wait in an agreement, which a decision cuts short.

use std::future::poll_fn;
use std::pin::pin;
use std::task::Poll;
use std::time::{Duration, Instant};

use cm_endpoint::suspension::{THRESHOLD, overslept};
use tensor_transport::communicator::Communicator;
use tensor_transport::interrupt;

use crate::Error;

/// Why a rank's part in an agreement has ended.
pub(super) enum Stop {
    Concluded,
    Failed(Error),
}

impl From<tensor_transport::Error> for Stop {
    fn from(error: tensor_transport::Error) -> Self {
        Self::Failed(error.into())
    }
}

/// It moves on by the time for which the process is stopped.
pub(super) struct Deadline<'a> {
    communicator: &'a Communicator,
    at: Instant,
    next_look: Instant,
}

impl<'a> Deadline<'a> {
    pub fn new(communicator: &'a Communicator, time: Duration) -> Self {
        let now = Instant::now();
        Self {
            communicator,
            at: now + time,
            next_look: now + THRESHOLD,
        }
    }

    /// What `future` gives, unless the time is up first.
    pub async fn race<T>(&mut self, future: impl Future<Output = T>) -> Result<Option<T>, Stop> {
        let mut future = pin!(future);
        poll_fn(|context| {
            let now = Instant::now();
            self.at += overslept(self.next_look, now);
            self.next_look = self.at.min(now + THRESHOLD);
            // Before the look at the conclusion, which another thread may take in.
            self.communicator.wake_at(self.next_look, context.waker());
            let poll = future.as_mut().poll(context);
            if self.communicator.conclusion().is_some() {
                return Poll::Ready(Err(Stop::Concluded));
            }
            interrupt::poll()?;
            match poll {
                Poll::Pending if now >= self.at => Poll::Ready(Ok(None)),
                poll => poll.map(|value| Ok(Some(value))),
            }
        })
        .await
    }
}
