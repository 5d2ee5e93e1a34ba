//! The owner's side of one-sided access: exported tensors and published versions.

use std::sync::Arc;

use cm_endpoint::{Purpose, Registration, Rights, Span};

use super::loans::Terms;
use super::message::Message;
use super::{Chore, Engine, Id, Kind, Op, Target};
use crate::{ErrorKind, Key, Peer, Tensor};

pub(crate) struct Entry {
    pub tensor: Tensor,
    pub checksum: Option<u32>,
}

/// One version of a publication. Each loan keeps it whole, so a new one never waits for readers.
pub(crate) struct Edition {
    pub manifest: Entry,
    pub entries: Vec<Entry>,
}

#[derive(Default)]
pub(super) struct Shelf {
    version: u64,
    edition: Option<Arc<Edition>>,
    askers: Vec<Asker>,
}

/// A reader that waits for a version after `after`.
struct Asker {
    via: Id,
    op: Id,
    after: u64,
}

impl Shelf {
    fn is_unused(&self) -> bool {
        self.version == 0 && self.askers.is_empty()
    }
}

impl Engine {
    pub fn admit_publication(&self, name: &Key) -> Result<(), ErrorKind> {
        name.check().and(self.check_welcome(None, None))
    }

    /// Returns the new version's number.
    pub fn publish(&mut self, name: Key, edition: Edition) -> u64 {
        let (shelf, edition) = (self.shelves.entry(name).or_default(), Arc::new(edition));
        shelf.version += 1;
        let (version, old) = (shelf.version, shelf.edition.replace(edition.clone()));
        let askers: Vec<_> = shelf
            .askers
            .extract_if(.., |asker| asker.after < version)
            .collect();
        for Asker { via, op, .. } in askers {
            self.grant_entry(via, op, version, &edition, &edition.manifest);
        }
        self.retire(old);
        version
    }

    pub fn unpublish(&mut self, name: &Key) {
        let old = self
            .shelves
            .get_mut(name)
            .and_then(|shelf| shelf.edition.take());
        self.retire(old);
    }

    pub(super) fn clear_shelves(&mut self) {
        for shelf in std::mem::take(&mut self.shelves).into_values() {
            self.retire(shelf.edition);
        }
    }

    fn retire(&mut self, edition: Option<Arc<Edition>>) {
        self.signals
            .chores
            .extend(edition.map(|edition| Chore::DropKeep(edition)));
    }

    pub(super) fn asked(&mut self, via: Id, from: Peer, op: Id, target: Target, lasting: bool) {
        let Some((bytes, registration)) = self.registration_for_grant(via, &target, lasting) else {
            return self.grant(via, from, op, target, lasting, None);
        };
        let grant = move |engine: &mut Self, span: Span| {
            if engine.links.is_connected(via) {
                engine.grant(via, from, op, target, lasting, Some(span.clone()));
            }
            engine.signals.chores.push(Chore::DropLoan(span, None));
        };
        self.in_background(bytes, || registration.run(), grant);
    }

    fn registration_for_grant(
        &mut self,
        via: Id,
        target: &Target,
        lasting: bool,
    ) -> Option<(usize, Registration)> {
        let (span, writable) = match target {
            Target::Export(export) => match self.running(*export)? {
                op @ &mut Op {
                    kind: Kind::Export { writable, .. },
                    ..
                } => (op.span(), writable && lasting),
                _ => return None,
            },
            Target::Manifest { .. } => return None,
            Target::Published { name, index, .. } => {
                let entry = self
                    .shelves
                    .get(name)?
                    .edition
                    .as_ref()?
                    .entries
                    .get(*index)?;
                (entry.tensor.storage.span(), false)
            }
        };
        // SAFETY: the span holds its tensor's region, and only a writable tensor is exported so.
        let registration = unsafe { self.registration(via, &span, Purpose::Lease(writable)) }?;
        Some((span.len(), registration))
    }

    /// `registered` is an export's memory, if a registration has been made for this grant.
    fn grant(
        &mut self,
        via: Id,
        from: Peer,
        op: Id,
        target: Target,
        lasting: bool,
        registered: Option<Span>,
    ) {
        let served = self
            .check_welcome(Some(from), None)
            .and_then(|()| match target {
                Target::Export(export) => {
                    self.grant_export(via, from, op, export, lasting, registered)
                }
                Target::Manifest { name, after } => {
                    name.check()?;
                    let shelf = self.shelves.entry(name).or_default();
                    match (shelf.version, shelf.edition.clone()) {
                        (version, Some(edition)) if version > after => {
                            self.grant_entry(via, op, version, &edition, &edition.manifest)
                        }
                        _ => shelf.askers.push(Asker { via, op, after }),
                    }
                    Ok(())
                }
                Target::Published {
                    name,
                    version,
                    index,
                } => {
                    let shelf = self
                        .shelves
                        .get(&name)
                        .filter(|shelf| shelf.version == version);
                    let edition = shelf
                        .and_then(|shelf| shelf.edition.clone())
                        .ok_or(ErrorKind::Superseded { version })?;
                    let entry = edition.entries.get(index).ok_or(ErrorKind::LeaseEnded)?;
                    self.grant_entry(via, op, version, &edition, entry);
                    Ok(())
                }
            });
        if served.is_err() {
            self.links.answer(via, op, &served);
        }
    }

    fn grant_entry(
        &mut self,
        via: Id,
        op: Id,
        version: u64,
        edition: &Arc<Edition>,
        entry: &Entry,
    ) {
        let terms = Terms {
            op: None,
            rights: Rights::Read,
            keep: Some(edition.clone()),
            lasting: false,
        };
        // SAFETY: `keep` holds the edition, which owns the entry's tensor and never writes it.
        if let Some((grant, lease)) = unsafe { self.lend(via, entry.tensor.storage.span(), terms) }
        {
            let (layout, checksum) = (entry.tensor.layout.clone(), entry.checksum);
            self.links.send(
                via,
                &Message::Access {
                    op,
                    grant,
                    version,
                    layout,
                    checksum,
                    lease,
                },
                &[],
            );
        }
    }

    fn grant_export(
        &mut self,
        via: Id,
        from: Peer,
        op: Id,
        id: Id,
        lasting: bool,
        registered: Option<Span>,
    ) -> Result<(), ErrorKind> {
        let export = self.running(id).ok_or(ErrorKind::LeaseEnded)?;
        let Kind::Export {
            writable, shared, ..
        } = export.kind
        else {
            return Err(ErrorKind::LeaseEnded);
        };
        if !shared && export.peer.is_some() {
            return Err(ErrorKind::LeaseEnded);
        }
        export.peer = (!shared).then_some(from);
        let checksum = export.checksum;
        let tensor = export.memory.tensor().ok_or(ErrorKind::LeaseEnded)?;
        let terms = match writable && lasting {
            true => Terms::write(id, tensor.storage.keeper()),
            false => Terms::read(id),
        };
        let span = registered.unwrap_or_else(|| tensor.storage.span());
        let layout = tensor.layout.clone();
        // SAFETY: the span is the operation's memory, which `keep` holds if the peer may write.
        if let Some((grant, lease)) = unsafe { self.lend(via, span, Terms { lasting, ..terms }) } {
            self.links.send(
                via,
                &Message::Access {
                    op,
                    grant,
                    version: 0,
                    layout,
                    checksum,
                    lease,
                },
                &[],
            );
        }
        Ok(())
    }

    pub(super) fn unasked(&mut self, via: Id, op: Id, name: Key) {
        let Some(shelf) = self.shelves.get_mut(&name) else {
            return;
        };
        shelf
            .askers
            .retain(|asker| (asker.via, asker.op) != (via, op));
        if shelf.is_unused() {
            self.shelves.remove(&name);
        }
    }

    pub(super) fn forget_askers(&mut self, via: Id) {
        self.shelves.retain(|_, shelf| {
            shelf.askers.retain(|asker| asker.via != via);
            !shelf.is_unused()
        });
    }
}
