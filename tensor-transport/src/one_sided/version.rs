//! The reader's side of a published set of tensors.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;

use super::out_of_range;
use super::publication::Manifest;
use crate::engine::{Kind, Op, Output, Target, Usage};
use crate::node::its_peer;
use crate::operation::{Completions, Finish, its_tensor};
use crate::{Element, Error, ErrorKind, Key, Layout, Node, Operation, Peer, Result, Tensor};

/// One version of a publication: its list of tensors, and the means to fetch them.
///
/// Whatever is fetched through it belongs to this version. A read that the publisher has granted
/// finishes; one that it hears of after a newer version is out fails with
/// [`ErrorKind::Superseded`].
#[derive(Debug)]
pub struct Version {
    node: Node,
    publisher: Peer,
    name: Key,
    number: u64,
    manifest: Manifest,
    index: HashMap<String, usize>,
}

impl Node {
    /// The newest version that `publisher` has under `name`. It waits for the first, with no
    /// timeout but one that it is given, as does [`Version::next`].
    pub fn latest(&self, publisher: Peer, name: &str) -> Operation<Version> {
        self.version_after(publisher, name.into(), 0)
    }

    fn version_after(&self, publisher: Peer, name: Key, after: u64) -> Operation<Version> {
        let target = Target::Manifest {
            name: name.clone(),
            after,
        };
        let op = self.op("wait for a version", Kind::Ask(target, Usage::Fetch(None)));
        Operation::start(
            self,
            op.with(publisher).keyed(name),
            Version::from_completions,
        )
    }
}

impl Version {
    fn from_completions(node: &Node, completions: Completions<'_>) -> Result<Self> {
        let (publisher, bytes) = (its_peer(node, completions)?, its_tensor(node, completions)?);
        let manifest = Manifest::decode(bytes.as_bytes()?);
        let (Some((manifest, index)), &Output::Version(number), Some(name)) =
            (manifest, &completions[0].output, completions[0].key.clone())
        else {
            return Err(ErrorKind::Malformed("list of tensors").into());
        };
        Ok(Self {
            node: node.clone(),
            publisher,
            name,
            number,
            manifest,
            index,
        })
    }

    /// Its number.
    pub fn number(&self) -> u64 {
        self.number
    }

    /// The names and layouts of its tensors, in the publisher's order.
    pub fn tensors(&self) -> impl ExactSizeIterator<Item = (&str, &Layout)> {
        self.manifest
            .tensors
            .iter()
            .map(|listed| (listed.name.as_str(), &listed.layout))
    }

    /// A tensor's CRC-32, if the publisher has [checksums](crate::NodeBuilder::checksums) on. Only a
    /// reader that fetches the tensor in ranges needs to check it itself.
    pub fn checksum(&self, name: &str) -> Option<u32> {
        self.manifest.tensors[*self.index.get(name)?].checksum
    }

    /// The publisher's metadata.
    pub fn metadata(&self) -> &BTreeMap<String, String> {
        &self.manifest.metadata
    }

    /// The newest version, once there is one after this.
    pub fn next(&self) -> Operation<Version> {
        self.node
            .version_after(self.publisher, self.name.clone(), self.number)
    }

    /// Reads one tensor into pool memory.
    pub fn fetch(&self, name: &str) -> Operation<Tensor> {
        self.start(self.op(name, None), None)
    }

    /// Reads one tensor into `tensor`, which comes back in the published one's shape.
    pub fn fetch_into(&self, name: &str, tensor: Tensor) -> Operation<Tensor> {
        self.start(self.op(name, None), Some(tensor))
    }

    /// Reads one tensor into borrowed elements, and blocks.
    ///
    /// # Errors
    /// If there is no such tensor, it does not fit, or the version has been superseded.
    pub fn fetch_slice<T: Element>(&self, name: &str, elements: &mut [T]) -> Result<()> {
        (self.node).run_on(self.op(name, None)?, self.node.borrowed(elements))
    }

    /// Reads a range of one tensor's bytes into a new `u8` tensor.
    pub fn fetch_bytes(&self, name: &str, range: Range<usize>) -> Operation<Tensor> {
        self.start(self.op(name, Some(range)), None)
    }

    /// Fills `tensor`, whatever its dtype, with one tensor's bytes from `offset` on.
    pub fn fetch_bytes_into(&self, name: &str, offset: usize, tensor: Tensor) -> Operation<Tensor> {
        let range = offset..offset.saturating_add(tensor.byte_len());
        self.start(self.op(name, Some(range)), Some(tensor))
    }

    /// Reads these tensors side by side, and gives them in the same order.
    pub fn fetch_many(
        &self,
        names: impl IntoIterator<Item = impl AsRef<str>>,
    ) -> Operation<Vec<Tensor>> {
        let all: Finish<_> = |_, all| {
            Ok(all
                .iter_mut()
                .filter_map(|it| it.memory.take_tensor())
                .collect())
        };
        let ops = names.into_iter().map(|name| self.op(name.as_ref(), None));
        let ops = ops.map(|op| Ok(op?.over(self.node.destination(None))));
        match ops.collect::<Result<Vec<_>>>() {
            Ok(ops) => Operation::start_all(&self.node, ops, all),
            Err(error) => Operation::refused(&self.node, error, None),
        }
    }

    /// Reads every tensor, in the order of [`tensors`](Self::tensors).
    pub fn fetch_all(&self) -> Operation<Vec<Tensor>> {
        self.fetch_many(self.tensors().map(|(name, _)| name))
    }

    /// One tensor, read-only, in the publisher's own memory. It never changes, and outlives the
    /// version and the publisher.
    ///
    /// It fails with [`ErrorKind::NotMappable`] unless the link is shared memory and the publication
    /// is [mappable](crate::Publication::mappable).
    pub fn map(&self, name: &str) -> Operation<Tensor> {
        let op = self.op(name, None).map(|mut op| {
            if let Kind::Ask(_, usage) = &mut op.kind {
                (op.name, *usage) = ("map", Usage::Map);
            }
            op
        });
        self.start(op, None)
    }

    fn start(&self, op: Result<Op>, into: Option<Tensor>) -> Operation<Tensor> {
        match op {
            Ok(op) => self.node.start_on(op, into),
            Err(error) => Operation::refused(&self.node, error, into),
        }
    }

    fn op(&self, name: &str, range: Option<Range<usize>>) -> Result<Op> {
        // The key only names the tensor in errors, and a name may be longer than a key.
        let key = Some(Key::from(name)).filter(|key| key.check().is_ok());
        let refuse =
            |kind| (Error::from(kind).during("fetch")).with(Some(self.publisher), key.clone());
        let index = self.find(name, range.as_ref()).map_err(refuse)?;
        let target = Target::Published {
            name: self.name.clone(),
            version: self.number,
            index,
        };
        let kind = Kind::Ask(target, Usage::Fetch(range));
        let mut op = self.node.op("fetch", kind).with(self.publisher);
        op.key = key;
        Ok(op)
    }

    /// The place in the list of a tensor that has this name and these bytes.
    fn find(&self, name: &str, range: Option<&Range<usize>>) -> Result<usize, ErrorKind> {
        let &index = self.index.get(name).ok_or_else(|| ErrorKind::NotFound {
            what: "tensor",
            name: name.into(),
        })?;
        let size = self.manifest.tensors[index].layout.byte_len();
        match range {
            Some(&Range { start, end }) if start > end || end > size => Err(out_of_range(
                "published",
                start,
                end.saturating_sub(start),
                size,
            )),
            _ => Ok(index),
        }
    }
}
