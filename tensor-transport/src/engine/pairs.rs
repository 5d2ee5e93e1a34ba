//! Paired buffers: a reader's memory, lent once, that one writer fills again and again.
//!
//! A write is one transfer with a notice. The writer then waits for the reader's `Free` before it
//! writes again. A notice is the slot of the reader's loan.

use std::collections::VecDeque;

use cm_endpoint::{Lease, Piece, Transfer};

use super::loans::Terms;
use super::message::Message;
use super::queues::Item;
use super::{Chore, Engine, Id, Kind, Memory, Route, Topic, Value};
use crate::{ErrorKind, Layout, limits};

/// The writer's end.
#[derive(Default)]
pub(super) struct PairedPeer {
    /// `None` until the reader has set its end up.
    buffer: Option<RemoteBuffer>,
    writes: VecDeque<Id>,
}

struct RemoteBuffer {
    window: Id,
    grant: Id,
    layout: Layout,
    /// The write that has the buffer until the reader frees it.
    taken_by: Option<Id>,
}

impl Engine {
    pub(super) fn claim_pair_name(&mut self, route: Option<Route>) -> Result<(), ErrorKind> {
        match route {
            Some(route) if !self.pair_names.insert(route.clone()) => Err(ErrorKind::Duplicate {
                what: "paired buffer",
                name: route.1.name().into(),
            }),
            _ => Ok(()),
        }
    }

    pub(super) fn open_pair(&mut self, id: Id, via: Id) {
        let slots = 1 << Transfer::NOTICE_BITS;
        if let Err(kind) = limits::check(
            "the number of leases",
            self.loans.next_id().slot() as usize + 1,
            slots,
        ) {
            return self.end(id, Err(kind));
        }
        let Some(op) = self.ops.get_mut(id) else {
            return;
        };
        let (span, Some(name), Some(tensor)) = (op.span(), op.key.clone(), op.memory.tensor())
        else {
            return;
        };
        let layout = tensor.layout.clone();
        let terms = Terms {
            lasting: true,
            ..Terms::write(id, tensor.storage.keeper())
        };
        // SAFETY: `keep` holds the operation's memory, which is shown only between a write's notice
        // and the `Free` that allows the next.
        if let Some((grant, lease)) = unsafe { self.lend(via, span, terms) } {
            self.links.send(
                via,
                &Message::Pair {
                    name,
                    grant,
                    layout,
                    lease,
                },
                &[],
            );
        }
    }

    pub(super) fn pair_written(&mut self, via: Id, notice: u32) {
        let loan = self.loans.in_slot(notice).filter(|loan| loan.via == via);
        let Some((id, op)) = loan.and_then(|loan| Some((loan.op?, self.ops.get_mut(loan.op?)?)))
        else {
            return;
        };
        if !matches!(op.kind, Kind::Pair { broken: false }) || op.viewed || op.verdict.is_some() {
            return;
        }
        op.viewed = true;
        if let Some(link) = self.links.table.get_mut(via) {
            link.received += op.memory.len() as u64;
        }
        // SAFETY: the writer waits for `Free`, and the owner for `viewed`, until the alias has gone.
        let tensor = op.memory.tensor().map(|tensor| unsafe { tensor.alias() });
        let item = Item {
            peer: op.peer,
            key: op.key.clone(),
            tensor,
            value: Ok(Value::Arrival(id)),
        };
        self.offer_item(Topic::Arrivals, item);
    }

    /// The user has dropped the arrival.
    pub fn free_pair(&mut self, id: Id) {
        let Some(op) = self.ops.get_mut(id) else {
            return;
        };
        op.viewed = false;
        if let (Some(via), Some(name), Some(&grant), None) =
            (op.via, op.key.clone(), op.loans.first(), &op.verdict)
        {
            self.links.send(via, &Message::Free { name, grant }, &[]);
        }
        self.settle(id);
    }

    /// The pair can take no more writes. It lasts until it is closed, so that its last arrival
    /// can still be read, and the queue of arrivals tells of the failure.
    pub(super) fn break_pair(&mut self, id: Id, kind: ErrorKind) {
        let Some(op) = self.ops.get_mut(id) else {
            return;
        };
        if let Kind::Pair {
            broken: broken @ false,
            ..
        } = &mut op.kind
        {
            *broken = true;
            let item = Item {
                peer: op.peer,
                key: op.key.clone(),
                tensor: None,
                value: Err(kind),
            };
            self.recall_loans(id);
            self.offer_item(Topic::Arrivals, item);
        }
    }

    pub(super) fn pair_ended(&mut self, id: Id) {
        let Some(op) = self.ops.get_mut(id) else {
            return;
        };
        if let Some(view) = self.queues.forget_arrival(id) {
            op.viewed = false;
            self.signals
                .chores
                .push(Chore::DropMemory(Memory::Owned(view)));
        }
        if let Some(route) = op.route() {
            self.pair_names.remove(&route);
        }
    }

    pub(super) fn pair_opened(
        &mut self,
        via: Id,
        route: Route,
        grant: Id,
        layout: Layout,
        lease: Lease,
    ) {
        let window = self.windows.open(via, Some(grant), lease);
        let buffer = RemoteBuffer {
            window,
            grant,
            layout,
            taken_by: None,
        };
        if let Some(replaced) = self
            .paired
            .entry(route.clone())
            .or_default()
            .buffer
            .replace(buffer)
        {
            self.close_window(replaced.window, false);
        }
        self.write_next(&route);
    }

    pub(super) fn pair_freed(&mut self, route: Route, grant: Id) {
        let buffer = self
            .paired
            .get_mut(&route)
            .and_then(|paired| paired.buffer.as_mut());
        if let Some(buffer) = buffer.filter(|buffer| buffer.grant == grant) {
            // A NIC may report a write after the answer to it, and the reader may be gone by then.
            if let Some(write) = buffer.taken_by.take().and_then(|id| self.running(id)) {
                (write.verdict, write.idle) = (Some(Ok(())), None);
            }
            self.write_next(&route);
        }
    }

    pub(super) fn queue_pair_write(&mut self, id: Id) {
        if let Some(route) = self.ops.get(id).and_then(|op| op.route()) {
            self.paired
                .entry(route.clone())
                .or_default()
                .writes
                .push_back(id);
            self.write_next(&route);
        }
    }

    fn write_next(&mut self, route: &Route) {
        while let Some(PairedPeer {
            buffer: Some(buffer @ RemoteBuffer { taken_by: None, .. }),
            writes,
        }) = self.paired.get_mut(route)
            && let Ok((via, lease)) = self.windows.get(buffer.window)
            && let Some(id) = writes.pop_front()
            && let Some(op) = self.ops.get_mut(id)
        {
            if let Some(Err(kind)) = op
                .memory
                .layout()
                .map(|layout| layout.check_fits(&buffer.layout))
            {
                self.end(id, Err(kind));
                continue;
            }
            let notice = buffer.grant.slot();
            buffer.taken_by = Some(id);
            (op.via, op.window) = (Some(via), Some(buffer.window));
            self.windows.enter(buffer.window);
            let transfer = Transfer::write(
                id.token(),
                &lease,
                op.span(),
                &[Piece::new(0, 0, lease.len())],
            );
            self.start_transfer(id, transfer.notice(notice));
        }
    }

    pub(super) fn pair_write_failed(&mut self, id: Id) {
        let Some(op) = self.ops.get(id) else { return };
        let (window, route) = (op.window, op.route());
        if let Some(window) = window {
            // The reader may or may not have had the notice, so no further write is safe.
            self.end_window(window, &ErrorKind::LeaseEnded);
            self.forget_pairs();
        } else if let Some(route) = route
            && let Some(paired) = self.paired.get_mut(&route)
        {
            if let Some(at) = paired.writes.iter().position(|&other| other == id) {
                paired.writes.remove(at);
            }
            if paired.buffer.is_none() && paired.writes.is_empty() {
                self.paired.remove(&route);
            }
        }
    }

    /// Forgets the pairs whose windows have ended, and fails the writes that wait for them.
    pub(super) fn forget_pairs(&mut self) {
        let end_of = |paired: &PairedPeer| {
            let window = paired.buffer.as_ref()?.window;
            Some((window, self.windows.get(window).err()?))
        };
        let ended = self.paired.extract_if(|_, paired| end_of(paired).is_some());
        let ended: Vec<_> = ended
            .filter_map(|(_, paired)| Some((end_of(&paired)?, paired.writes)))
            .collect();
        for ((window, kind), writes) in ended {
            self.close_window(window, false);
            writes
                .into_iter()
                .for_each(|write| self.end(write, Err(kind.clone())));
        }
    }
}
