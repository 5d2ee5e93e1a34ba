//! Operations that wait before they launch: for a fence, for their memory to be registered, or
//! behind one that does.

use std::collections::VecDeque;
use std::collections::hash_map::Entry;

use crate::engine::operations::Operations;
use crate::engine::{Id, LocalMemory, Map, Op, PeerKey};
use crate::tensor::Fences;

/// Operations with one peer under one key keep their order, each way.
type Order = (PeerKey, bool);

fn order_of(op: &Op) -> Option<Order> {
    Some((op.peer_key()?, op.kind.is_outgoing()))
}

#[derive(Default)]
pub(crate) struct LaunchQueue {
    /// Each starts with an operation that is not ready, which none behind it may overtake.
    queues: Map<Order, VecDeque<Id>>,
    /// The queues in which an operation has ended or become ready.
    changed: Vec<Order>,
    fenced: foldhash::HashSet<Id>,
    /// A fence is the user's code, so the drivers ask it while the engine is unlocked.
    unasked: VecDeque<(Id, Fences)>,
}

impl LaunchQueue {
    fn is_ready(&self, op: &Op) -> bool {
        !op.is_preparing() && (self.fenced.is_empty() || !self.fenced.contains(&op.id))
    }

    /// Returns whether the operation, whose peer is connected, may launch now.
    pub fn admit(&mut self, op: &Op) -> bool {
        if let LocalMemory::Owned(tensor) = &op.memory
            && !tensor.storage.fences.is_empty()
        {
            self.fenced.insert(op.id);
            (self.unasked).push_back((op.id, tensor.storage.fences.clone()));
        }
        let is_ready = self.is_ready(op);
        if is_ready && self.queues.is_empty() {
            return true;
        }
        match order_of(op).map(|order| self.queues.entry(order)) {
            Some(Entry::Occupied(queue)) => queue.into_mut().push_back(op.id),
            Some(Entry::Vacant(queue)) if !is_ready => drop(queue.insert([op.id].into())),
            _ => return is_ready,
        }
        false
    }

    /// The operation has one reason fewer to wait. Returns whether it may launch now, which one
    /// that keeps an order does through [`next`](Self::next).
    pub fn reconsider(&mut self, op: &Op) -> bool {
        let order = order_of(op);
        let is_free = order.is_none() && self.is_ready(op);
        self.changed.extend(order);
        is_free
    }

    pub fn op_ended(&mut self, op: &Op) {
        if !self.queues.is_empty() {
            (self.changed).extend(order_of(op).filter(|it| self.queues.contains_key(it)));
        }
    }

    pub fn has_work(&self) -> bool {
        !self.changed.is_empty()
    }

    /// Takes out an operation that nothing holds up any more.
    pub fn next(&mut self, ops: &Operations) -> Option<Id> {
        while let Some(order) = self.changed.last() {
            let is_held = |op: &Op| op.is_running() && !self.is_ready(op);
            match self.queues.get(order).and_then(VecDeque::front) {
                Some(&id) if ops.get(id).is_some_and(is_held) => {}
                Some(_) => return self.queues.get_mut(order)?.pop_front(),
                None => drop(self.queues.remove(order)),
            }
            self.changed.pop();
        }
        None
    }

    /// The fences to ask. Whoever takes one out puts it back, or calls `fences_ended`.
    pub fn unasked(&mut self) -> &mut VecDeque<(Id, Fences)> {
        &mut self.unasked
    }

    pub fn fences_ended(&mut self, id: Id) {
        self.fenced.remove(&id);
    }
}
