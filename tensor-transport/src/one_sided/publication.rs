//! The publisher's side of a set of tensors that changes by whole versions.

use std::collections::{BTreeMap, HashSet};

use serde::{Deserialize, Serialize};

use crate::engine::{Edition, Entry};
use crate::{Error, ErrorKind, Failure, Key, Layout, Node, Result, Tensor, View};

/// What a version holds.
#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Manifest {
    pub tensors: Vec<(String, Layout)>,
    pub metadata: BTreeMap<String, String>,
}

/// Named tensors that are to be [published](Node::publish) as one version.
#[derive(Debug, Default)]
#[must_use]
pub struct Publication {
    tensors: Vec<(String, Tensor)>,
    metadata: BTreeMap<String, String>,
}

impl Publication {
    /// An empty one.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a tensor. Readers list them in this order.
    pub fn tensor(mut self, name: impl Into<String>, tensor: Tensor) -> Self {
        self.tensors.push((name.into(), tensor));
        self
    }

    /// Adds a line of text that readers get with the list, such as the training step.
    pub fn metadata(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.metadata.insert(name.into(), value.into());
        self
    }

    fn manifest(&self, node: &Node) -> Result<Tensor> {
        let mut names = HashSet::new();
        if let Some((name, _)) = self.tensors.iter().find(|(name, _)| !names.insert(name)) {
            return Err(ErrorKind::Duplicate {
                what: "tensor",
                name: name.clone(),
            }
            .into());
        }
        let tensors = self
            .tensors
            .iter()
            .map(|(name, tensor)| (name.clone(), tensor.layout.clone()));
        let manifest = Manifest {
            tensors: tensors.collect(),
            metadata: self.metadata.clone(),
        };
        node.copy_of(&View::from(
            &postcard::to_stdvec(&manifest).unwrap_or_default(),
        ))
    }
}

impl Node {
    /// Makes `publication` the newest version under `name`, and returns its number, from 1 up.
    ///
    /// It never waits for readers. The tensors of the version before are dropped once the reads of
    /// them that have begun are over.
    ///
    /// # Errors
    /// If two tensors have one name, or the node has been closed or aborted.
    pub fn publish(&self, name: &str, publication: Publication) -> Result<u64, Failure> {
        let name = Key::from(name);
        let refuse = |error: Error, tensors: Vec<Tensor>| {
            Failure::new(
                error.during("publish").with(None, Some(name.clone())),
                tensors,
            )
        };
        let manifest = publication.manifest(self);
        let tensors = publication.tensors.into_iter().map(|(_, tensor)| tensor);
        let manifest = match manifest {
            Ok(manifest) => manifest,
            Err(error) => return Err(refuse(error, tensors.collect())),
        };
        let entry = |tensor: Tensor| Entry {
            checksum: self.checksum(tensor.as_bytes()),
            tensor,
        };
        let edition = Edition {
            manifest: entry(manifest),
            entries: tensors.map(entry).collect(),
        };

        let published = match self
            .driver()
            .lock()
            .and_then(|engine| Ok(engine.admit_publication(&name).map(|()| engine)?))
        {
            Ok(mut engine) => Ok(engine.publish(name.clone(), edition)),
            Err(error) => Err(refuse(
                error,
                edition
                    .entries
                    .into_iter()
                    .map(|entry| entry.tensor)
                    .collect(),
            )),
        };
        // The old version is dropped here, with the engine unlocked.
        published.map(|(version, _old)| version)
    }

    /// Withdraws the newest version under `name`. Readers wait for the next, whose number follows on.
    pub fn unpublish(&self, name: &str) {
        let old = self
            .driver()
            .lock()
            .map(|mut engine| engine.unpublish(&name.into()));
        drop(old);
    }
}
