//! Where each named parameter lies, and which of it each rank owns.
//!
//! An arena is one flat buffer. It is cut into buckets of whole parameters, and every bucket is
//! divided among all the ranks, so that any one of them keeps every link busy.

use std::collections::HashMap;
use std::fmt;
use std::ops::Range;

use tensor_transport::Tensor;

use super::settings::ServerSettings;
use crate::checkpoint::Values;
use crate::collective::{ALIGNMENT, Partition, bytes_of};
use crate::device_slice::{DeviceSlice, DeviceSliceMut};
use crate::kernels::Precision;
use crate::{Error, Result};

#[derive(Clone)]
pub(super) struct Parameter {
    pub name: String,
    pub shape: Vec<usize>,
    pub arena: usize,
    /// Whether the arena is the user's. Otherwise, each parameter starts on a cache line.
    pub is_foreign: bool,
    pub group: Option<usize>,
    pub state_names: &'static [&'static str],
    pub precision: Precision,

    // The layout fills in the rest.
    pub bucket: usize,
    /// Its elements in the bucket.
    pub range: Range<usize>,
    /// Those that this rank owns.
    pub own: Range<usize>,
    /// Where its rows start in the state, in bytes. A row has one value for each own element.
    pub state_at: usize,
}

impl Parameter {
    pub fn count(&self) -> usize {
        (self.shape.iter()).fold(1, |count, &len| len.saturating_mul(count))
    }

    /// The bytes of these elements of its bucket.
    pub fn bytes(&self, elements: &Range<usize>) -> Range<usize> {
        bytes_of(elements, self.precision.stored.size())
    }

    /// These elements of its bucket, among `buckets` of the stored type.
    pub fn slice<'a>(
        &self,
        buckets: &'a [Tensor],
        elements: &Range<usize>,
    ) -> Result<DeviceSlice<'a>> {
        DeviceSlice::of(&buckets[self.bucket], self.bytes(elements))
    }

    pub fn slice_mut<'a>(
        &self,
        buckets: &'a mut [Tensor],
        elements: &Range<usize>,
    ) -> Result<DeviceSliceMut<'a>> {
        DeviceSliceMut::of(&mut buckets[self.bucket], self.bytes(elements))
    }

    /// The row with the master weights, if the weights have 16 bits.
    pub fn master_row(&self) -> Option<usize> {
        self.precision.is_mixed().then_some(0)
    }

    /// The rows with the optimizer's state, which are the last.
    pub fn state_rows(&self) -> Range<usize> {
        let first = usize::from(self.precision.is_mixed());
        first..first + self.state_names.len()
    }

    /// What its owners keep of it, and so what a checkpoint has.
    pub fn kept_values(&self) -> impl Iterator<Item = Values<'static>> {
        let state = self.state_names.iter().map(|name| Values::State(name));
        [Values::Weights].into_iter().chain(state)
    }

    /// The row with these values, if they are in the state.
    pub fn row_of(&self, values: Values<'_>) -> Option<usize> {
        let mut rows = self.state_rows().zip(self.state_names);
        match values {
            Values::Weights => self.master_row(),
            Values::State(name) => rows.find(|it| *it.1 == name).map(|(row, _)| row),
            Values::Residual => None,
        }
    }

    /// How far apart the rows are, in bytes.
    fn row_len(&self) -> usize {
        (self.own.len() * self.precision.master.size()).next_multiple_of(ALIGNMENT)
    }

    /// The bytes in the state of one row's values for `elements`, which this rank owns.
    pub fn in_row(&self, row: usize, elements: &Range<usize>) -> Range<usize> {
        let size = self.precision.master.size();
        let start = self.state_at + row * self.row_len() + (elements.start - self.own.start) * size;
        start..start + elements.len() * size
    }

    /// The bytes of a whole row in the state.
    pub fn row(&self, row: usize) -> Range<usize> {
        self.in_row(row, &self.own)
    }

    /// Every row's values for `elements`, which this rank owns and are not none.
    pub fn rows_in<'a>(
        &self,
        state: &'a mut [u8],
        elements: &Range<usize>,
    ) -> impl Iterator<Item = &'a mut [u8]> + use<'a> {
        let first = self.in_row(0, elements);
        let part = first.start - self.state_at..first.end - self.state_at;
        let rows = state[self.state_at..].chunks_exact_mut(self.row_len());
        (rows.take(self.state_rows().end)).map(move |row| &mut row[part.clone()])
    }
}

#[derive(Clone)]
pub(super) struct Bucket {
    pub arena: usize,
    pub parameters: Range<usize>,
    /// Elements, with the padding.
    pub count: usize,
}

/// Which of a shard's owners a rank is. Only an elastic server has second ones.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Role {
    First,
    Second,
}

#[derive(Clone)]
pub(super) struct ModelLayout {
    pub precision: Precision,
    pub parameters: Vec<Parameter>,
    pub buckets: Vec<Bucket>,
    /// Both are in bytes.
    pub weights_len: usize,
    pub state_len: usize,
    indices: HashMap<String, usize>,
    /// The shard whose elements count as the own ones. Beyond the last, there are none.
    pub shard: usize,
    pub ranks: usize,
    pub role: Role,
}

impl ModelLayout {
    /// The shapes are those of memory that exists. The error describes a name that is used twice.
    pub fn new(
        parameters: Vec<Parameter>,
        settings: &ServerSettings,
        rank: usize,
        ranks: usize,
    ) -> Result<Self, String> {
        let mut layout = Self {
            precision: Precision::of(settings.dtype),
            parameters: Vec::new(),
            buckets: Vec::new(),
            weights_len: 0,
            state_len: 0,
            indices: HashMap::new(),
            shard: rank,
            ranks,
            role: Role::First,
        };
        for (index, parameter) in parameters.into_iter().enumerate() {
            let name = &parameter.name;
            if layout.indices.insert(name.clone(), index).is_some() {
                return Err(format!("two parameters are named {name:?}"));
            }
            layout.place(parameter, settings.bucket_bytes / settings.dtype.size());
        }
        let count: usize = layout.buckets.iter().map(|bucket| bucket.count).sum();
        layout.weights_len = count * settings.dtype.size();
        layout.divide();
        Ok(layout)
    }

    /// The same parameters, as an owner of `shard` among so many ranks has them.
    pub fn of_shard(&self, shard: usize, ranks: usize, role: Role) -> Self {
        let mut layout = Self {
            shard,
            ranks,
            role,
            ..self.clone()
        };
        layout.divide();
        layout
    }

    fn divide(&mut self) {
        for index in 0..self.parameters.len() {
            let shard = self.shard_of(index, self.shard);
            let Parameter { range, own, .. } = &mut self.parameters[index];
            *own = range.start + shard.start..range.start + shard.end;
        }
        self.place_state();
    }

    /// The same, with other state for the parameters of one group.
    pub fn with_state(&self, group: usize, names: &'static [&'static str]) -> Self {
        let mut layout = self.clone();
        for parameter in &mut layout.parameters {
            if parameter.group == Some(group) {
                parameter.state_names = names;
            }
        }
        layout.place_state();
        layout
    }

    fn place_state(&mut self) {
        self.state_len = 0;
        for parameter in &mut self.parameters {
            parameter.state_at = self.state_len;
            self.state_len += parameter.row_len() * parameter.state_rows().end;
        }
    }

    fn place(&mut self, mut parameter: Parameter, bucket_count: usize) {
        let (index, arena, count) = (self.parameters.len(), parameter.arena, parameter.count());
        let has_room = |it: &Bucket| it.arena == arena && it.count + count <= bucket_count;
        if !self.buckets.last().is_some_and(has_room) {
            self.buckets.push(Bucket {
                arena,
                parameters: index..index,
                count: 0,
            });
        }
        parameter.bucket = self.buckets.len() - 1;
        let bucket = &mut self.buckets[parameter.bucket];
        parameter.range = bucket.count..bucket.count + count;
        bucket.parameters.end += 1;
        bucket.count += count;
        if !parameter.is_foreign {
            let line = ALIGNMENT / self.precision.stored.size();
            bucket.count = bucket.count.next_multiple_of(line);
        }
        self.parameters.push(parameter);
    }

    pub fn find(&self, name: &str) -> Result<usize> {
        let index = self.indices.get(name).copied();
        index.ok_or_else(|| Error::NoSuchParameter { name: name.into() })
    }

    pub fn parameter(&self, name: &str) -> Result<&Parameter> {
        Ok(&self.parameters[self.find(name)?])
    }

    pub fn shards(&self, bucket: usize) -> Partition {
        let element = self.precision.stored.size();
        Partition::shards(self.buckets[bucket].count, element, self.ranks)
    }

    /// The own elements of a bucket.
    pub fn own_in(&self, bucket: usize) -> Range<usize> {
        self.shards(bucket).elements_of(self.shard)
    }

    /// The elements of a parameter that `rank` owns, counted from the parameter's first.
    pub fn shard_of(&self, index: usize, rank: usize) -> Range<usize> {
        let Parameter { bucket, range, .. } = &self.parameters[index];
        let shard = self.shards(*bucket).elements_of(rank);
        let within = |at: usize| at.clamp(range.start, range.end) - range.start;
        within(shard.start)..within(shard.end)
    }

    /// The buckets of each arena.
    pub fn arenas(&self) -> impl Iterator<Item = &[Bucket]> {
        self.buckets.chunk_by(|one, next| one.arena == next.arena)
    }
}

/// The elements that two ranges share.
pub(super) fn shared(one: &Range<usize>, other: &Range<usize>) -> Option<Range<usize>> {
    Some(one.start.max(other.start)..one.end.min(other.end)).filter(|range| !range.is_empty())
}

impl fmt::Debug for ModelLayout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let shapes = self.parameters.iter().map(|it| (&it.name, &it.shape));
        f.debug_map().entries(shapes).finish()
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
            let settings = ServerSettings { bucket_bytes, ..ServerSettings::new(DType::BF16) };
            let mut ends = vec![0; counts.len()];
            for rank in 0..ranks {
                let declared = counts.iter().enumerate().map(|(index, &(count, is_foreign))| Parameter {
                    name: index.to_string(),
                    shape: vec![count],
                    arena: if is_foreign { index + 1 } else { 0 },
                    is_foreign,
                    group: None,
                    state_names: &["only"],
                    precision: Precision::of(DType::BF16),
                    bucket: 0,
                    range: 0..0,
                    own: 0..0,
                    state_at: 0,
                });
                let layout = ModelLayout::new(declared.collect(), &settings, rank, ranks).unwrap();
                let mut state_len = 0;
                for (index, parameter) in layout.parameters.iter().enumerate() {
                    let piece = layout.shard_of(index, rank);
                    prop_assert_eq!((piece.start, piece.len()), (ends[index], parameter.own.len()));
                    prop_assert!(parameter.is_foreign || parameter.range.start % 32 == 0);
                    ends[index] = piece.end;
                    state_len += 2 * (4 * piece.len()).next_multiple_of(ALIGNMENT);
                }
                prop_assert_eq!(layout.state_len, state_len);
            }
            prop_assert!(counts.iter().map(|&(count, _)| count).eq(ends));
        }
    }
}
