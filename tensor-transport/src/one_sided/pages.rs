//! An export as the local end of a batch.

use mr_registry::Fence;

use crate::engine::Id;
use crate::tensor::Fences;
use crate::{ErrorKind, Export, Node, Result, Tensor};

/// The local end of [`write_pages`](crate::Remote::write_pages) or
/// [`read_pages`](crate::Remote::read_pages): an `&Export`, or one [after](Export::after) a fence.
pub struct Pages<'a> {
    export: &'a Export,
    fences: Fences,
}

impl Export {
    /// The tensor, for a batch that begins only once a device's work has reached `fence`. Work that
    /// is queued later, such as the next layer, does not hold the batch up.
    #[must_use]
    pub fn after(&self, fence: impl Fence) -> Pages<'_> {
        let mut pages = Pages::from(self);
        pages.fences.add(Box::new(fence));
        pages
    }
}

impl<'a> From<&'a Export> for Pages<'a> {
    fn from(export: &'a Export) -> Self {
        let fences = Fences::default();
        Self { export, fences }
    }
}

impl Pages<'_> {
    /// The export's id, and a tensor over its memory for a batch of `node` that names this id.
    pub(super) fn alias(self, node: &Node) -> Result<(Id, Tensor)> {
        let descriptor = self.export.descriptor();
        if descriptor.owner() != node.peer() {
            return Err(ErrorKind::OtherNode.into());
        }
        let mut engine = node.driver().lock()?;
        let tensor = (engine.ops.running(descriptor.lease)).and_then(|op| op.memory.tensor());
        let Tensor { layout, storage } = tensor.ok_or(ErrorKind::LeaseEnded)?;
        // SAFETY: an export lends no slice, and writes only if it is writable, with the races that
        // its terms allow. The batch is refused unless the export still stands, and the export keeps
        // its tensor until the batch is done, which drops the alias.
        let mut storage = unsafe {
            match self.export.writable {
                true => storage.writable_alias(),
                false => storage.alias(),
            }
        };
        let layout = layout.clone();
        drop(engine);
        storage.fences = self.fences;
        Ok((descriptor.lease, Tensor { layout, storage }))
    }
}

impl std::fmt::Debug for Pages<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Pages").field(self.export).finish()
    }
}
