//! An owner's work in a step: sum, update and hand out, while the tile is in the nearest cache.

use std::ops::Range;
use std::slice;

use cm_endpoint::copy::Copier;

use super::layout::{ModelLayout, shared};
use super::rule::ParameterGroup;
use super::tally::StepTally;
use crate::collective::{ChunkKernel, Sources, bytes_of, chunks};
use crate::kernels::Precision;
use crate::{Result, Step};

/// Elements in a tile. Its sum, weights and state fit the first-level cache together.
const TILE: usize = 1024;
/// Few enough that the CPU has loads of all the arrays on their way at once.
const UPDATED_AT_ONCE: usize = 256;

#[repr(align(64))]
struct Tile([u8; TILE * size_of::<f64>()]);

impl Default for Tile {
    fn default() -> Self {
        Self([0; _])
    }
}

/// Room for a tile of gradients as they are stored, and as master values.
#[derive(Default)]
pub(super) struct Tiles {
    stored: Tile,
    master: Tile,
}

impl Tile {
    /// `stored` times `scale`, as master values.
    fn master_values<'a>(
        &'a mut self,
        precision: Precision,
        stored: &'a [u8],
        scale: f64,
    ) -> &'a [u8] {
        if !precision.is_mixed() && scale == 1.0 {
            return stored;
        }
        let master =
            &mut self.0[..stored.len() / precision.stored.size() * precision.master.size()];
        precision.widen(stored, master);
        if scale != 1.0 {
            precision.scale(master, scale);
        }
        master
    }
}

impl Tiles {
    pub fn sum_of_squares(&mut self, precision: Precision, stored: &[u8]) -> f64 {
        let tiles = stored.chunks(TILE * precision.stored.size());
        tiles
            .map(|tile| precision.sum_of_squares(self.master.master_values(precision, tile, 1.0)))
            .sum()
    }
}

/// What makes this rank's shard of one bucket's new weights, on the host or on a GPU.
#[derive(Clone, Copy)]
pub(super) struct BucketUpdate<'a> {
    pub layout: &'a ModelLayout,
    pub bucket: usize,
    pub tally: &'a StepTally,
    /// `None` if the master weights are new already.
    pub groups: Option<&'a [ParameterGroup]>,
    pub updates: &'a [u64],
}

impl<'a> BucketUpdate<'a> {
    /// The live parameters that have elements in a chunk of the bucket, each with those elements.
    pub fn parts_in(self, chunk: &Range<usize>) -> impl Iterator<Item = (usize, Range<usize>)> {
        let parameters = &self.layout.parameters;
        let indices = self.layout.buckets[self.bucket].parameters.clone();
        let passed = parameters[indices.clone()].partition_point(|it| it.range.end <= chunk.start);
        (indices.start + passed..indices.end)
            .take_while(|&index| parameters[index].range.start < chunk.end)
            .filter(|&index| self.tally.live.contains(index))
            .filter_map(|index| Some((index, shared(&parameters[index].range, chunk)?)))
    }

    /// The group whose optimizer is to update a parameter, and which update that is.
    pub fn step_of(&self, index: usize) -> Option<(&'a ParameterGroup, Step)> {
        let group = &self.groups?[self.layout.parameters[index].group?];
        Some((group, Step::new(self.updates[index], group.learning_rate)))
    }
}

pub(super) struct HostUpdate<'a> {
    pub update: BucketUpdate<'a>,
    /// The bucket's combined gradients, unless they come as sources.
    pub summed: &'a [u8],
    pub state: &'a mut [u8],
    pub tiles: &'a mut Tiles,
}

impl HostUpdate<'_> {
    /// With `is_fresh`, the tile's combined gradients are in the stored tile.
    fn renew(&mut self, index: usize, tile: &Range<usize>, weights: &mut [u8], is_fresh: bool) {
        let parameter = &self.update.layout.parameters[index];
        let (precision, scale) = (parameter.precision, self.update.tally.scale);
        let mut rows = parameter.rows_in(self.state, tile);
        let mut master = precision.is_mixed().then(|| rows.next()).flatten();
        if let Some((group, step)) = self.update.step_of(index) {
            let stored = match is_fresh {
                true => &self.tiles.stored.0[..weights.len()],
                false => &self.summed[parameter.bytes(tile)],
            };
            let gradients = self.tiles.master.master_values(precision, stored, scale);
            let weights = master.as_deref_mut().unwrap_or(weights);
            let state = &mut rows.take(group.state_names.len());
            (group.rule)(step, weights, gradients, state);
        }
        if let Some(master) = master {
            precision.round(master, weights);
        }
    }
}

impl ChunkKernel for HostUpdate<'_> {
    unsafe fn process(
        &mut self,
        chunk: Range<usize>,
        mut sources: Option<Sources<'_>>,
        targets: &[*mut u8],
    ) -> Result<()> {
        let element = self.update.layout.precision.stored.size();
        let mut sources_at = chunk.start;
        let copier = Copier::new(self.state.len());
        for (index, part) in self.update.parts_in(&chunk) {
            for tile in chunks(part, UPDATED_AT_ONCE) {
                if let Some(sources) = &mut sources {
                    sources.skip(tile.start - std::mem::replace(&mut sources_at, tile.end));
                    // SAFETY: the tile lies in the chunk, and the room holds one of any dtype.
                    unsafe { sources.combine(tile.len(), &[self.tiles.stored.0.as_mut_ptr()]) }?;
                }
                let bytes = bytes_of(&(tile.start - chunk.start..tile.end - chunk.start), element);
                // SAFETY: the first target is this rank's own memory, and no peer touches the tile
                // before it is handed out.
                let weights =
                    unsafe { slice::from_raw_parts_mut(targets[0].add(bytes.start), bytes.len()) };
                self.renew(index, &tile, weights, sources.is_some());
                for target in &targets[1..] {
                    // SAFETY: the tile lies in the chunk, and the other targets are peers' memory.
                    unsafe { copier.copy(weights.as_ptr(), target.add(bytes.start), bytes.len()) };
                }
            }
        }
        Ok(())
    }
}
