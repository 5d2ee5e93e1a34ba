//! What comes from any peer and waits to be taken: new peers, notices and paired arrivals.

use std::collections::VecDeque;

use hashlink::LinkedHashSet;

use super::{Engine, Id, Kind, Memory, Value};
use crate::{ErrorKind, Key, Peer, Tensor, limits};

#[derive(Clone, Copy)]
pub(crate) enum Topic {
    Peers,
    Notices,
    Arrivals,
}

pub(super) struct Item {
    pub peer: Option<Peer>,
    pub key: Option<Key>,
    pub tensor: Option<Tensor>,
    pub value: Result<Value, ErrorKind>,
}

impl Item {
    pub fn from_peer(peer: Peer) -> Self {
        Self {
            peer: Some(peer),
            key: None,
            tensor: None,
            value: Ok(Value::None),
        }
    }
}

/// One of the two is always empty.
#[derive(Default)]
struct Queue {
    items: VecDeque<Item>,
    takers: LinkedHashSet<Id>,
}

#[derive(Default)]
pub(super) struct Queues([Queue; 3]);

impl Queues {
    fn of(&mut self, topic: Topic) -> &mut Queue {
        &mut self.0[topic as usize]
    }

    pub fn stop_waiting(&mut self, topic: Topic, op: Id) {
        self.of(topic).takers.remove(&op);
    }

    pub fn forget_peer(&mut self, peer: Peer) {
        self.of(Topic::Peers)
            .items
            .retain(|item| item.peer != Some(peer));
    }

    /// Gives the view of the pair's arrival, if one was waiting.
    pub fn forget_arrival(&mut self, pair: Id) -> Option<Tensor> {
        let items = &mut self.of(Topic::Arrivals).items;
        let at = items
            .iter()
            .position(|item| matches!(item.value, Ok(Value::Arrival(id)) if id == pair));
        at.and_then(|at| items.remove(at)?.tensor)
    }
}

impl Engine {
    pub(super) fn take(&mut self, topic: Topic, op: Id) {
        match self.queues.of(topic).items.pop_front() {
            Some(item) => self.hand_over(op, item),
            None => drop(self.queues.of(topic).takers.insert(op)),
        }
    }

    pub(super) fn offer_item(&mut self, topic: Topic, item: Item) {
        match self.queues.of(topic).takers.pop_front() {
            Some(op) => self.hand_over(op, item),
            None => self.queues.of(topic).items.push_back(item),
        }
    }

    /// If the operation has taken an item, removes it and makes the item the next to be taken.
    pub(super) fn put_back(&mut self, id: Id) {
        // Only an item gives such an operation a peer.
        let Some(op) = self.ops.get(id).filter(|op| op.peer.is_some()) else {
            return;
        };
        let Kind::Take(topic) = op.kind else { return };
        if let Value::Arrival(pair) = op.value
            && self.running(pair).is_none()
        {
            return;
        }
        let Some(op) = self.ops.remove(id) else {
            return;
        };
        let value = op.verdict.unwrap_or(Ok(())).map(|()| op.value);
        let item = Item {
            peer: op.peer,
            key: op.key,
            tensor: op.memory.into_tensor(),
            value,
        };
        match self.queues.of(topic).takers.pop_front() {
            Some(op) => self.hand_over(op, item),
            None => self.queues.of(topic).items.push_front(item),
        }
    }

    fn hand_over(&mut self, id: Id, item: Item) {
        let Some(op) = self.ops.get_mut(id) else {
            return;
        };
        (op.peer, op.key, op.memory) = (
            item.peer,
            item.key,
            item.tensor.map_or(Memory::None, Memory::Owned),
        );
        let verdict = item.value.map(|value| op.value = value);
        self.end(id, verdict);
    }

    pub(super) fn notified(&mut self, via: Id, from: Peer, op: Id, bytes: &[u8]) {
        let queued = self.queues.of(Topic::Notices).items.len();
        let verdict = self
            .check_welcome(Some(from), None)
            .and(limits::check_notice(bytes))
            .and(limits::check(
                "the number of notices not yet taken",
                queued + 1,
                limits::QUEUED_NOTICES,
            ));
        self.links.answer(via, op, &verdict);
        if verdict.is_ok() {
            let item = Item {
                value: Ok(Value::Notice(bytes.to_vec())),
                ..Item::from_peer(from)
            };
            self.offer_item(Topic::Notices, item);
        }
    }
}
