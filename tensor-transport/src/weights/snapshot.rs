//! One rank's copy of its shards of one version, in host memory. The trainer goes on meanwhile.

use std::ops::Range;

use cm_endpoint::Span;

use super::cast::{cast, is_float};
use super::catalog::{Listed, Listing, Position};
use super::shards::{Shard, WeightSet};
use crate::tensor::anywhere;
use crate::{DType, Descriptor, ErrorKind, Export, ExportOptions, Layout, Node, Result, Tensor};

const ALIGNMENT: usize = 64;
/// Elements that are cast while their copy is still in the cache.
const BLOCK: usize = 1 << 16;

struct Stored {
    dtype: DType,
    count: usize,
    position: Position,
}

impl Stored {
    fn bytes(&self, cast: Option<DType>, elements: &Range<usize>) -> Range<usize> {
        let (start, size) = (
            self.position.start_in(cast),
            cast.unwrap_or(self.dtype).size(),
        );
        start + elements.start * size..start + elements.end * size
    }

    fn cast(&self, elements: &Range<usize>, published: &[u8], (to, copy): (DType, &mut [u8])) {
        if is_float(self.dtype) && self.dtype != to {
            let source = &published[self.bytes(None, elements)];
            cast(
                (self.dtype, source),
                (to, &mut copy[self.bytes(Some(to), elements)]),
            );
        }
    }
}

pub(super) struct Snapshot {
    stored: Vec<Stored>,
    /// Of a copy in another float type.
    elements: usize,
    published: Tensor,
    /// The bytes as they were published, and the copies.
    exports: Vec<(Option<DType>, Export)>,
}

impl Snapshot {
    /// It makes the copies in the float types `casts` on the way.
    pub fn take(node: &Node, weights: &WeightSet<'_>, casts: &[DType]) -> Result<(Self, Listing)> {
        let (mut end, mut listing) = (
            Position {
                byte: 0,
                element: 0,
            },
            Listing::default(),
        );
        let (mut stored, mut sources, mut seen) =
            (Vec::new(), Vec::new(), foldhash::HashMap::default());
        for shard in &weights.shards {
            shard.tensor.synchronize(node.timeout())?;
            let (dtype, count, source) = (shard.dtype, shard.block.count(), source_of(shard)?);
            let place = (source.as_ptr(), shard.tensor.location(), dtype, count);
            let position = *seen.entry(place).or_insert_with(|| {
                let position = end;
                end.byte += source.len().next_multiple_of(ALIGNMENT);
                end.element += usize::from(is_float(dtype)) * count.next_multiple_of(ALIGNMENT);
                stored.push(Stored {
                    dtype,
                    count,
                    position,
                });
                sources.push(source);
                position
            });
            listing.shards.push(Listed {
                name: shard.name.clone(),
                whole: Layout::new(dtype, &shard.whole)?,
                block: shard.block.clone(),
                position,
            });
        }
        listing.metadata.clone_from(&weights.metadata);

        let mut published = allocate(node, end.byte)?;
        let copy = |&dtype: &DType| Ok((dtype, allocate(node, end.element * dtype.size())?));
        let mut copies = Result::<Vec<_>>::from_iter(casts.iter().map(copy))?;
        let bytes = published.as_bytes_mut()?;
        for (it, source) in stored.iter().zip(&sources) {
            // A device's copy costs more for each call than the cache would save.
            let step = if copies.is_empty() || source.device().is_some() {
                it.count.max(1)
            } else {
                BLOCK
            };
            for first in (0..it.count).step_by(step) {
                let elements = first..it.count.min(first + step);
                let target = &mut bytes[it.bytes(None, &elements)];
                let from = source.part(first * it.dtype.size(), target.len());
                let to = Span::foreign(target.as_mut_ptr(), target.len());
                // SAFETY: the shard is borrowed and its fences are passed, and the target is as long.
                unsafe { anywhere::copy(&from.expect("the elements lie in the shard"), &to) }?;
                for (dtype, copy) in &mut copies {
                    it.cast(&elements, bytes, (*dtype, copy.as_bytes_mut()?));
                }
            }
        }
        let copies = copies.into_iter().map(|(dtype, copy)| (Some(dtype), copy));
        let all = [(None, published.share())].into_iter().chain(copies);
        let exports = all.map(|(cast, tensor)| Ok((cast, export(node, tensor)?)));
        let snapshot = Self {
            exports: exports.collect::<Result<_>>()?,
            stored,
            elements: end.element,
            published,
        };
        Ok((snapshot, listing))
    }

    /// The copy in this float type, which is made if there is none, or else the bytes as published.
    pub fn open(&mut self, node: &Node, cast: Option<DType>) -> Result<Descriptor> {
        if let Some((_, export)) = self.exports.iter().find(|it| it.0 == cast) {
            return Ok(export.descriptor());
        }
        let dtype = cast
            .filter(|&it| is_float(it))
            .ok_or(ErrorKind::Malformed("float type"))?;
        let mut copy = allocate(node, self.elements * dtype.size())?;
        for it in &self.stored {
            it.cast(
                &(0..it.count),
                self.published.as_bytes()?,
                (dtype, copy.as_bytes_mut()?),
            );
        }
        self.exports.push((cast, export(node, copy)?));
        self.open(node, cast)
    }
}

fn source_of(shard: &Shard<'_>) -> Result<Span> {
    let (name, buffer) = (&shard.name, shard.tensor);
    let span = buffer
        .storage
        .span()
        .part(shard.start, shard.block.count() * shard.dtype.size());
    let problem = || {
        format!(
            "{name:?} does not lie in its buffer, which is {}",
            buffer.layout()
        )
    };
    Ok(span.ok_or_else(|| ErrorKind::Weights(problem().into()))?)
}

fn allocate(node: &Node, len: usize) -> Result<Tensor> {
    Ok(Tensor::allocate(
        node.pool(),
        Layout::new(DType::U8, [len])?,
    )?)
}

fn export(node: &Node, tensor: Tensor) -> Result<Export> {
    Ok(node.export_with(tensor, ExportOptions::new().shared())?)
}
