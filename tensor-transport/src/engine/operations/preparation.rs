//! Growing the pool and registering memory, which can take seconds. Another thread does both, while
//! the engine goes on with everything else.

use std::task::Poll;

use cm_endpoint::{Purpose, Registration, Span};

use super::kind::Role;
use super::op::MemoryUse;
use super::{Kind, LocalMemory, Op, OpPoll};
use crate::engine::Id;
use crate::engine::message::Ask;
use crate::engine::resources::Resources;
use crate::{ErrorKind, Layout, Tensor};

/// The step of a protocol that comes once an operation's memory is ready.
pub(crate) trait Continuation:
    FnOnce(&mut Op, &mut Resources) -> OpPoll + Send + 'static
{
}

impl<F: FnOnce(&mut Op, &mut Resources) -> OpPoll + Send + 'static> Continuation for F {}

/// The result of a [`MemoryJob`](crate::engine::MemoryJob), for the engine to go on with.
pub(crate) enum Prepared {
    Allocated(Id, Result<Tensor, ErrorKind>, Box<dyn Continuation>),
    /// Without a continuation, the operation has yet to launch.
    Registered(Id, Span, Option<Box<dyn Continuation>>),
    /// Memory that the peer on this connection has asked for.
    Asked(Id, Ask, Span),
}

impl Op {
    /// The slow registration, if any, that its memory needs.
    #[inline]
    fn registration(&self, res: &mut Resources) -> Option<Registration> {
        let window = self.kind.window();
        let is_collective = matches!(self.kind, Kind::Register(_))
            || window.is_some_and(|window| res.windows.is_of_communicator(window));
        // A short tensor travels in a message, however large its slab.
        if self.memory.len() <= cm_endpoint::MESSAGE_LIMIT / 2 && !is_collective {
            return None;
        }
        let purpose = match self.kind.role() {
            Role::Offers => Purpose::Lease(false),
            Role::Exposes(writable) => Purpose::Lease(writable),
            Role::Reads => Purpose::Read(self.bytes()),
            Role::Writes => Purpose::Write(self.bytes()),
            Role::Control | Role::Notifies | Role::Exports(_) => return None,
        };
        let via = (self.via).or_else(|| Some(res.windows.get(window?).ok()?.0))?;
        let connection = res.links.connection(via)?;
        // SAFETY: the span holds an owned tensor's region, and an operation that borrows its memory
        // is not done while it is being prepared.
        unsafe { connection.registration(&self.memory.span(), purpose) }
    }

    #[inline]
    pub fn register_for_launch(&mut self, res: &mut Resources) {
        if let Some(registration) = self.registration(res) {
            self.register(registration, None, res);
        }
    }

    #[cold]
    fn register(
        &mut self,
        registration: Registration,
        then: Option<Box<dyn Continuation>>,
        res: &mut Resources,
    ) {
        let id = self.id;
        self.memory_use = MemoryUse::Preparing;
        let job = move || Prepared::Registered(id, registration.run(), then);
        res.signals.run_in_background(self.memory.len(), job);
    }

    pub fn set_registered(&mut self, span: Span) {
        self.registered = Some(Box::new(span));
    }

    /// Keeps the first registration that it is shown.
    pub fn keep_registered(&mut self, span: &Span) {
        (self.registered).get_or_insert_with(|| Box::new(span.clone()));
    }

    pub fn when_registered(&mut self, res: &mut Resources, then: impl Continuation) -> OpPoll {
        let Some(registration) = self.registration(res) else {
            return then(self, res);
        };
        self.register(registration, Some(Box::new(then)), res);
        Poll::Pending
    }

    /// Makes its memory ready to take a tensor of `layout`, and then goes on.
    #[inline]
    pub fn with_destination(
        &mut self,
        layout: Layout,
        res: &mut Resources,
        then: impl Continuation,
    ) -> OpPoll {
        match &mut self.memory {
            LocalMemory::Borrowed(_, expected) => layout.check_fits(expected)?,
            LocalMemory::Owned(tensor) => {
                layout.check_fits(&tensor.layout)?;
                tensor.layout = layout;
            }
            LocalMemory::Unallocated(pool) => {
                let (pool, bytes) = (pool.as_ref().unwrap_or(&res.pool), layout.byte_len());
                if let Some(buffer) = pool.try_alloc(bytes)? {
                    self.memory = LocalMemory::Owned(Tensor::over(buffer, layout));
                    return self.when_registered(res, then);
                }
                let (id, pool) = (self.id, pool.clone());
                self.memory_use = MemoryUse::Preparing;
                res.signals.run_in_background(bytes, move || {
                    Prepared::Allocated(id, Tensor::allocate(&pool, layout), Box::new(then))
                });
                return Poll::Pending;
            }
        }
        then(self, res)
    }
}
