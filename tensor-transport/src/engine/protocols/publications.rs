//! The publisher's side of sets of tensors that change by whole versions.

use std::sync::Arc;

use cm_endpoint::Span;

use crate::engine::message::{Grant, Message};
use crate::engine::resources::{Deferred, Permission, Resources};
use crate::engine::{Id, Map};
use crate::{ErrorKind, Key, Tensor};

pub(crate) struct PublishedTensor {
    pub tensor: Tensor,
    pub checksum: Option<u32>,
}

/// Each exposure keeps it whole, so a new version never waits for readers.
pub(crate) struct PublishedVersion {
    pub manifest: PublishedTensor,
    pub tensors: Vec<PublishedTensor>,
}

/// A reader's connection, and its operation.
type Reader = (Id, Id);

#[derive(Default)]
struct PublicationState {
    number: u64,
    newest: Option<Arc<PublishedVersion>>,
    /// Each waits for a version after this number.
    waiting_readers: Vec<(Reader, u64)>,
}

impl PublicationState {
    /// Grants the tensor at `index` of the newest version, or else its manifest.
    fn grant(&self, (via, op): Reader, index: Option<usize>, res: &mut Resources) -> Option<()> {
        let newest = self.newest.as_ref()?;
        let it = index.map_or(Some(&newest.manifest), |index| newest.tensors.get(index))?;
        let (span, mut permission) = (it.tensor.storage.span(), Permission::READ);
        permission.keep_alive = Some(newest.clone());
        // SAFETY: the permission holds the version, which owns the tensor and never writes it.
        let (exposure, lease) = unsafe {
            res.exposures
                .open(via, span, None, permission, &mut res.links)
        }?;
        let layout = it.tensor.layout.clone();
        let grant = Grant {
            op,
            exposure,
            version: self.number,
            layout,
            checksum: it.checksum,
            lease,
        };
        res.links.send(via, &Message::Grant(grant), &[]);
        Some(())
    }

    fn withdraw(&mut self, res: &mut Resources) {
        (res.signals.deferred).extend(self.newest.take().map(|it| Deferred::DropOwner(it)));
    }

    /// Forgets the readers that pass `test`, and returns whether it is still of any use.
    fn forget_readers(&mut self, test: impl Fn(Reader) -> bool) -> bool {
        self.waiting_readers.retain(|&(reader, _)| !test(reader));
        self.number > 0 || !self.waiting_readers.is_empty()
    }
}

#[derive(Default)]
pub(crate) struct Publications(Map<Key, PublicationState>);

impl Publications {
    /// Returns the new version's number.
    pub fn publish(&mut self, name: Key, version: PublishedVersion, res: &mut Resources) -> u64 {
        let state = self.0.entry(name).or_default();
        state.withdraw(res);
        let number = state.number + 1;
        (state.number, state.newest) = (number, Some(Arc::new(version)));
        let served = Vec::from_iter(state.waiting_readers.extract_if(.., |it| it.1 < number));
        for (reader, _) in served {
            state.grant(reader, None, res);
        }
        number
    }

    pub fn unpublish(&mut self, name: &Key, res: &mut Resources) {
        if let Some(state) = self.0.get_mut(name) {
            state.withdraw(res);
        }
    }

    pub fn clear(&mut self, res: &mut Resources) {
        self.0.drain().for_each(|(_, mut it)| it.withdraw(res));
    }

    /// The memory that a grant of this tensor would open.
    pub fn memory(&self, name: &Key, index: usize) -> Option<Span> {
        let newest = self.0.get(name)?.newest.as_ref()?;
        Some(newest.tensors.get(index)?.tensor.storage.span())
    }

    /// Grants the manifest of the first version after `after`, now or when there is one.
    pub fn grant_manifest(&mut self, reader: Reader, name: &Key, after: u64, res: &mut Resources) {
        let state = self.0.entry(name.clone()).or_default();
        match state.newest.is_some() && state.number > after {
            true => drop(state.grant(reader, None, res)),
            false => state.waiting_readers.push((reader, after)),
        }
    }

    pub fn grant_tensor(
        &self,
        reader: Reader,
        name: &Key,
        version: u64,
        index: usize,
        res: &mut Resources,
    ) -> Result<(), ErrorKind> {
        let state = (self.0.get(name)).filter(|it| it.number == version && it.newest.is_some());
        let state = state.ok_or(ErrorKind::Superseded { version })?;
        (state.grant(reader, Some(index), res)).ok_or(ErrorKind::LeaseEnded)
    }

    pub fn reader_gave_up(&mut self, reader: Reader, name: &Key) {
        if (self.0.get_mut(name)).is_some_and(|state| !state.forget_readers(|it| it == reader)) {
            self.0.remove(name);
        }
    }

    pub fn connection_ended(&mut self, via: Id) {
        (self.0).retain(|_, state| state.forget_readers(|it| it.0 == via));
    }
}
