//! The owner's side of an exported tensor.

use std::time::{Duration, Instant};

use cm_endpoint::Span;
use serde::{Deserialize, Serialize};

use super::out_of_range;
use crate::engine::{ExportTerms, Id, Kind, Op};
use crate::tensor::anywhere;
use crate::{ErrorKind, Failure, Node, Operation, Peer, Result, Tensor};

/// Bytes copied with the engine locked, so that traffic gets its turn.
const COPY_BYTES: usize = 1 << 20;

/// A remote memory descriptor, which names an exported tensor. Send it over any channel, with serde
/// or [as bytes](Self::to_bytes).
///
/// It holds an address, an incarnation and a lease id, and is of no use without the key.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[doc(alias = "remote memory descriptor")]
pub struct Descriptor {
    pub(super) owner: Peer,
    pub(super) lease: Id,
}

impl Descriptor {
    /// The node that exported the tensor.
    pub fn owner(&self) -> Peer {
        self.owner
    }

    /// At most 48 bytes.
    pub fn to_bytes(&self) -> Vec<u8> {
        postcard::to_stdvec(self).unwrap_or_default()
    }

    /// The inverse of [`to_bytes`](Self::to_bytes).
    ///
    /// # Errors
    /// If the bytes are anything else.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        match postcard::take_from_bytes(bytes) {
            Ok((descriptor, [])) => Ok(descriptor),
            _ => Err(ErrorKind::Malformed("descriptor").into()),
        }
    }
}

/// The terms of an export. By default one holder may read it, within the node's timeout.
#[derive(Clone, Copy, Debug, Default)]
#[must_use]
pub struct ExportOptions {
    writable: bool,
    shared: bool,
    lifetime: Option<Duration>,
}

impl ExportOptions {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// Holders may write to it as well. If parts of it are used again for other requests, give each
    /// request a [grant](Export::grant) in place of the export's own descriptor.
    pub fn writable(self) -> Self {
        Self {
            writable: true,
            ..self
        }
    }

    /// Any number of holders may come and go. It then lasts until it is withdrawn, unless it is
    /// given a [lifetime](Self::expires_in).
    pub fn shared(self) -> Self {
        Self {
            shared: true,
            ..self
        }
    }

    /// The lease ends after this long, with [`ErrorKind::Timeout`].
    pub fn expires_in(self, lifetime: Duration) -> Self {
        Self {
            lifetime: Some(lifetime),
            ..self
        }
    }
}

/// A tensor that is open to whoever holds its [`Descriptor`]. Dropping it withdraws the tensor.
#[derive(Debug)]
#[must_use = "dropping an export withdraws it"]
pub struct Export {
    descriptor: Descriptor,
    start: usize,
    pub(super) writable: bool,
    /// Taken by the calls that consume the export.
    operation: Option<Operation<Tensor>>,
}

impl Node {
    /// Exposes `tensor` to one holder, who [fetches](Self::fetch) it.
    ///
    /// # Errors
    /// If the node has been closed or aborted.
    #[doc(alias = "expose")]
    pub fn export(&self, tensor: Tensor) -> Result<Export, Failure> {
        self.export_with(tensor, ExportOptions::new())
    }

    /// Like [`export`](Self::export), on other terms.
    ///
    /// # Errors
    /// Also if a read-only tensor is to be written.
    pub fn export_with(&self, tensor: Tensor, options: ExportOptions) -> Result<Export, Failure> {
        let (writable, shared, lifetime) = (options.writable, options.shared, options.lifetime);
        let expires = lifetime.and_then(|lifetime| Instant::now().checked_add(lifetime));
        let kind = Kind::Export(ExportTerms {
            writable,
            shared,
            expires,
            batches: 0,
        });
        let mut op = match lifetime.is_none() && !shared {
            true => self.op("export", kind),
            false => Op::new("export", kind, lifetime),
        };
        // A holder may ask at any moment from now on.
        let passed = tensor.storage.fences.wait_at_most(self.timeout());
        op.check_by(passed.and_then(|()| match writable {
            true => Ok(None),
            false => self.checksum(&tensor),
        }));
        let start = tensor.as_ptr().expose_provenance();
        let (lease, operation) = self.start_on(op, Some(tensor)).admitted()?;
        Ok(Export {
            descriptor: Descriptor {
                owner: self.peer(),
                lease,
            },
            start,
            writable,
            operation: Some(operation),
        })
    }
}

impl Export {
    /// What to give to a holder.
    pub fn descriptor(&self) -> Descriptor {
        self.descriptor
    }

    /// Gives the tensor back once the lease has ended: by the holder's release, or as a failure by
    /// its death or by expiry. If this handle is dropped, the lease runs its course all the same.
    pub fn released(mut self) -> Operation<Tensor> {
        self.operation
            .take()
            .expect("only this takes the operation")
    }

    /// Ends the lease now, and gives the tensor back once no holder can write to it. The holders'
    /// operations fail with [`ErrorKind::LeaseEnded`].
    pub fn withdraw(self) -> Operation<Tensor> {
        let operation = self.released();
        operation.conclude();
        operation
    }

    /// The tensor's first byte, for a framework that uses the memory in place while peers read and
    /// write other parts of it. It is valid until the lease ends.
    pub fn as_ptr(&self) -> *mut u8 {
        std::ptr::with_exposed_provenance_mut(self.start)
    }

    /// Copies bytes out of the tensor, from `offset` on. A peer's notice says when they are whole:
    /// bytes that a peer is writing meanwhile come out as any mix of old and new.
    ///
    /// # Errors
    /// If the range is not in the tensor.
    pub fn read_bytes(&self, offset: usize, into: &mut [u8]) -> Result<()> {
        // SAFETY: `copy` gives valid bytes `there`, and as many from `at` on lie in `into`.
        self.copy(offset, into.len(), |there, at| unsafe {
            let here = Span::foreign(into.as_mut_ptr().add(at), there.len());
            anywhere::copy(there, &here)
        })
    }

    /// Copies bytes into a [writable](ExportOptions::writable) tensor, from `offset` on.
    ///
    /// # Errors
    /// If it is not writable, or the range is not in it.
    pub fn write_bytes(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        if !self.writable {
            return Err(ErrorKind::ReadOnly.into());
        }
        // SAFETY: as in `read_bytes`, and an export is writable only if its tensor is.
        self.copy(offset, bytes.len(), |there, at| unsafe {
            anywhere::copy(&anywhere::span_of(&bytes[at..][..there.len()]), there)
        })
    }

    pub(super) fn node(&self) -> &Node {
        let operation = self.operation.as_ref();
        operation.expect("only its end takes the operation").node()
    }

    /// The lock keeps this process's own threads from placing a peer's bytes meanwhile.
    fn copy(
        &self,
        offset: usize,
        len: usize,
        mut piece: impl FnMut(&Span, usize) -> Result<(), ErrorKind>,
    ) -> Result<()> {
        let operation = self.operation.as_ref().ok_or(ErrorKind::LeaseEnded)?;
        for at in (0..len.max(1)).step_by(COPY_BYTES) {
            let engine = operation.node().driver().lock()?;
            // An operation that has given its tensor up has no layout.
            let op = engine.ops.get(self.descriptor.lease);
            let op = op.filter(|op| op.memory.layout().is_some());
            let whole = op.ok_or(ErrorKind::LeaseEnded)?.memory.span();
            let span = whole.part(offset, len);
            let span = span.ok_or_else(|| out_of_range("exported", offset, len, whole.len()))?;
            let there = span.part(at, COPY_BYTES.min(len - at));
            there.map_or(Ok(()), |there| piece(&there, at))?;
        }
        Ok(())
    }
}

impl Drop for Export {
    fn drop(&mut self) {
        if let Some(operation) = &self.operation {
            operation.conclude();
        }
    }
}
