//! An operation from its start, through its verdict, until its memory is free and it is collected.

use std::task::Waker;
use std::time::{Duration, Instant};

use cm_endpoint::{Outcome, Transfer};

use super::message::Message;
use super::{Chore, Ending, Engine, Id, Kind, Memory, Op, Subject, Table, Value, earliest};
use crate::{Error, ErrorKind, limits};

/// How long an operation that has ended waits for peers to stop writing its tensor.
const GRACE: Duration = Duration::from_secs(1);

fn is_deadline_in(ops: &Table<Op>) -> impl Fn(Instant, Id) -> bool {
    |at, id| {
        let is_tick = |op: &Op| op.idle.is_some_and(|timer| timer.due() == at);
        (ops.get(id)).is_some_and(|op| !op.done && (op.deadline == Some(at) || is_tick(op)))
    }
}

impl Engine {
    /// Starts the operation that `make` puts in its place. If it is refused, it is done at once with
    /// the reason.
    #[inline(always)]
    pub fn start(&mut self, make: impl FnOnce(&mut Option<Op>)) -> Id {
        let id = self.enrol(make);
        self.begin_or_refuse(id);
        id
    }

    fn begin_or_refuse(&mut self, id: Id) {
        match (self.admit(id), self.ops.get_mut(id)) {
            (Err(kind), Some(op)) => {
                op.verdict = Some(Err(kind));
                self.settle(id);
            }
            _ => self.begin(id),
        }
    }

    fn admit(&mut self, id: Id) -> Result<(), ErrorKind> {
        let op = self.ops.get(id).ok_or(ErrorKind::Cancelled)?;
        limits::check(
            "the number of pending operations",
            self.ops.len(),
            limits::PENDING_OPERATIONS,
        )?;
        op.refusal.clone().map_or(Ok(()), Err)?;
        op.key.as_ref().map_or(Ok(()), |key| key.check())?;
        if let Memory::Owned(tensor) = &op.memory {
            tensor.storage.check_not_inherited()?;
            if op.fills_memory() && !tensor.is_writable() {
                return Err(ErrorKind::ReadOnly);
            }
        }
        self.check_welcome(op.peer, op.step())?;
        match &op.kind {
            Kind::Pair { .. } => self.claim_pair_name(op.route()),
            Kind::Notify(bytes)
            | Kind::Move {
                notice: Some(bytes),
                ..
            } => limits::check_notice(bytes),
            _ => Ok(()),
        }
    }

    #[inline(always)]
    pub(super) fn enrol(&mut self, make: impl FnOnce(&mut Option<Op>)) -> Id {
        let (id, place) = self.ops.vacancy();
        make(place);
        self.count_in(id);
        id
    }

    fn count_in(&mut self, id: Id) {
        let Some(op) = self.ops.get_mut(id) else {
            return;
        };
        self.now = self.now.max(op.started);
        op.span = tracing::debug_span!(
            "operation",
            name = op.name,
            peer = op.peer.map(display),
            key = op.key.as_ref().map(display),
        );
        self.outgoing += usize::from(op.is_outgoing());
        if let Some(window) = op.window {
            self.windows.enter(window);
        }
        let deadline = op.deadline.or(op.idle.map(|timer| timer.due()));
        self.note_deadline(id, deadline);
    }

    /// Launches the operation, once its peer is connected.
    pub(super) fn begin(&mut self, id: Id) {
        let Some(op) = self.running(id) else { return };
        if let (Some(peer), None) = (op.peer, op.window) {
            let via = match self.link_to(peer) {
                Ok(via) => via,
                Err(kind) => return self.end(id, Err(kind)),
            };
            if let Some(op) = self.running(id) {
                op.via = Some(via);
            }
            if self.links.park(via, id) {
                return;
            }
        }
        self.launch_when_ready(id);
    }

    pub(super) fn launch(&mut self, id: Id) {
        let Some(op) = self.ops.get_mut(id).filter(|op| op.verdict.is_none()) else {
            return;
        };
        match (&op.kind, op.via) {
            (Kind::Connect(_), _) => self.dial_addresses(id),
            (Kind::Reach | Kind::Register { .. }, _) => self.end(id, Ok(())),
            (&Kind::Allocate(len), _) => self.allocate(id, len),
            (&Kind::Take(topic), _) => self.take(topic, id),
            (Kind::Move { .. }, _) => self.move_pieces(id),
            (Kind::Recv { .. }, None) if op.peer.is_none() => self.post_open_recv(id),
            (Kind::Export { .. } | Kind::Lend, _) | (_, None) => {}
            (Kind::Ping { .. }, Some(via)) => self.links.send(via, &Message::Ping { op: id }, &[]),
            (Kind::Notify(bytes), Some(via)) => {
                self.links.send(via, &Message::Notice { op: id }, bytes)
            }
            (Kind::Send { .. }, Some(via)) => self.offer(id, via),
            (Kind::Recv { .. }, _) => self.post_recv(id),
            (Kind::Fetch { target, .. } | Kind::Open(target) | Kind::Map(target), Some(via)) => {
                let lasting = matches!(op.kind, Kind::Open(_));
                self.links.send(
                    via,
                    &Message::Ask {
                        op: id,
                        target: target.clone(),
                        lasting,
                    },
                    &[],
                );
            }
            (Kind::Pair { .. }, Some(via)) => self.open_pair(id, via),
            (Kind::PairWrite, _) => self.queue_pair_write(id),
        }
    }

    /// The operation, unless it has its verdict.
    pub(super) fn running(&mut self, id: Id) -> Option<&mut Op> {
        self.ops.get_mut(id).filter(|op| op.verdict.is_none())
    }

    pub(super) fn is_running_on(&mut self, id: Id, via: Id) -> bool {
        self.running(id).is_some_and(|op| op.via == Some(via))
    }

    /// Starts a transfer over the operation's memory, with its id as the token.
    pub(super) fn start_transfer(&mut self, id: Id, transfer: Transfer) {
        let Some(op) = self.ops.get_mut(id) else {
            return;
        };
        let started = match op.via.and_then(|via| self.links.connection(via)) {
            // SAFETY: the operation has the sole use of its memory, and is not done, nor is its
            // lease or window released, while `moving` is set.
            Some(connection) => unsafe { connection.start(transfer) },
            None => Err(cm_endpoint::Error::Closed),
        };
        match started {
            Ok(()) => op.moving = true,
            Err(error) => self.end(id, Err(error.into())),
        }
    }

    pub(super) fn transfer_finished(&mut self, id: Id, outcome: Outcome) {
        let Some(op) = self.ops.get_mut(id) else {
            return;
        };
        op.moving = false;
        match (outcome, &op.kind) {
            // It helped its receiver, who has the last word.
            (Outcome::Done, Kind::Send { .. }) => self.links.release(op.via, op.lease.take(), true),
            (Outcome::Done, Kind::Recv { .. }) if !op.loans.is_empty() => {}
            // The peer's answer ends it.
            (
                Outcome::Done,
                Kind::Move {
                    notice: Some(bytes),
                    ..
                },
            ) if op.verdict.is_none() => {
                if let Some(via) = op.via {
                    self.links.send(via, &Message::Notice { op: id }, bytes);
                }
            }
            (Outcome::Done, _) => self.end(id, Ok(())),
            (Outcome::Revoked, _) => self.end(id, Err(ErrorKind::LeaseEnded)),
            _ => self.end(id, Err(ErrorKind::Cancelled)),
        }
        self.settle(id);
    }

    /// Gives the operation its verdict, unless it has one, and stops all that it is doing.
    pub fn end(&mut self, id: Id, mut verdict: Result<(), ErrorKind>) {
        let Some(op) = self.ops.get_mut(id).filter(|op| op.verdict.is_none()) else {
            return;
        };
        match (&op.kind, &verdict) {
            (Kind::Ping { .. }, Err(kind @ (ErrorKind::Timeout(_) | ErrorKind::Connection(_)))) => {
                op.value = Value::Unanswered(kind.clone());
                verdict = Ok(());
            }
            (Kind::Pair { .. }, Err(kind))
                if !matches!(kind, ErrorKind::Cancelled | ErrorKind::Closed) =>
            {
                return self.break_pair(id, kind.clone());
            }
            _ => {}
        }
        op.verdict = Some(verdict.clone());
        (op.deadline, op.idle) = (self.now.checked_add(GRACE), None);
        self.gate.op_ended(op);
        if op.moving
            && let Some(connection) = op.via.and_then(|via| self.links.connection(via))
        {
            connection.cancel(id.token());
        }
        match op.kind {
            Kind::Send { .. } => self.send_ended(id, &verdict),
            Kind::Recv { .. } => self.recv_ended(id, &verdict),
            Kind::Fetch { .. } if verdict.is_err() => self.fetch_failed(id),
            Kind::Take(topic) => self.queues.stop_waiting(topic, id),
            Kind::Pair { .. } => self.pair_ended(id),
            Kind::PairWrite if verdict.is_err() => self.pair_write_failed(id),
            _ => {}
        }
        self.recall_loans(id);
        self.settle(id);
    }

    /// Makes the operation done if it has its verdict and nothing uses its memory.
    pub(super) fn settle(&mut self, id: Id) {
        let Some(op) = self
            .ops
            .get_mut(id)
            .filter(|op| !op.done && !op.is_using_memory())
        else {
            return;
        };
        let Some(verdict) = &op.verdict else { return };
        self.links.release(op.via, op.lease.take(), verdict.is_ok());
        if !op.loans.is_empty() || op.viewed {
            let deadline = op.deadline;
            return self.note_deadline(id, deadline);
        }
        op.done = true;
        let spoilt = op.is_outgoing() && verdict.is_err();
        self.outgoing -= usize::from(op.is_outgoing());
        match verdict {
            Ok(()) => {
                tracing::debug!(parent: &op.span, bytes = op.bytes(), "done");
                self.links.count_bytes(op);
            }
            Err(kind) => tracing::debug!(parent: &op.span, error = %kind, "failed"),
        }
        op.span = tracing::Span::none();
        if let Some(waker) = op.waker.take() {
            self.signals.wake(waker);
        }
        let (window, detached) = (op.window, op.detached);
        if op.waited {
            self.signals.announce(Subject::Op(id));
        }
        if let Some(window) = window {
            self.leave_window(window, spoilt);
        }
        if detached {
            self.discard(id);
        }
        self.signals.epoch += 1;
    }

    fn discard(&mut self, id: Id) {
        let Some(op) = self.ops.remove(id) else {
            return;
        };
        if let (true, Some(Err(kind))) = (op.is_outgoing(), &op.verdict) {
            let error = self.with_ranks(op.error(kind.clone()));
            tracing::warn!(%error, "an operation failed after its handle was dropped");
            self.unreported.get_or_insert(error);
        }
        let registration = op.registered.map(|span| Chore::DropLoan(*span, None));
        self.signals.chores.extend(registration);
        self.signals.chores.push(Chore::DropMemory(op.memory));
    }

    pub(super) fn note_deadline(&mut self, id: Id, deadline: Option<Instant>) {
        if let Some(at) = deadline {
            self.deadlines.add(at, id, is_deadline_in(&self.ops));
        }
    }

    pub fn set_deadline(&mut self, id: Id, deadline: Option<Instant>) {
        let Some(op) = self.ops.get_mut(id) else {
            return;
        };
        op.idle = None;
        op.deadline = match (&op.verdict, &op.kind) {
            (None, &Kind::Export { expires, .. }) => earliest([deadline, expires]),
            (None | Some(Ok(())), _) => deadline,
            (Some(Err(_)), _) => earliest([deadline, op.deadline]),
        };
        let deadline = op.deadline;
        self.note_deadline(id, deadline);
    }

    pub(super) fn expire(&mut self) {
        let now = self.now;
        while let Some(id) = self.deadlines.take_due(now, is_deadline_in(&self.ops)) {
            let Some(op) = self.ops.get_mut(id) else {
                continue;
            };
            let Some(deadline) = op.deadline.filter(|&deadline| deadline <= now) else {
                self.tick(id);
                continue;
            };
            let allowed = deadline.saturating_duration_since(op.started);
            match op.verdict {
                None => self.end(id, Err(ErrorKind::Timeout(allowed))),
                Some(_) => self.forfeit(id),
            }
        }
    }

    /// Gives up the tensor of an operation that has ended, since something else still uses it.
    pub(super) fn forfeit(&mut self, id: Id) {
        let Some(op) = self.ops.get_mut(id) else {
            return;
        };
        if op.is_using_memory() {
            // It is noted when the transfer finishes.
            op.deadline = self.now.checked_add(GRACE);
            return;
        }
        let memory = std::mem::replace(&mut op.memory, Memory::None);
        self.signals.chores.push(Chore::DropMemory(memory));
        op.viewed = false;
        if let Some(verdict @ Ok(())) = &mut op.verdict {
            *verdict = Err(ErrorKind::StillInUse);
        }
        op.loans.clear();
        self.settle(id);
    }

    pub fn cancel(&mut self, id: Id, now: Instant) {
        self.now = now;
        self.end(id, Err(ErrorKind::Cancelled));
        self.set_deadline(id, now.checked_add(GRACE));
    }

    /// Ends an export or a pair at its owner's wish. Its users have `patience` to let go.
    pub fn conclude(&mut self, id: Id, now: Instant, patience: Duration) {
        self.now = now;
        self.end(id, Ok(()));
        self.set_deadline(id, now.checked_add(patience));
    }

    pub fn is_done(&self, id: Id) -> bool {
        self.ops.get(id).is_none_or(|op| op.done)
    }

    /// Like `is_done`, for a thread that will drive the engine until it is.
    pub fn attend(&mut self, id: Id) -> bool {
        self.ops.get_mut(id).is_none_or(|op| {
            op.waited |= !op.done;
            op.done
        })
    }

    /// Wakes `waker` when the operation, which is not done, becomes so.
    pub fn wake_when_done(&mut self, id: Id, waker: &Waker) {
        let Some(op) = self.ops.get_mut(id) else {
            return;
        };
        if op.waker.as_ref().is_some_and(|old| old.will_wake(waker)) {
            return;
        }
        if let Some(old) = op.waker.replace(self.signals.keep(waker)) {
            self.signals.forget(old);
        }
    }

    /// Takes out an operation that is done.
    pub fn collect(&mut self, id: Id, ending: &mut Ending) {
        let Some(op) = self.ops.get_mut(id) else {
            return;
        };
        if matches!(op.kind, Kind::Send { charged: 0 }) {
            self.sender_waited = op.waited;
        }
        ending.take_from(op);
        self.ops.erase(id);
        if let Err(error) = &mut ending.result {
            *error = self.with_ranks(error.clone());
        }
    }

    /// For an operation whose handle is dropped. Returns false if the caller must cancel it and
    /// collect it, because it borrows memory or has a value that needs releasing.
    pub fn detach(&mut self, id: Id, now: Instant) -> bool {
        self.put_back(id);
        let Some(op) = self.ops.get_mut(id) else {
            return true;
        };
        if matches!(op.memory, Memory::Borrowed(..))
            || matches!(op.value, Value::Arrival(_) | Value::Window { .. })
        {
            return false;
        }
        op.detached = true;
        if op.done {
            self.discard(id);
        } else if !op.is_outgoing() && !matches!(op.kind, Kind::Export { .. }) {
            self.cancel(id, now);
        }
        true
    }

    pub fn has_outgoing(&self) -> bool {
        self.outgoing > 0
    }

    pub fn outgoing_ended(&self) -> Result<(), Subject> {
        (!self.has_outgoing())
            .then_some(())
            .ok_or(Subject::Anything)
    }

    pub fn take_unreported(&mut self) -> Option<Error> {
        self.unreported.take()
    }

    /// The memory of an operation that has not been collected, unless it was forfeited.
    pub fn memory_of(&self, id: Id) -> Option<&Memory> {
        self.ops
            .get(id)
            .map(|op| &op.memory)
            .filter(|memory| memory.layout().is_some())
    }
}
