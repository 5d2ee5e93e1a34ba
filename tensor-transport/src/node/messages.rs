//! Two-sided traffic: keyed tensors, and notices.

use zerocopy::IntoBytes;

use super::its_peer;
use crate::engine::{Kind, LocalMemory, Op, Output, Topic};
use crate::operation::{Completions, Finish, its_tensor, nothing};
use crate::{Element, ErrorKind, Key, Layout, Node, Operation, Peer, Result, Tensor, View};

/// A notification: a few bytes from a peer, such as "these pages have been written".
#[doc(alias = "notification")]
#[derive(Clone, Debug)]
pub struct Notice {
    peer: Peer,
    bytes: Vec<u8>,
}

impl Notice {
    /// Who sent it.
    pub fn peer(&self) -> Peer {
        self.peer
    }

    /// What it says.
    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }
}

impl Node {
    /// Sends `tensor`, and gives it back once `peer` has accepted it, whatever its size.
    pub fn send(&self, peer: Peer, key: impl Into<Key>, tensor: Tensor) -> Operation<Tensor> {
        let (checksum, memory) = (self.checksum(&tensor), LocalMemory::Owned(tensor));
        self.start_send(peer, key.into(), memory, checksum, its_tensor)
    }

    /// Sends borrowed elements, and blocks until `peer` has accepted them.
    ///
    /// # Errors
    /// If the peer refuses them or dies, or the node's timeout passes.
    pub fn send_from<'a>(
        &self,
        peer: Peer,
        key: impl Into<Key>,
        view: impl Into<View<'a>>,
    ) -> Result<()> {
        let view = view.into();
        let mut memory = self.source(&view)?;
        let checksum = match memory.tensor() {
            Some(packed) => self.checksum(packed)?,
            None => view
                .dense_bytes()
                .filter(|_| self.checksums)
                .map(crc32fast::hash),
        };
        let sending = self.start_send(peer, key.into(), memory, Ok(checksum), nothing);
        Ok(sending.wait()?)
    }

    /// Receives the next tensor that `peer` sends under `key`, into pool memory.
    pub fn recv(&self, peer: Peer, key: impl Into<Key>) -> Operation<Tensor> {
        self.start_recv(peer, key.into(), self.destination(None), its_tensor)
    }

    /// Receives into `tensor`, which comes back in the sender's shape. Both sides fail if the dtype
    /// or the number of elements differs.
    pub fn recv_into(&self, peer: Peer, key: impl Into<Key>, tensor: Tensor) -> Operation<Tensor> {
        self.start_recv(peer, key.into(), LocalMemory::Owned(tensor), its_tensor)
    }

    /// Like [`recv`](Self::recv), from whichever peer sends under `key` first. A receive that names
    /// the sender comes before it.
    pub fn recv_any(&self, key: impl Into<Key>) -> Operation<(Peer, Tensor)> {
        self.start_open_recv(key.into(), self.destination(None))
    }

    /// What [`recv_into`](Self::recv_into) is to `recv`, this is to [`recv_any`](Self::recv_any).
    pub fn recv_any_into(&self, key: impl Into<Key>, tensor: Tensor) -> Operation<(Peer, Tensor)> {
        self.start_open_recv(key.into(), LocalMemory::Owned(tensor))
    }

    fn start_open_recv(&self, key: Key, memory: LocalMemory) -> Operation<(Peer, Tensor)> {
        fn finish(node: &Node, completions: Completions<'_>) -> Result<(Peer, Tensor)> {
            Ok((its_peer(node, completions)?, its_tensor(node, completions)?))
        }
        let op = self.op("recv", Kind::Recv(None));
        Operation::start(self, op.keyed(key).over(memory), finish)
    }

    /// Like [`recv_into`](Self::recv_into) for borrowed elements, and blocks. Nothing writes to
    /// them after it returns.
    ///
    /// # Errors
    /// If the tensor does not fit, the peer dies, or the node's timeout passes.
    pub fn recv_slice<T: Element>(
        &self,
        peer: Peer,
        key: impl Into<Key>,
        elements: &mut [T],
    ) -> Result<()> {
        let memory = self.borrowed(elements);
        Ok(self.start_recv(peer, key.into(), memory, nothing).wait()?)
    }

    /// The view's own bytes if they are dense, and otherwise a packed copy. It is for an operation
    /// that is waited for before the borrow ends.
    pub(crate) fn source(&self, view: &View<'_>) -> Result<LocalMemory> {
        Ok(match view.dense_bytes() {
            Some(bytes) => {
                LocalMemory::Borrowed(self.span(bytes.as_ptr(), bytes.len()), view.layout.clone())
            }
            None => LocalMemory::Owned(self.packed(view)?),
        })
    }

    /// For an operation that is waited for before the borrow ends.
    pub(crate) fn borrowed<T: Element>(&self, elements: &mut [T]) -> LocalMemory {
        let layout = Layout::flat(T::DTYPE, elements.len());
        let span = self.span(elements.as_mut_bytes().as_mut_ptr(), layout.byte_len());
        LocalMemory::Borrowed(span, layout)
    }

    #[inline(always)]
    fn start_send<T>(
        &self,
        peer: Peer,
        key: Key,
        mut memory: LocalMemory,
        checksum: Result<Option<u32>, ErrorKind>,
        finish: Finish<T>,
    ) -> Operation<T> {
        let (timers, mut key) = (self.timers(&Kind::Send(0)), Some(key));
        Operation::start_in_place(self, finish, |place| {
            let op = place.get_or_insert_with(|| Op::timed("send", Kind::Send(0), timers));
            op.take_in(peer, &mut key, &mut memory);
            op.check_by(checksum);
        })
    }

    #[inline(always)]
    fn start_recv<T>(
        &self,
        peer: Peer,
        key: Key,
        mut memory: LocalMemory,
        finish: Finish<T>,
    ) -> Operation<T> {
        let (timers, mut key) = (self.timers(&Kind::Recv(None)), Some(key));
        Operation::start_in_place(self, finish, |place| {
            let op = place.get_or_insert_with(|| Op::timed("recv", Kind::Recv(None), timers));
            op.take_in(peer, &mut key, &mut memory);
        })
    }

    /// Puts up to [`NOTICE_BYTES`](crate::limits::NOTICE_BYTES) in `peer`'s queue of notices, and
    /// ends once they are there. Notices to one peer arrive in order, and after every write that
    /// had ended.
    pub fn notify(&self, peer: Peer, bytes: &[u8]) -> Operation<()> {
        let op = self.op("notify", Kind::Notify(bytes.to_vec())).with(peer);
        Operation::start(self, op, nothing)
    }

    /// The next notice from any peer. It has no timeout but one that it is given.
    pub fn next_notice(&self) -> Operation<Notice> {
        let op = self.op("next_notice", Kind::Take(Topic::Notices));
        Operation::start(self, op, |node, completions| {
            let peer = its_peer(node, completions)?;
            match std::mem::take(&mut completions[0].output) {
                Output::Notice(bytes) => Ok(Notice { peer, bytes }),
                _ => Err(ErrorKind::Cancelled.into()),
            }
        })
    }
}
