//! The holder's side of an exported tensor.

use cm_endpoint::Piece;
use smallvec::SmallVec;

use crate::engine::{Direction, Id, Kind, LocalMemory, Op, Output, RmaBatch, Target, Usage};
use crate::node::its_peer;
use crate::operation::nothing;
use crate::{
    Descriptor, Element, ErrorKind, Layout, Node, Operation, Pages, Peer, Result, Tensor, View,
};

/// A scatter-gather list: pieces, such as the pages of a KV cache, that move in one call.
#[doc(alias("scatter-gather list", "SGL"))]
#[derive(Clone, Debug, Default)]
pub struct Batch {
    pieces: SmallVec<[Piece; 1]>,
    notice: Option<Vec<u8>>,
}

impl Batch {
    /// A batch of `pieces`, whose offsets and lengths count bytes. They move in no fixed order.
    pub fn new(pieces: impl IntoIterator<Item = Piece>) -> Self {
        Self {
            pieces: pieces.into_iter().collect(),
            notice: None,
        }
    }

    /// Once every piece has moved, gives the owner this [`Notice`](crate::Notice).
    #[must_use]
    pub fn notify(self, bytes: &[u8]) -> Self {
        Self {
            notice: Some(bytes.to_vec()),
            ..self
        }
    }
}

/// An RMA window: a peer's exported tensor, held open.
///
/// Dropping it releases the lease, once the operations that
/// have started are over. If a write has failed, the owner's [`released`](crate::Export::released)
/// fails too.
///
/// On RDMA and shared memory, the owner's CPU takes no part in a read or a write between pool
/// tensors.
#[derive(Debug)]
#[doc(alias = "RMA window")]
pub struct Remote {
    node: Node,
    owner: Peer,
    window: Id,
    layout: Layout,
    writable: bool,
}

impl Node {
    /// Reads an exported tensor into pool memory, and releases it.
    pub fn fetch(&self, descriptor: &Descriptor) -> Operation<Tensor> {
        self.start_on(self.ask("fetch", descriptor, Usage::Fetch(None)), None)
    }

    /// Like [`fetch`](Self::fetch), into `tensor`, which comes back in the exported one's shape.
    pub fn fetch_into(&self, descriptor: &Descriptor, tensor: Tensor) -> Operation<Tensor> {
        let op = self.ask("fetch", descriptor, Usage::Fetch(None));
        self.start_on(op, Some(tensor))
    }

    fn ask(&self, name: &'static str, descriptor: &Descriptor, usage: Usage) -> Op {
        let kind = Kind::Ask(Target::Export(descriptor.lease), usage);
        self.op(name, kind).with(descriptor.owner())
    }

    /// Takes hold of an exported tensor, to read and write parts of it for as long as needed.
    pub fn open(&self, descriptor: &Descriptor) -> Operation<Remote> {
        let op = self.ask("open", descriptor, Usage::Open);
        Operation::start(self, op, |node, completions| {
            match std::mem::take(&mut completions[0].output) {
                Output::Window(window, layout, writable) => Ok(Remote {
                    node: node.clone(),
                    owner: its_peer(node, completions)?,
                    window,
                    layout,
                    writable,
                }),
                _ => Err(ErrorKind::LeaseEnded.into()),
            }
        })
    }
}

impl Remote {
    /// The node that exported it.
    pub fn owner(&self) -> Peer {
        self.owner
    }

    /// Its dtype and shape.
    pub fn layout(&self) -> &Layout {
        &self.layout
    }

    /// Whether it may be written.
    pub fn is_writable(&self) -> bool {
        self.writable
    }

    /// Reads the batch into `local`, which comes back when all of it has arrived. If a piece lies
    /// outside either tensor, none moves.
    pub fn read(&self, batch: Batch, local: Tensor) -> Operation<Tensor> {
        (self.node).start_on(self.op(Direction::Read, batch), Some(local))
    }

    /// Writes the batch from `local`, which comes back when all of it is in the owner's memory.
    pub fn write(&self, batch: Batch, local: Tensor) -> Operation<Tensor> {
        (self.node).start_on(self.op(Direction::Write, batch), Some(local))
    }

    /// Like [`read`](Self::read) into borrowed elements, and blocks.
    ///
    /// # Errors
    /// If a piece is out of range, the lease has ended, or the node's timeout passes.
    pub fn read_slice<T: Element>(&self, batch: Batch, local: &mut [T]) -> Result<()> {
        let op = self.op(Direction::Read, batch);
        self.node.run_on(op, self.node.borrowed(local))
    }

    /// Like [`write`](Self::write) from borrowed elements in their logical order, and blocks.
    ///
    /// # Errors
    /// As [`read_slice`](Self::read_slice), and if the tensor may not be written.
    pub fn write_from<'a>(&self, batch: Batch, local: impl Into<View<'a>>) -> Result<()> {
        let op = self.op(Direction::Write, batch);
        self.node.run_on(op, self.node.source(&local.into())?)
    }

    /// # Safety
    /// Until the result is ready or dropped, `local` is valid and writable, and nothing else touches
    /// the batch's pieces of it.
    pub(crate) unsafe fn read_span(&self, batch: Batch, local: cm_endpoint::Span) -> Operation<()> {
        let op = self.op(Direction::Read, batch);
        Operation::start(&self.node, op.over(LocalMemory::bytes(local)), nothing)
    }

    /// Like [`read`](Self::read) into one of this node's own writable exports, whose other pages stay
    /// in use. It fails with [`ErrorKind::LeaseEnded`] if that export ends first.
    pub fn read_pages<'a>(&self, batch: Batch, local: impl Into<Pages<'a>>) -> Operation<()> {
        self.move_pages(Direction::Read, batch, local.into())
    }

    /// Like [`write`](Self::write) from one of this node's own exports, whose other pages stay in
    /// use. Leave the batch's pages alone until it has ended. It fails with
    /// [`ErrorKind::LeaseEnded`] if that export ends first.
    pub fn write_pages<'a>(&self, batch: Batch, local: impl Into<Pages<'a>>) -> Operation<()> {
        self.move_pages(Direction::Write, batch, local.into())
    }

    fn move_pages(&self, direction: Direction, batch: Batch, local: Pages<'_>) -> Operation<()> {
        match local.alias(&self.node) {
            Ok((export, alias)) => {
                let op = self.op_on(Some(export), direction, batch);
                Operation::start(&self.node, op.over(LocalMemory::Owned(alias)), nothing)
            }
            Err(error) => Operation::refused(&self.node, error.during(direction.name()), None),
        }
    }

    fn op(&self, direction: Direction, batch: Batch) -> Op {
        self.op_on(None, direction, batch)
    }

    fn op_on(&self, export: Option<Id>, direction: Direction, batch: Batch) -> Op {
        let Batch { pieces, notice } = batch;
        let batch = RmaBatch {
            window: self.window,
            direction,
            pieces,
            notice,
            export,
        };
        (self.node.op(direction.name(), Kind::Rma(batch))).with(self.owner)
    }
}

impl Drop for Remote {
    fn drop(&mut self) {
        if let Ok(mut engine) = self.node.driver().lock() {
            engine.close_window(self.window, !std::thread::panicking());
        }
    }
}
