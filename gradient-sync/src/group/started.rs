//! The handle to a collective that has started.

use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll};

use tensor_transport::ErrorKind;

use super::queue::{Queue, Ticket};
use super::tensors::Tensors;
use crate::collective::{Plan, Workspace};
use crate::{Error, Group, Result};

/// A collective that has started, and goes on whether or not anyone waits for it.
///
/// [`wait`](Self::wait) for it, or `.await` it on any executor. A group's calls end in the order in
/// which they were started, and their handles may be waited for in any.
///
/// Dropping the handle discards the result. The call goes on, since the other ranks need it, unless
/// that was the last handle to the group.
#[must_use = "a collective's result says whether it worked"]
pub struct Collective<T> {
    group: Group,
    /// An error if the call never started, or if its result has been taken.
    ticket: Result<Ticket>,
    unpack: fn(Tensors) -> Option<T>,
}

impl<T> Collective<T> {
    pub(super) fn start(
        group: &Group,
        plan: Plan,
        tensors: Tensors,
        unpack: fn(Tensors) -> Option<T>,
    ) -> Self {
        let membership = &group.0;
        let new_queue = || {
            Queue::new(
                &membership.channel,
                Workspace::new(membership.route.clone()),
            )
        };
        let queue = membership.queue.get_or_init(new_queue);
        let ticket = membership
            .workspace
            .try_lock()
            .map(|_sole_use| queue.push(plan, tensors));
        queue.resume();
        Self {
            group: group.clone(),
            ticket: ticket.ok_or(Error::Busy),
            unpack,
        }
    }

    fn queue(&self) -> &Queue {
        self.group.0.queue.get().expect("starting made the queue")
    }

    /// Whether [`wait`](Self::wait) would return at once.
    pub fn is_finished(&self) -> bool {
        self.ticket
            .as_ref()
            .map_or(true, |ticket| self.queue().has_ended(ticket))
    }

    /// Blocks until the call ends. This thread does the work meanwhile.
    ///
    /// # Errors
    /// As the call's blocking form. Its tensors are then lost, because a frozen peer might still
    /// write to them.
    pub fn wait(mut self) -> Result<T> {
        if let Ok(ticket) = &self.ticket {
            self.queue().wait(ticket)?;
        }
        self.take_result()
    }

    fn take_result(&mut self) -> Result<T> {
        let ticket = std::mem::replace(&mut self.ticket, Err(Error::Busy))?;
        let tensors = self.queue().collect(ticket).transpose()?;
        let value = tensors.and_then(self.unpack);
        value.ok_or_else(|| Error::Transport(ErrorKind::Cancelled.into()))
    }
}

impl<T> Future for Collective<T> {
    type Output = Result<T>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<T>> {
        match &self.ticket {
            Ok(ticket) if self.queue().wake_at_end(ticket, context.waker()) => Poll::Pending,
            _ => Poll::Ready(self.get_mut().take_result()),
        }
    }
}

impl<T> Drop for Collective<T> {
    fn drop(&mut self) {
        if let Ok(ticket) = std::mem::replace(&mut self.ticket, Err(Error::Busy)) {
            self.queue().collect(ticket);
        }
    }
}

impl<T> fmt::Debug for Collective<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Collective").finish_non_exhaustive()
    }
}
