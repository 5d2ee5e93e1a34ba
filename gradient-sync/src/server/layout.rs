//! Where each named parameter lies, and which of it each rank owns.
//!
//! An arena is one flat buffer. It is cut into buckets of whole parameters, and every bucket is
//! divided among all the ranks, so that any one of them keeps every link busy.

use std::collections::HashMap;
use std::fmt;
use std::ops::Range;

use fixedbitset::FixedBitSet;

use super::fingerprint::Settings;
use crate::collective::{ALIGNMENT, Partition, bytes_of};
use crate::kernels::Precision;
use crate::{Error, Result};

/// A parameter as the builder was given it.
#[derive(Clone)]
pub(super) struct Declared {
    pub name: String,
    pub shape: Vec<usize>,
    pub arena: usize,
    /// Whether the arena is the user's. Otherwise, each parameter starts on a cache line.
    pub is_foreign: bool,
    pub group: Option<usize>,
    pub state_names: &'static [&'static str],
}

impl Declared {
    pub fn count(&self) -> usize {
        self.shape
            .iter()
            .fold(1, |count, &len| len.saturating_mul(count))
    }
}

#[derive(Clone)]
pub(super) struct Parameter {
    pub declared: Declared,
    pub bucket: usize,
    /// Its elements in the bucket.
    pub range: Range<usize>,
    /// Those that this rank owns.
    pub own: Range<usize>,
    /// Where its rows start in the state, in bytes, and how far apart they are. With 16-bit
    /// weights, the master weights come first.
    state_at: usize,
    row_len: usize,
}

#[derive(Clone)]
pub(super) struct Bucket {
    pub arena: usize,
    pub parameters: Range<usize>,
    /// Elements, with the padding.
    pub count: usize,
}

#[derive(Clone)]
pub(super) struct Layout {
    pub precision: Precision,
    pub parameters: Vec<Parameter>,
    pub buckets: Vec<Bucket>,
    /// In bytes.
    pub state_len: usize,
    indices: HashMap<String, usize>,
    ranks: usize,
}

impl Layout {
    /// The shapes are those of memory that exists. The error describes a name that is used twice.
    pub fn new(
        declared: Vec<Declared>,
        settings: &Settings,
        rank: usize,
        ranks: usize,
    ) -> Result<Self, String> {
        let mut layout = Self {
            precision: Precision::of(settings.dtype),
            parameters: Vec::new(),
            buckets: Vec::new(),
            state_len: 0,
            indices: HashMap::new(),
            ranks,
        };
        for (index, declared) in declared.into_iter().enumerate() {
            if layout
                .indices
                .insert(declared.name.clone(), index)
                .is_some()
            {
                return Err(format!("two parameters are named {:?}", declared.name));
            }
            layout.place(declared, settings.bucket_bytes / settings.dtype.size());
        }
        for index in 0..layout.parameters.len() {
            let (piece, precision) = (layout.piece_of(index, rank), layout.precision);
            let parameter = &mut layout.parameters[index];
            parameter.own = parameter.range.start + piece.start..parameter.range.start + piece.end;
            parameter.row_len = (piece.len() * precision.master.size()).next_multiple_of(ALIGNMENT);
        }
        layout.place_state();
        Ok(layout)
    }

    /// The same, with other state for the parameters of one group.
    pub fn with_state(&self, group: usize, names: &'static [&'static str]) -> Self {
        let mut layout = self.clone();
        for parameter in &mut layout.parameters {
            if parameter.declared.group == Some(group) {
                parameter.declared.state_names = names;
            }
        }
        layout.place_state();
        layout
    }

    fn place_state(&mut self) {
        self.state_len = 0;
        for parameter in &mut self.parameters {
            parameter.state_at = self.state_len;
            self.state_len += parameter.row_len * parameter.rows(self.precision);
        }
    }

    fn place(&mut self, declared: Declared, bucket_count: usize) {
        let (index, count) = (self.parameters.len(), declared.count());
        let has_room = |bucket: &Bucket| {
            bucket.arena == declared.arena && bucket.count + count <= bucket_count
        };
        if !self.buckets.last().is_some_and(has_room) {
            self.buckets.push(Bucket {
                arena: declared.arena,
                parameters: index..index,
                count: 0,
            });
        }
        let number = self.buckets.len() - 1;
        let bucket = &mut self.buckets[number];
        let range = bucket.count..bucket.count + count;
        bucket.parameters.end += 1;
        bucket.count = match declared.is_foreign {
            true => range.end,
            false => range
                .end
                .next_multiple_of(ALIGNMENT / self.precision.stored.size()),
        };
        self.parameters.push(Parameter {
            declared,
            bucket: number,
            range,
            own: 0..0,
            state_at: 0,
            row_len: 0,
        });
    }

    pub fn find(&self, name: &str) -> Result<usize> {
        let index = self.indices.get(name).copied();
        index.ok_or_else(|| Error::NoSuchParameter { name: name.into() })
    }

    pub fn shards(&self, bucket: usize) -> Partition {
        Partition::shards(
            self.buckets[bucket].count,
            self.precision.stored.size(),
            self.ranks,
        )
    }

    /// The elements of a parameter that `rank` owns, counted from the parameter's first.
    pub fn piece_of(&self, index: usize, rank: usize) -> Range<usize> {
        let Parameter { bucket, range, .. } = &self.parameters[index];
        let shard = self.shards(*bucket).elements_of(rank);
        let within = |at: usize| at.clamp(range.start, range.end) - range.start;
        within(shard.start)..within(shard.end)
    }

    /// The `live` parameters that have elements in a chunk of a bucket, each with those elements.
    pub fn parts_in<'a>(
        &'a self,
        bucket: usize,
        chunk: &'a Range<usize>,
        live: &'a FixedBitSet,
    ) -> impl Iterator<Item = (usize, Range<usize>)> {
        let indices = self.buckets[bucket].parameters.clone();
        let passed =
            self.parameters[indices.clone()].partition_point(|it| it.range.end <= chunk.start);
        (indices.start + passed..indices.end)
            .take_while(|&index| self.parameters[index].range.start < chunk.end)
            .filter(|&index| live.contains(index))
            .filter_map(|index| Some((index, shared(&self.parameters[index].range, chunk)?)))
    }

    /// The bytes of these elements of a bucket.
    pub fn stored(&self, elements: &Range<usize>) -> Range<usize> {
        bytes_of(elements, self.precision.stored.size())
    }

    /// The buckets of each arena.
    pub fn arenas(&self) -> impl Iterator<Item = &[Bucket]> {
        self.buckets.chunk_by(|one, next| one.arena == next.arena)
    }
}

impl Parameter {
    pub fn rows(&self, precision: Precision) -> usize {
        usize::from(precision.is_mixed()) + self.declared.state_names.len()
    }

    /// The bytes in the state of one row's values for `elements`, which this rank owns.
    pub fn row(&self, precision: Precision, row: usize, elements: &Range<usize>) -> Range<usize> {
        let start = self.state_at
            + row * self.row_len
            + (elements.start - self.own.start) * precision.master.size();
        start..start + elements.len() * precision.master.size()
    }

    /// Every row's values for `elements`, which this rank owns and are not none.
    pub fn rows_in<'a>(
        &self,
        precision: Precision,
        state: &'a mut [u8],
        elements: &Range<usize>,
    ) -> impl Iterator<Item = &'a mut [u8]> + use<'a> {
        let first = self.row(precision, 0, elements);
        let part = first.start - self.state_at..first.end - self.state_at;
        let rows = state[self.state_at..].chunks_exact_mut(self.row_len);
        rows.take(self.rows(precision))
            .map(move |row| &mut row[part.clone()])
    }
}

/// The elements that two ranges share.
pub(super) fn shared(one: &Range<usize>, other: &Range<usize>) -> Option<Range<usize>> {
    Some(one.start.max(other.start)..one.end.min(other.end)).filter(|range| !range.is_empty())
}

impl fmt::Debug for Layout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let declared = self.parameters.iter().map(|parameter| &parameter.declared);
        f.debug_map()
            .entries(declared.map(|it| (&it.name, &it.shape)))
            .finish()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use tensor_transport::DType;

    use super::*;

    proptest! {
        #[test]
        fn ranks_own_each_element_once_and_state_for_no_other(
            counts in prop::collection::vec((0usize..300, any::<bool>()), 0..12),
            bucket_bytes in 0usize..2000,
            ranks in 1usize..10,
        ) {
            let settings = Settings { bucket_bytes, ..Settings::new(DType::BF16) };
            let mut ends = vec![0; counts.len()];
            for rank in 0..ranks {
                let declared = counts.iter().enumerate().map(|(index, &(count, is_foreign))| Declared {
                    name: index.to_string(),
                    shape: vec![count],
                    arena: if is_foreign { index + 1 } else { 0 },
                    is_foreign,
                    group: None,
                    state_names: &["only"],
                });
                let layout = Layout::new(declared.collect(), &settings, rank, ranks).unwrap();
                let mut state_len = 0;
                for (index, parameter) in layout.parameters.iter().enumerate() {
                    let piece = layout.piece_of(index, rank);
                    prop_assert_eq!((piece.start, piece.len()), (ends[index], parameter.own.len()));
                    prop_assert!(parameter.declared.is_foreign || parameter.range.start % 32 == 0);
                    ends[index] = piece.end;
                    state_len += 2 * (4 * piece.len()).next_multiple_of(ALIGNMENT);
                }
                prop_assert_eq!(layout.state_len, state_len);
            }
            prop_assert!(counts.iter().map(|&(count, _)| count).eq(ends));
        }
    }
}
