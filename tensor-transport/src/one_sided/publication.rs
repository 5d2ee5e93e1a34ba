//! The publisher's side of a set of tensors that changes by whole versions.

use std::collections::{BTreeMap, HashMap, HashSet};

use serde::{Deserialize, Serialize};

use crate::engine::{Engine, PublishedTensor, PublishedVersion};
use crate::{ErrorKind, Failure, Key, Layout, Node, Result, Tensor, View};

/// What a version holds.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Manifest {
    pub tensors: Vec<Listed>,
    pub metadata: BTreeMap<String, String>,
}

impl Manifest {
    /// Also gives each name's place in the list. No name may come twice.
    pub fn decode(bytes: &[u8]) -> Option<(Self, HashMap<String, usize>)> {
        let manifest: Self = postcard::from_bytes(bytes).ok()?;
        let names = manifest.tensors.iter().map(|listed| listed.name.clone());
        let index = HashMap::from_iter(names.zip(0..));
        (index.len() == manifest.tensors.len()).then_some((manifest, index))
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Listed {
    pub name: String,
    pub layout: Layout,
    pub checksum: Option<u32>,
}

/// Named tensors that are to be [published](Node::publish) as one version.
#[derive(Debug, Default)]
#[must_use]
pub struct Publication {
    tensors: Vec<(String, Tensor)>,
    metadata: BTreeMap<String, String>,
    mappable: bool,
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

    /// Lets readers on this host [map](crate::Version::map) the tensors. Publishing then copies
    /// them, once, into memory that nobody can change, and drops the originals.
    pub fn mappable(self) -> Self {
        Self {
            mappable: true,
            ..self
        }
    }

    fn manifest(&mut self, node: &Node) -> Result<Manifest> {
        let mut names = HashSet::new();
        if let Some((name, _)) = self.tensors.iter().find(|(name, _)| !names.insert(name)) {
            return Err(ErrorKind::Duplicate {
                what: "tensor",
                name: name.clone(),
            }
            .into());
        }
        let list = |(name, tensor): &(String, Tensor)| {
            tensor.synchronize(node.timeout())?;
            Ok(Listed {
                name: name.clone(),
                layout: tensor.layout.clone(),
                checksum: node.checksum(tensor)?,
            })
        };
        Ok(Manifest {
            tensors: self.tensors.iter().map(list).collect::<Result<_>>()?,
            metadata: std::mem::take(&mut self.metadata),
        })
    }

    fn sealed_copies(&self, node: &Node) -> Result<Vec<Tensor>> {
        let tensors = || self.tensors.iter().map(|(_, tensor)| tensor);
        let sealed = node.pool().registry().seal(
            &tensors()
                .map(Tensor::as_bytes)
                .collect::<Result<Vec<_>>>()?,
        )?;
        sealed
            .into_iter()
            .zip(tensors())
            .map(|(buffer, tensor)| Tensor::from_buffer(buffer, tensor.layout.clone()))
            .collect()
    }

    fn take_tensors(&mut self) -> Vec<Tensor> {
        self.tensors.drain(..).map(|(_, tensor)| tensor).collect()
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
    pub fn publish(&self, name: &str, mut publication: Publication) -> Result<u64, Failure> {
        self.try_publish(name.into(), &mut publication)
            .map_err(|error| {
                Failure::new(
                    error.during("publish").with(None, Some(name.into())),
                    publication.take_tensors(),
                )
            })
    }

    fn try_publish(&self, name: Key, publication: &mut Publication) -> Result<u64> {
        let manifest = publication.manifest(self)?;
        let list = self.packed(&View::from(
            &postcard::to_stdvec(&manifest).unwrap_or_default(),
        ))?;
        let list = PublishedTensor {
            checksum: self.checksum(&list)?,
            tensor: list,
        };
        let sealed = publication
            .mappable
            .then(|| publication.sealed_copies(self))
            .transpose()?;

        let mut engine = self.driver().lock()?;
        let Engine {
            publications, res, ..
        } = &mut *engine;
        name.check().and(res.aborts.check(None, None))?;
        let tensors = sealed
            .unwrap_or_else(|| publication.take_tensors())
            .into_iter()
            .zip(&manifest.tensors);
        let tensors = tensors
            .map(|(tensor, listed)| PublishedTensor {
                tensor,
                checksum: listed.checksum,
            })
            .collect();
        let manifest = list;
        Ok(publications.publish(name, PublishedVersion { manifest, tensors }, res))
    }

    /// Withdraws the newest version under `name`. Readers wait for the next, whose number follows on.
    pub fn unpublish(&self, name: &str) {
        if let Ok(mut engine) = self.driver().lock() {
            let Engine {
                publications, res, ..
            } = &mut *engine;
            publications.unpublish(&name.into(), res);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_that_has_a_name_twice_is_refused() {
        let decode = |names: [&str; 2]| {
            let tensors = names.map(|name| (name, Layout::flat(crate::DType::U8, 1), None::<u32>));
            Manifest::decode(&postcard::to_stdvec(&(&tensors[..], 0u8)).unwrap())
        };
        assert!(decode(["a", "b"]).is_some());
        assert!(decode(["a", "a"]).is_none());
    }
}
