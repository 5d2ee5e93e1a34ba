//! An owner's work in a step: sum, update and hand out, while the tile is in the nearest cache.

use std::ops::Range;
use std::{mem, slice};

use cm_endpoint::copy::Copier;
use smallvec::SmallVec;
use tensor_transport::{DType, Element};
use zerocopy::IntoBytes;

use super::layout::{ModelLayout, shared};
use super::rule::ParameterGroup;
use super::tally::StepTally;
use crate::collective::{ChunkKernel, Sources, bytes_of, chunks};
use crate::kernels::{Precision, cast, cast_mut};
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
    /// The bucket's combined gradients from this element on, unless they come as sources.
    pub summed: (&'a [u8], usize),
    pub state: &'a mut [u8],
    pub tiles: &'a mut Tiles,
}

impl HostUpdate<'_> {
    /// Updates the whole shard in `weights`, which are its bucket's, and hands nothing out.
    pub fn run_in_place(&mut self, weights: &mut [u8]) -> Result<()> {
        let layout = self.update.layout;
        let own = layout.own_in(self.update.bucket);
        let target = &mut weights[bytes_of(&own, layout.precision.stored.size())];
        // SAFETY: the one target is borrowed, and holds the chunk.
        unsafe { self.process(own, None, &[target.as_mut_ptr()]) }
    }

    /// [`ChunkKernel::process`], with its contract, for master weights of type `F`.
    unsafe fn process_as<F: Element>(
        &mut self,
        chunk: Range<usize>,
        mut sources: Option<Sources<'_>>,
        targets: &[*mut u8],
    ) -> Result<()> {
        let (layout, scale) = (self.update.layout, self.update.tally.scale);
        let (precision, element) = (layout.precision, layout.precision.stored.size());
        let mut sources_at = chunk.start;
        let copier = Copier::new(layout.weights_len + layout.state_len);
        for (index, part) in self.update.parts_in(&chunk) {
            let rule = (self.update.step_of(index))
                .map(|(group, step)| (group.optimizer::<F>(), step, group.state_names.len()));
            let rows = layout.parameters[index].rows_in(self.state, &part);
            // What is left of each row, and the tile's piece of it.
            let mut rows = SmallVec::<[&mut [F]; 4]>::from_iter(rows.map(cast_mut));
            let mut pieces = SmallVec::<[&mut [F]; 4]>::from_iter(rows.iter().map(|_| &mut [][..]));
            let (rows, pieces) = (&mut rows[..], &mut pieces[..]);
            if let Some(sources) = &mut sources {
                sources.skip(part.start - mem::replace(&mut sources_at, part.end));
            }
            for tile in chunks(part, UPDATED_AT_ONCE) {
                let bytes = bytes_of(&(tile.start - chunk.start..tile.end - chunk.start), element);
                // SAFETY: the first target is this rank's own memory, and no peer touches the tile
                // before it is handed out.
                let weights =
                    unsafe { slice::from_raw_parts_mut(targets[0].add(bytes.start), bytes.len()) };
                for (piece, row) in pieces.iter_mut().zip(&mut *rows) {
                    (*piece, *row) = mem::take(row).split_at_mut(tile.len());
                }
                let (master, state) = pieces.split_at_mut(precision.is_mixed().into());
                if let Some((optimizer, step, used)) = rule {
                    let state = &mut state[..used];
                    let stored = match &mut sources {
                        Some(sources) => {
                            let room = &mut self.tiles.stored.0[..bytes.len()];
                            // SAFETY: the tile lies in the chunk, and the room holds it.
                            unsafe { sources.combine(tile.len(), &[room.as_mut_ptr()]) }?;
                            room
                        }
                        None => {
                            &self.summed.0[(tile.start - self.summed.1) * element..][..bytes.len()]
                        }
                    };
                    let gradients = cast(self.tiles.master.master_values(precision, stored, scale));
                    match master {
                        [master] => optimizer.update(step, master, gradients, state),
                        _ => optimizer.update(step, cast_mut(weights), gradients, state),
                    }
                }
                if let [master] = master {
                    precision.round(master.as_bytes(), weights);
                }
                for target in &targets[1..] {
                    // SAFETY: the tile lies in the chunk, and the other targets are peers' memory.
                    unsafe { copier.copy(weights.as_ptr(), target.add(bytes.start), bytes.len()) };
                }
            }
        }
        Ok(())
    }
}

impl ChunkKernel for HostUpdate<'_> {
    unsafe fn process(
        &mut self,
        chunk: Range<usize>,
        sources: Option<Sources<'_>>,
        targets: &[*mut u8],
    ) -> Result<()> {
        // SAFETY: the same contract.
        unsafe {
            match self.update.layout.precision.master {
                DType::F64 => self.process_as::<f64>(chunk, sources, targets),
                _ => self.process_as::<f32>(chunk, sources, targets),
            }
        }
    }
}

/// For handing out weights that have been made already.
pub(super) struct AlreadyUpdated;

impl ChunkKernel for AlreadyUpdated {
    unsafe fn process(
        &mut self,
        _: Range<usize>,
        sources: Option<Sources<'_>>,
        targets: &[*mut u8],
    ) -> Result<()> {
        assert!(
            sources.is_none() && targets.len() == 1,
            "such a step sums first, and then copies its own weights"
        );
        Ok(())
    }
}
