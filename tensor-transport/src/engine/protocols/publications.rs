//! The publisher's side of sets of tensors that change by whole versions.

use std::sync::Arc;

use cm_endpoint::{Purpose, Span};

use crate::engine::message::{Ask, Grant, Message, Target};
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
        let (exposure, lease) = unsafe { res.expose(via, span, permission) }?;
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

    /// The memory that a grant would open, unless that is only a manifest.
    pub fn memory(&self, target: &Target) -> Option<(Span, Purpose)> {
        let Target::Published { name, index, .. } = target else {
            return None;
        };
        let it = self.0.get(name)?.newest.as_ref()?.tensors.get(*index)?;
        Some((it.tensor.storage.span(), Purpose::Lease(false)))
    }

    /// A manifest is granted once there is a version that the reader does not have.
    pub fn grant(&mut self, via: Id, ask: &Ask, res: &mut Resources) -> Result<(), ErrorKind> {
        let reader = (via, ask.op);
        let granted = match ask.target {
            Target::Manifest { ref name, after } => {
                name.check()?;
                let state = self.0.entry(name.clone()).or_default();
                if state.newest.is_none() || state.number <= after {
                    state.waiting_readers.push((reader, after));
                    return Ok(());
                }
                state.grant(reader, None, res)
            }
            Target::Published {
                ref name,
                version,
                index,
            } => {
                let state = self.0.get(name).filter(|it| it.newest.is_some());
                let state = state.filter(|it| it.number == version);
                (state.ok_or(ErrorKind::Superseded { version })?).grant(reader, Some(index), res)
            }
            Target::Export(_) => None,
        };
        granted.ok_or(ErrorKind::LeaseEnded)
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
