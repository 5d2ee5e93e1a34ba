//! The handle to a collective that has started.

use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use tensor_transport::ErrorKind;

use super::queue::Ticket;
use super::tensors::Tensors;
use crate::collective::Plan;
use crate::{Error, Failure, Group, Result};

/// The work handle of a collective that has started, and goes on whether or not anyone waits.
///
/// [`wait`](Self::wait) for it, or `.await` it on any executor. A group's calls end in the order in
/// which they were started, and their handles may be waited for in any.
///
/// Dropping the handle discards the result. The call goes on, since the other ranks need it. Dropping
/// the last handle to the group waits for the call while any rank advances in it, and gives a rank
/// that is late one second.
#[must_use = "a collective's result says whether it worked"]
#[doc(alias = "Work")]
pub struct Collective<T> {
    group: Group,
    /// An error if the call never started, or if its result has been taken.
    ticket: Result<Ticket, Failure>,
    unpack: fn(Tensors) -> Option<T>,
}

impl<T> Collective<T> {
    pub(super) fn start(
        group: &Group,
        plan: Plan,
        tensors: Tensors,
        unpack: fn(Tensors) -> Option<T>,
    ) -> Self {
        // A queue that was made beside a blocking call would not be held back by it.
        let sole_use = (!group.queues).then(|| group.shared.executor.try_lock());
        let ticket = match sole_use {
            Some(None) => Err(tensors.fail(Error::Busy)),
            _ => Ok(group.queue().push(plan, tensors, group.timeout())),
        };
        drop(sole_use);
        ticket.iter().for_each(|_| group.queue().resume());
        Self {
            group: group.clone(),
            ticket,
            unpack,
        }
    }

    /// Whether [`wait`](Self::wait) would return at once.
    pub fn is_finished(&self) -> bool {
        self.ticket
            .as_ref()
            .map_or(true, |ticket| self.group.queue().has_ended(ticket))
    }

    /// Works on the call for at most `time`, and says whether it has [finished](Self::is_finished).
    /// If not, it goes on.
    pub fn wait_for(&self, time: Duration) -> bool {
        (self.ticket.as_ref()).map_or(true, |ticket| self.group.queue().wait_for(ticket, time))
    }

    /// Blocks until the call ends. This thread does the work meanwhile.
    ///
    /// # Errors
    /// As the call's blocking form, with its tensors unless a frozen peer may still write to them.
    pub fn wait(mut self) -> Result<T, Failure> {
        if let Ok(ticket) = &self.ticket {
            (self.group.queue().wait(ticket)).map_err(|error| Failure::new(error, []))?;
        }
        self.take_result()
    }

    fn take_ticket(&mut self) -> Result<Ticket, Failure> {
        std::mem::replace(&mut self.ticket, Err(Failure::new(Error::Busy, [])))
    }

    fn take_result(&mut self) -> Result<T, Failure> {
        let ticket = self.take_ticket()?;
        let tensors = self.group.queue().collect(ticket).transpose()?;
        let value = tensors.and_then(self.unpack);
        value.ok_or_else(|| Failure::new(Error::Transport(ErrorKind::Cancelled.into()), []))
    }
}

impl<T> Future for Collective<T> {
    type Output = Result<T, Failure>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        match &self.ticket {
            Ok(ticket) if self.group.queue().wake_at_end(ticket, context.waker()) => Poll::Pending,
            _ => Poll::Ready(self.get_mut().take_result()),
        }
    }
}

impl<T> Drop for Collective<T> {
    fn drop(&mut self) {
        if let Ok(ticket) = self.take_ticket() {
            self.group.queue().collect(ticket);
        }
    }
}

impl<T> fmt::Debug for Collective<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Collective").finish_non_exhaustive()
    }
}
