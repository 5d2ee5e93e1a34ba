//! An operation's memory, and the transfers and exposures that use it.

use std::task::Poll;

use cm_endpoint::{Lease, Piece, Span, Transfer};
use mr_registry::{Location, Pool};

use super::op::MemoryUse;
use super::{Kind, Op, OpPoll};
use crate::engine::Id;
use crate::engine::resources::{Permission, Resources};
use crate::tensor::anywhere;
use crate::{Layout, Tensor};

/// Who owns the bytes that an operation reads or fills. A [`Span`] describes them.
pub(crate) enum LocalMemory {
    /// If any is needed, it comes from this pool, or else from the node's own.
    Unallocated(Option<Pool>),
    Owned(Tensor),
    /// The starter keeps it valid until the operation is done.
    Borrowed(Span, Layout),
}

impl LocalMemory {
    /// Bytes that the starter keeps valid.
    pub fn bytes(span: Span) -> Self {
        let layout = Layout::flat(crate::DType::U8, span.len());
        Self::Borrowed(span, layout)
    }

    pub fn take(&mut self) -> Self {
        std::mem::replace(self, Self::Unallocated(None))
    }

    pub fn layout(&self) -> Option<&Layout> {
        match self {
            Self::Unallocated(_) => None,
            Self::Owned(tensor) => Some(&tensor.layout),
            Self::Borrowed(_, layout) => Some(layout),
        }
    }

    pub fn len(&self) -> usize {
        self.layout().map_or(0, Layout::byte_len)
    }

    /// Its first byte, unless it is on a device. This costs less than a span.
    pub fn host_ptr(&self) -> Option<*mut u8> {
        match self {
            Self::Unallocated(_) => None,
            Self::Owned(tensor) => (tensor.location() == Location::Host).then(|| tensor.as_ptr()),
            Self::Borrowed(span, _) => Some(span.as_ptr()),
        }
    }

    pub fn span(&self) -> Span {
        match self {
            Self::Unallocated(_) => anywhere::span_of(&[]),
            Self::Owned(tensor) => tensor.storage.span(),
            Self::Borrowed(span, _) => span.clone(),
        }
    }

    pub fn tensor(&mut self) -> Option<&mut Tensor> {
        match self {
            Self::Owned(tensor) => Some(tensor),
            _ => None,
        }
    }

    /// Takes it if it is a tensor.
    pub fn take_tensor(&mut self) -> Option<Tensor> {
        self.tensor()?;
        match self.take() {
            Self::Owned(tensor) => Some(tensor),
            _ => None,
        }
    }

    pub fn is_borrowed(&self) -> bool {
        matches!(self, Self::Borrowed(..))
    }
}

impl Op {
    /// Its memory, for a transfer or an exposure.
    #[inline]
    pub fn span(&self) -> Span {
        (self.registered.as_deref().cloned()).unwrap_or_else(|| self.memory.span())
    }

    /// How many bytes it moves.
    pub(super) fn bytes(&self) -> usize {
        self.kind.moved_bytes(self.memory.len())
    }

    pub fn is_preparing(&self) -> bool {
        self.memory_use == MemoryUse::Preparing
    }

    pub fn is_transferring(&self) -> bool {
        self.memory_use == MemoryUse::Transferring
    }

    /// Whether it can use a lease that the peer on `via` has sent.
    pub fn can_take_lease(&self, via: Id) -> bool {
        self.via == Some(via) && self.lease.is_none() && self.memory_use == MemoryUse::Idle
    }

    /// Whether a link, another thread or a batch has memory that it cannot be done without.
    pub(super) fn is_using_memory(&self) -> bool {
        self.is_transferring()
            || self.is_preparing() && self.memory.is_borrowed()
            || matches!(self.kind, Kind::Export(terms) if terms.batches > 0)
    }

    /// Starts a transfer over its memory, whose token is its id.
    pub fn start_transfer(&mut self, transfer: Transfer, res: &mut Resources) -> OpPoll {
        let connection = self.via.and_then(|via| res.links.connection(via));
        let connection = connection.ok_or(cm_endpoint::Error::Closed)?;
        // SAFETY: the operation has the sole use of its memory, and is not done, nor is its lease
        // or window released, while it is transferring.
        unsafe { connection.start(transfer) }?;
        self.memory_use = MemoryUse::Transferring;
        Poll::Pending
    }

    /// Starts to read `piece` of a lease into its memory.
    pub fn start_read(&mut self, lease: &Lease, piece: Piece, res: &mut Resources) -> OpPoll {
        let read = Transfer::read(self.id.token(), lease, self.span(), &[piece]);
        self.start_transfer(read, res)
    }

    /// The link has reported its transfer's end, or has gone.
    pub fn transfer_ended(&mut self) {
        if self.is_transferring() {
            self.memory_use = MemoryUse::Idle;
        }
    }

    /// Opens `span` to the peer on `via` until the operation ends, unless that is not connected.
    ///
    /// # Safety
    /// `span` is valid until the operation is done, or the permission keeps it alive. It is the
    /// latter if it allows writing that cannot be revoked.
    pub unsafe fn expose(
        &mut self,
        via: Id,
        span: Span,
        mut permission: Permission,
        res: &mut Resources,
    ) -> Option<(Id, Lease)> {
        permission.op = Some(self.id);
        // SAFETY: an operation revokes its exposures before it is done.
        let opened = unsafe { res.expose(via, span, permission) };
        opened.inspect(|&(exposure, _)| self.exposures.push(exposure))
    }

    pub fn exposures(&self) -> &[Id] {
        &self.exposures
    }

    pub fn exposure_released(&mut self, exposure: Id) {
        self.exposures.retain(|other| *other != exposure);
    }

    /// Revokes its exposures, and goes on waiting for those that may still be written.
    pub fn revoke_exposures(&mut self, res: &mut Resources) {
        let gives_tensor_back = self.memory.tensor().is_some();
        self.exposures.retain(|&mut exposure| {
            let may_be_written = res.exposures.revoke(exposure, &mut res.links);
            gives_tensor_back && may_be_written
        });
    }
}
