//! Growing the pool and registering memory, which can take seconds. Another thread does both, while
//! the engine goes on with everything else.

use cm_endpoint::{Purpose, Registration, Span};

use super::{Chore, Direction, Engine, Id, Kind, Memory, Op};
use crate::{DType, ErrorKind, Layout, Tensor};

/// What the engine does with a job's result.
pub(crate) type Continuation = Box<dyn FnOnce(&mut Engine) + Send>;

/// Slow work for a thread that does not hold the engine.
pub(crate) struct Job {
    pub bytes: usize,
    pub run: Box<dyn FnOnce() -> Continuation + Send>,
}

fn purpose_of(op: &Op) -> Option<Purpose> {
    Some(match &op.kind {
        Kind::Send { .. } => Purpose::Lease(false),
        Kind::Pair { .. } => Purpose::Lease(true),
        &Kind::Register { writable } => Purpose::Lease(writable),
        Kind::Recv { .. } | Kind::Fetch { .. } => Purpose::Read(op.bytes()),
        Kind::Move { direction, .. } if *direction == Direction::Read => Purpose::Read(op.bytes()),
        Kind::Move { .. } | Kind::PairWrite => Purpose::Write(op.bytes()),
        _ => return None,
    })
}

impl Engine {
    pub(super) fn in_background<T: Send + 'static>(
        &mut self,
        bytes: usize,
        work: impl FnOnce() -> T + Send + 'static,
        then: impl FnOnce(&mut Self, T) + Send + 'static,
    ) {
        let run = Box::new(move || -> Continuation {
            let value = work();
            Box::new(move |engine| then(engine, value))
        });
        self.signals.jobs.push(Job { bytes, run });
    }

    /// The slow registration, if any, that `span` needs on this link.
    ///
    /// # Safety
    /// `span` is fit for the purpose until the registration has run.
    pub(super) unsafe fn registration(
        &mut self,
        via: Id,
        span: &Span,
        purpose: Purpose,
    ) -> Option<Registration> {
        // SAFETY: passed on to the caller.
        unsafe { self.links.connection(via)?.registration(span, purpose) }
    }

    /// Whether lending `span` on this link should wait for a [`Kind::Register`].
    pub fn is_slow_to_lend(&mut self, via: Id, span: &Span, writable: bool) -> bool {
        let connection = self.links.connection(via);
        connection.is_some_and(|it| it.is_slow_to_register(span, Purpose::Lease(writable)))
    }

    #[inline]
    fn registration_of(&mut self, id: Id) -> Option<Registration> {
        let op = self.ops.get(id).filter(|op| op.verdict.is_none())?;
        let via = op
            .via
            .or_else(|| Some(self.windows.get(op.window?).ok()?.0))?;
        // A short tensor travels in a message, however large its slab.
        if op.memory.len() <= cm_endpoint::MESSAGE_LIMIT / 2 && op.communicator.is_none() {
            return None;
        }
        let (purpose, span) = (purpose_of(op)?, op.memory.span());
        // SAFETY: the span holds an owned tensor's region, and an operation that borrows its memory
        // is not done while it is being prepared.
        unsafe { self.registration(via, &span, purpose) }
    }

    pub(super) fn register_for_launch(&mut self, id: Id) {
        if let Some(registration) = self.registration_of(id) {
            self.register_then(id, registration, move |engine| engine.launch_if_ready(id));
        }
    }

    #[cold]
    fn register_then(
        &mut self,
        id: Id,
        registration: Registration,
        then: impl FnOnce(&mut Self) + Send + 'static,
    ) {
        let Some(op) = self.ops.get_mut(id) else {
            return;
        };
        op.is_preparing = true;
        let bytes = op.memory.len();
        let registered = move |engine: &mut Self, span| match engine.prepared(id) {
            Some(op) => {
                op.registered = Some(Box::new(span));
                then(engine);
            }
            None => engine.signals.chores.push(Chore::DropLoan(span, None)),
        };
        self.in_background(bytes, || registration.run(), registered);
    }

    /// The operation, unless it has ended meanwhile.
    fn prepared(&mut self, id: Id) -> Option<&mut Op> {
        self.ops.get_mut(id)?.is_preparing = false;
        self.settle(id);
        self.running(id)
    }

    /// Makes the operation's memory ready to take a tensor of `layout`, and then calls `then`.
    /// Otherwise it ends the operation.
    #[inline]
    pub(super) fn with_destination(
        &mut self,
        id: Id,
        layout: Layout,
        then: impl FnOnce(&mut Self) + Send + 'static,
    ) {
        let Some(op) = self.ops.get_mut(id) else {
            return;
        };
        let fits = match &mut op.memory {
            Memory::None => return self.with_new_destination(id, layout, then),
            Memory::Borrowed(_, expected) => layout.check_fits(expected),
            Memory::Owned(tensor) => {
                (layout.check_fits(&tensor.layout)).map(|()| tensor.layout = layout)
            }
        };
        match fits {
            Ok(()) => then(self),
            Err(kind) => self.end(id, Err(kind)),
        }
    }

    pub(super) fn allocate(&mut self, id: Id, len: usize) {
        let layout = Layout::flat(DType::U8, len);
        self.with_new_destination(id, layout, move |engine| engine.end(id, Ok(())));
    }

    fn with_new_destination(
        &mut self,
        id: Id,
        layout: Layout,
        then: impl FnOnce(&mut Self) + Send + 'static,
    ) {
        let Some(op) = self.ops.get_mut(id) else {
            return;
        };
        let (pool, bytes) = (op.home.as_ref().unwrap_or(&self.pool), layout.byte_len());
        if let Some(buffer) = pool.try_alloc(bytes).transpose() {
            let tensor = buffer.map(|buffer| Tensor::over(buffer, layout));
            return self.allocated(id, tensor.map_err(Into::into), then);
        }
        op.is_preparing = true;
        let pool = pool.clone();
        let allocate = move || Tensor::allocate(&pool, layout);
        self.in_background(bytes, allocate, move |engine, tensor| {
            engine.prepared(id);
            engine.allocated(id, tensor, then);
        });
    }

    fn allocated(
        &mut self,
        id: Id,
        tensor: Result<Tensor, ErrorKind>,
        then: impl FnOnce(&mut Self) + Send + 'static,
    ) {
        match (self.running(id), tensor.map(Memory::Owned)) {
            (Some(op), Ok(memory)) => op.memory = memory,
            (None, Ok(memory)) => return self.signals.chores.push(Chore::DropMemory(memory)),
            (_, Err(kind)) => return self.end(id, Err(kind)),
        }
        self.when_registered(id, then);
    }

    pub(super) fn when_registered(
        &mut self,
        id: Id,
        then: impl FnOnce(&mut Self) + Send + 'static,
    ) {
        match self.registration_of(id) {
            Some(registration) => self.register_then(id, registration, then),
            None => then(self),
        }
    }
}
