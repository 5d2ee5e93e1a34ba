//! One request's way into a shared export.

use crate::engine::{Kind, Op};
use crate::operation::nothing;
use crate::{Descriptor, Export, Operation, Result};

/// Access to a shared [`Export`] that ends by itself, such as one request's access to a KV cache.
///
/// Its holders [open](crate::Node::open) its descriptor as they would the export's, and see the
/// whole tensor. Before the request's pages are used for anything else, wait for
/// [`revoke`](Self::revoke) to succeed. Dropping the grant revokes it too, but nothing then says
/// when the last write has landed.
#[derive(Debug)]
#[must_use = "dropping a grant revokes it"]
pub struct Grant {
    descriptor: Descriptor,
    operation: Operation<()>,
}

impl Export {
    /// Opens the tensor to the holders of a new descriptor, on the export's terms, until the grant
    /// or the export ends.
    ///
    /// # Errors
    /// If the export has ended, or is not [shared](crate::ExportOptions::shared).
    pub fn grant(&self) -> Result<Grant> {
        let Descriptor { owner, lease } = self.descriptor();
        let op = Op::new("grant", Kind::Grant(lease), None);
        let (lease, operation) = Operation::start(self.node(), op, nothing).admitted()?;
        Ok(Grant {
            descriptor: Descriptor { owner, lease },
            operation,
        })
    }
}

impl Grant {
    /// What to give to the request's sender.
    pub fn descriptor(&self) -> Descriptor {
        self.descriptor
    }

    /// Ends the grant now. Its holders' operations fail with
    /// [`LeaseEnded`](crate::ErrorKind::LeaseEnded), and other grants go on.
    ///
    /// The operation succeeds only once no more bytes can land through this grant. A holder that
    /// writes the memory directly must first answer or die, so a frozen one makes the operation
    /// time out. After any failure the pages may still be written: keep them aside, and call this
    /// again.
    #[doc(alias = "cancel")]
    pub fn revoke(&self) -> Operation<()> {
        self.operation.conclude();
        let node = self.operation.node();
        let op = node.op("revoke", Kind::Revoke(self.descriptor.lease));
        Operation::start(node, op, nothing)
    }
}
