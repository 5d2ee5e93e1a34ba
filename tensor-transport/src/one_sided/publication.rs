//! The publisher's side of a set of tensors that changes by whole versions.

use std::collections::{BTreeMap, HashMap, HashSet};

use serde::{Deserialize, Serialize};

use crate::engine::{PublishedTensor, PublishedVersion};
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
        let bytes = Result::<Vec<_>>::from_iter(self.tensors.iter().map(|(_, it)| it.as_bytes()))?;
        let sealed = node.pool().registry().seal(&bytes)?.into_iter();
        let layouts = self.tensors.iter().map(|(_, it)| it.layout.clone());
        Result::from_iter((sealed.zip(layouts)).map(|(it, layout)| Tensor::from_buffer(it, layout)))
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
        let published = self.try_publish(name.into(), &mut publication);
        published.map_err(|error| {
            let error = error.during("publish").with(None, Some(name.into()));
            Failure::new(error, publication.take_tensors())
        })
    }

    fn try_publish(&self, name: Key, publication: &mut Publication) -> Result<u64> {
        let manifest = publication.manifest(self)?;
        let encoded = postcard::to_stdvec(&manifest).unwrap_or_default();
        let tensor = self.packed(&View::from(&encoded))?;
        let (checksum, listed) = (self.checksum(&tensor)?, manifest.tensors.iter());
        let manifest = PublishedTensor { tensor, checksum };
        let sealed = (publication.mappable).then(|| publication.sealed_copies(self));
        let sealed = sealed.transpose()?;

        let mut engine = self.driver().lock()?;
        let (publications, res) = engine.publications();
        name.check().and(res.aborts.check(None, None))?;
        let tensors = sealed.unwrap_or_else(|| publication.take_tensors());
        let tensors = tensors.into_iter().zip(listed.map(|it| it.checksum));
        let tensors =
            Vec::from_iter(tensors.map(|(tensor, checksum)| PublishedTensor { tensor, checksum }));
        Ok(publications.publish(name, PublishedVersion { manifest, tensors }, res))
    }

    /// Withdraws the newest version under `name`. Readers wait for the next, whose number follows on.
    pub fn unpublish(&self, name: &str) {
        if let Ok(mut engine) = self.driver().lock() {
            let (publications, res) = engine.publications();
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
