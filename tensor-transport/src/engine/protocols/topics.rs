//! What comes from any peer and waits to be taken: new peers, notices and paired arrivals.

use std::collections::VecDeque;
use std::task::Poll;

use hashlink::LinkedHashSet;

use crate::engine::operations::OpPoll;
use crate::engine::resources::Resources;
use crate::engine::{Id, LocalMemory, Op, Output, Topic};
use crate::{ErrorKind, Key, Peer, Tensor, limits};

pub(crate) struct Item {
    pub peer: Option<Peer>,
    pub key: Option<Key>,
    pub tensor: Option<Tensor>,
    pub output: Result<Output, ErrorKind>,
}

impl Item {
    pub fn from_peer(peer: Peer, output: Output) -> Self {
        Self {
            peer: Some(peer),
            key: None,
            tensor: None,
            output: Ok(output),
        }
    }

    pub fn about(op: &Op, tensor: Option<Tensor>, output: Result<Output, ErrorKind>) -> Self {
        Self {
            peer: op.peer,
            key: op.key.clone(),
            tensor,
            output,
        }
    }

    /// Makes it the result of `op`.
    pub fn give_to(self, op: &mut Op) -> OpPoll {
        (op.peer, op.key) = (self.peer, self.key);
        op.memory = self
            .tensor
            .map_or(LocalMemory::Unallocated(None), LocalMemory::Owned);
        Poll::Ready(self.output.map(|output| op.output = output))
    }

    /// The inverse of [`give_to`](Self::give_to).
    pub fn taken_by(mut op: Op) -> Self {
        let result = op.result().cloned().unwrap_or(Ok(()));
        let output = result.map(|()| std::mem::take(&mut op.output));
        match op.memory.take() {
            LocalMemory::Owned(tensor) => Self::about(&op, Some(tensor), output),
            _ => Self::about(&op, None, output),
        }
    }
}

/// One of the two is always empty.
#[derive(Default)]
struct TopicQueue {
    items: VecDeque<Item>,
    takers: LinkedHashSet<Id>,
}

#[derive(Default)]
pub(crate) struct Topics([TopicQueue; 3]);

impl Topics {
    fn of(&mut self, topic: Topic) -> &mut TopicQueue {
        &mut self.0[topic as usize]
    }

    pub fn take(&mut self, topic: Topic, op: &mut Op) -> OpPoll {
        if let Some(item) = self.of(topic).items.pop_front() {
            return item.give_to(op);
        }
        self.of(topic).takers.insert(op.id);
        Poll::Pending
    }

    pub fn stop_waiting(&mut self, topic: Topic, op: Id) {
        self.of(topic).takers.remove(&op);
    }

    /// Queues the item, at the front if it is being put back, or gives the operation that takes it.
    pub fn offer(&mut self, topic: Topic, item: Item, is_put_back: bool) -> Option<(Id, Item)> {
        let queue = self.of(topic);
        match queue.takers.pop_front() {
            Some(op) => return Some((op, item)),
            None if is_put_back => queue.items.push_front(item),
            None => queue.items.push_back(item),
        }
        None
    }

    /// Whether a notice from this peer is let in.
    pub fn check_notice(
        &mut self,
        from: Peer,
        bytes: &[u8],
        res: &Resources,
    ) -> Result<(), ErrorKind> {
        res.aborts.check(Some(from), None)?;
        limits::check_notice(bytes)?;
        let queued = self.of(Topic::Notices).items.len() + 1;
        limits::check(
            "the number of notices not yet taken",
            queued,
            limits::QUEUED_NOTICES,
        )
    }

    pub fn forget_peer(&mut self, peer: Peer) {
        (self.of(Topic::Peers).items).retain(|item| item.peer != Some(peer));
    }

    /// Gives the view of the pair's arrival, if one was waiting.
    pub fn forget_arrival(&mut self, pair: Id) -> Option<Tensor> {
        let items = &mut self.of(Topic::Arrivals).items;
        let is_its = |item: &Item| matches!(item.output, Ok(Output::Arrival(id)) if id == pair);
        items.remove(items.iter().position(is_its)?)?.tensor
    }
}
