//! Driving a connection, and taking what it reports to the part that it concerns.

use cm_endpoint::{Event, Lease, Outcome, Span};
use serde::Deserialize;

use super::message::{Ask, Message, Payload, Refusal};
use super::operations::OpPoll;
use super::protocols::communicators::Eager;
use super::protocols::matching::{self, Offer};
use super::protocols::topics::Item;
use super::protocols::{exports, fetches, pairs};
use super::{Engine, Id, Op, Output, Prepared, Resources, Slot, Target, Topic};
use crate::{ErrorKind, Peer};

/// An [`Event`], kept until the connection that reported it can be used to answer.
pub(super) enum StoredEvent {
    Message(Vec<u8>),
    Accepted(Id),
    Finished(Id, Outcome),
    Released(Id, bool),
    Notice(u32),
}

#[derive(Clone, Copy)]
pub(super) enum Pass {
    Progress,
    Service,
    Arm,
}

const MALFORMED: cm_endpoint::Error = cm_endpoint::Error::Protocol("a message is malformed");

impl Engine {
    /// `catch` may take messages while they are still in the link, until any event is left for later.
    pub(super) fn drive(
        &mut self,
        via: Id,
        pass: Pass,
        mut catch: impl FnMut(&[u8]) -> bool,
    ) -> bool {
        let Some(connection) = self.res.links.connection(via) else {
            return false;
        };
        let (events, buffers) = (&mut self.events, &mut self.res.buffers);
        let store = |event: Event<'_>| {
            events.push(match event {
                Event::Message(bytes) if events.is_empty() && catch(bytes) => return,
                Event::Message(bytes) => match Message::acceptance(bytes) {
                    Some(op) => StoredEvent::Accepted(op),
                    None => {
                        let mut copy = buffers.take(bytes.len());
                        cm_endpoint::copy::append(bytes, &mut copy);
                        StoredEvent::Message(copy)
                    }
                },
                Event::Finished { token, outcome, .. } => {
                    StoredEvent::Finished(Id::from_token(token), outcome)
                }
                Event::Released {
                    token, succeeded, ..
                } => StoredEvent::Released(Id::from_token(token), succeeded),
                Event::Notice(number) => StoredEvent::Notice(number),
                _ => return,
            });
        };
        let result = match pass {
            Pass::Progress => connection.progress(store),
            Pass::Service => connection.service(self.res.now, store),
            Pass::Arm => connection.arm(store).map(|idle| !idle),
        };
        match result {
            Ok(worked) if self.events.is_empty() => return worked,
            Ok(_) => self.handle_events(via, None),
            Err(cause) => self.handle_events(via, Some(cause)),
        }
        true
    }

    /// Then ends the connection, if it has failed or one of the events makes it fail.
    fn handle_events(&mut self, via: Id, failure: Option<cm_endpoint::Error>) {
        let mut events = std::mem::take(&mut self.events);
        let handled = events.drain(..).try_for_each(|it| self.handle(via, it));
        self.events = events;
        match (handled, failure) {
            (Err(cause), _) | (_, Some(cause)) => self.connection_ended(via, cause),
            (Ok(()), None) => {}
        }
    }

    /// Shows `read` a rank's next eager message, and says whether there was one. If none is waiting,
    /// it looks at the rank's connection up to `looks` times, and reads one that comes where it lies.
    pub fn recv_eager(
        &mut self,
        (slot, rank, tag): (Slot, usize, u64),
        looks: usize,
        read: &mut dyn FnMut(&[u8]),
    ) -> Result<bool, ErrorKind> {
        let mut communicator = self.communicator(slot);
        if communicator.recv(rank, tag, read) {
            return Ok(true);
        }
        // Only a connection shows that the rank is still there.
        let Some(via) = communicator.reach(rank)? else {
            return Ok(false);
        };
        if looks == 0 {
            self.res.links.expect(via);
            return Ok(false);
        }
        let mut room = [0; 32];
        let head = postcard::to_slice(&communicator.header(tag, None), &mut room);
        let (head, mut is_caught) = (&*head.expect("two numbers fit"), false);
        let mut catch = |message: &[u8]| {
            let payload = message.strip_prefix(head).filter(|_| !is_caught);
            is_caught |= payload.is_some();
            payload.map(&mut *read).is_some()
        };
        for _ in 0..looks {
            if self.drive(via, Pass::Progress, &mut catch) {
                break;
            }
            std::hint::spin_loop();
        }
        // It may have come behind another event, or the rank may have gone.
        Ok(is_caught || self.recv_eager((slot, rank, tag), 0, read)?)
    }

    fn handle(&mut self, via: Id, event: StoredEvent) -> cm_endpoint::Result<()> {
        match event {
            StoredEvent::Message(message) => return self.receive(via, message),
            StoredEvent::Accepted(op) => return self.answered(via, op, None),
            StoredEvent::Finished(op, outcome) => self.transfer_finished(op, outcome),
            StoredEvent::Released(exposure, succeeded) => {
                self.exposure_released(exposure, succeeded)
            }
            StoredEvent::Notice(slot) => {
                let pair = self.res.exposures.op_in_slot(slot, via);
                let pair = pair.and_then(|id| self.ops.running(id));
                if let Some(item) = pair.and_then(|op| pairs::written(op, via, &mut self.res)) {
                    self.offer_item(Topic::Arrivals, item, false);
                }
            }
        }
        Ok(())
    }

    /// Out of line, since its large frame would cost every other event too.
    #[inline(never)]
    fn receive(&mut self, via: Id, bytes: Vec<u8>) -> cm_endpoint::Result<()> {
        let Some(from) = self.res.links.peer(via) else {
            return Err(MALFORMED);
        };
        let mut decoder = postcard::Deserializer::from_bytes(&bytes);
        let Ok(head) = Message::deserialize(&mut decoder) else {
            return Err(MALFORMED);
        };
        let payload = decoder.finalize().unwrap_or_default();
        if !head.is_consistent(payload) {
            return Err(MALFORMED);
        }
        let (start, ops, res) = (bytes.len() - payload.len(), &mut self.ops, &mut self.res);
        match head {
            Message::Offer { op, key, tensor } => {
                let payload = Payload::new(bytes, start);
                let offer = Offer {
                    via,
                    from,
                    op,
                    tensor,
                    payload,
                };
                if let Some((id, poll)) = self.matching.offered(key, offer, ops, res) {
                    self.apply(id, poll);
                }
                return Ok(());
            }
            Message::Withdraw { op, key } => {
                self.matching.withdrawn(&(from.incarnation, key), op, res)
            }
            Message::Help { op, lease } => {
                self.take_lease(op, via, lease, |op, res| matching::help(op, lease, res))
            }
            Message::Answer { op, refusal } => self.answered(via, op, refusal)?,

            Message::Ask(ask) => self.asked(via, ask),
            Message::Unask { op, name } => self.publications.reader_gave_up((via, op), &name),
            Message::Grant(grant) => {
                let (op, lease) = (grant.op, grant.lease);
                self.take_lease(op, via, lease, |op, res| fetches::granted(op, grant, res));
            }
            Message::Recall(exposure) => {
                let window = res.windows.find(via, exposure);
                self.end_windows(window, &ErrorKind::LeaseEnded);
            }

            Message::Pair(name, offer) => {
                let key = (from.incarnation, name);
                self.pairs.opened(&key, via, offer, res);
                self.write_paired(&key);
            }
            Message::Free { name, exposure } => {
                let key = (from.incarnation, name);
                self.pairs.freed(&key, exposure, ops);
                self.write_paired(&key);
            }

            Message::Ping(op) => res.links.answer(via, op, &Ok(())),
            Message::Notice(op) => self.notified(via, from, op, payload),
            Message::Abort { step, reason } => {
                if let Some(why) = res.aborts.peer_aborted(from, step, reason) {
                    self.fail_all(Some(from), step, &why);
                }
            }

            Message::Eager {
                communicator,
                tag,
                lease,
            } => {
                let payload = Payload::new(bytes, start);
                let message = Eager {
                    via,
                    tag,
                    lease,
                    payload,
                };
                (self.communicators).eager_arrived(communicator, from, message, res);
                return Ok(());
            }
            Message::Poison {
                communicator,
                culprit,
                reason,
            } => (self.communicators).poison_arrived(communicator, culprit, reason, res),
            Message::Leave(communicator) => self.communicators.member_left(communicator, from, res),
            Message::Conclusion(communicator, bytes) => {
                (self.communicators).conclusion_arrived(communicator, bytes, res)
            }
            Message::Statuses(communicator, statuses) => {
                (self.communicators).statuses_arrived(communicator, statuses, res)
            }

            Message::AskProgress => ops.report_progress(via, res),
            Message::Progress(ids, exposures) => ops.progress_reported(via, &ids, &exposures, res),
        }
        self.res.buffers.put(bytes);
        Ok(())
    }

    #[inline]
    fn answered(&mut self, via: Id, op: Id, refusal: Option<Refusal>) -> cm_endpoint::Result<()> {
        match (
            self.ops.running(op).filter(|it| it.via == Some(via)),
            refusal,
        ) {
            (Some(_), Some(refusal)) => self.end(op, Err(refusal.into())),
            (Some(it), None) if it.awaits_answer() => self.end(op, Ok(())),
            (Some(_), None) => return Err(MALFORMED),
            (None, _) => {}
        }
        Ok(())
    }

    /// Gives a lease to the operation that it is meant for, or back if that has no use for it.
    fn take_lease(
        &mut self,
        id: Id,
        via: Id,
        lease: Lease,
        step: impl FnOnce(&mut Op, &mut Resources) -> Option<OpPoll>,
    ) {
        let op = self.ops.running(id).filter(|op| op.can_take_lease(via));
        match op.and_then(|op| step(op, &mut self.res)) {
            Some(poll) => self.apply(id, poll),
            None => self.res.links.release(Some(via), Some(lease), false),
        }
    }

    fn notified(&mut self, via: Id, from: Peer, op: Id, bytes: &[u8]) {
        let result = self.topics.check_notice(from, bytes, &self.res);
        self.res.links.answer(via, op, &result);
        if result.is_ok() {
            let item = Item::from_peer(from, Output::Notice(bytes.to_vec()));
            self.offer_item(Topic::Notices, item, false);
        }
    }

    /// Grants what is asked for, once another thread has made any slow registration that it needs.
    fn asked(&mut self, via: Id, ask: Ask) {
        let memory = match ask.target {
            Target::Export(id) => {
                exports::find(id, &mut self.ops).and_then(|(it, _)| exports::memory(it, &ask))
            }
            _ => self.publications.memory(&ask.target),
        };
        if let Some((span, purpose)) = memory
            && let Some(connection) = self.res.links.connection(via)
            // SAFETY: the span holds its tensor's region, and only a writable tensor is exported so.
            && let Some(registration) = unsafe { connection.registration(&span, purpose) }
        {
            let job = move || Prepared::Asked(via, ask, registration.run());
            return self.res.signals.run_in_background(span.len(), job);
        }
        self.grant(via, &ask, None);
    }

    /// `registered` is the memory, if a registration has been made for this grant.
    pub(super) fn grant(&mut self, via: Id, ask: &Ask, registered: Option<Span>) {
        let res = &mut self.res;
        let allowed = res.aborts.check(res.links.peer(via), None);
        let granted = allowed.and_then(|()| match ask.target {
            Target::Export(id) => {
                let export = exports::find(id, &mut self.ops).ok_or(ErrorKind::LeaseEnded)?;
                exports::lend(export, via, ask, registered, res)
            }
            _ => self.publications.grant(via, ask, res),
        });
        if granted.is_err() {
            res.links.answer(via, ask.op, &granted);
        }
    }
}
