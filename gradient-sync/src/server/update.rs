//! An owner's work in a step: sum, update and hand out, while the piece is in the nearest cache.

use std::ops::Range;
use std::slice;

use cm_endpoint::copy::Copier;
use fixedbitset::FixedBitSet;

use super::layout::Layout;
use super::rule::ParameterGroup;
use crate::collective::{ChunkKernel, Sources, chunks};
use crate::kernels::Precision;
use crate::{Result, Step};

/// Elements in a piece. Its sum, weights and state fit the first-level cache together.
const PIECE: usize = 1024;
/// Few enough that the CPU has loads of all the arrays on their way at once.
const UPDATED_AT_ONCE: usize = 256;

#[repr(align(64))]
struct Piece([u8; PIECE * size_of::<f64>()]);

impl Default for Piece {
    fn default() -> Self {
        Self([0; _])
    }
}

/// Room for a piece of gradients as they are stored, and as master values.
#[derive(Default)]
pub(super) struct Pieces {
    stored: Piece,
    master: Piece,
}

impl Piece {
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

impl Pieces {
    pub fn sum_of_squares(&mut self, precision: Precision, stored: &[u8]) -> f64 {
        let pieces = stored.chunks(PIECE * precision.stored.size());
        pieces
            .map(|piece| precision.sum_of_squares(self.master.master_values(precision, piece, 1.0)))
            .sum()
    }
}

/// Makes this rank's shard of one bucket's new weights.
pub(super) struct Update<'a> {
    pub layout: &'a Layout,
    pub bucket: usize,
    pub live: &'a FixedBitSet,
    /// `None` if the master weights are new already.
    pub groups: Option<&'a [ParameterGroup]>,
    pub updates: &'a [u64],
    /// The bucket's combined gradients, unless they come as sources.
    pub summed: &'a [u8],
    pub scale: f64,
    pub state: &'a mut [u8],
    pub pieces: &'a mut Pieces,
}

impl Update<'_> {
    /// With `is_fresh`, the piece's combined gradients are in the stored piece.
    fn renew(&mut self, index: usize, piece: &Range<usize>, weights: &mut [u8], is_fresh: bool) {
        let (parameter, precision) = (&self.layout.parameters[index], self.layout.precision);
        let mut rows = parameter.rows_in(precision, self.state, piece);
        let mut master = precision.is_mixed().then(|| rows.next()).flatten();
        if let Some((groups, group)) = self.groups.zip(parameter.declared.group) {
            let stored = match is_fresh {
                true => &self.pieces.stored.0[..weights.len()],
                false => &self.summed[self.layout.stored(piece)],
            };
            let gradients = self
                .pieces
                .master
                .master_values(precision, stored, self.scale);
            let step = Step::new(self.updates[index], groups[group].learning_rate);
            groups[group].rule.update(
                step,
                master.as_deref_mut().unwrap_or(weights),
                gradients,
                &mut rows.take(groups[group].state_names.len()),
            );
        }
        if let Some(master) = master {
            precision.round(master, weights);
        }
    }
}

impl ChunkKernel for Update<'_> {
    unsafe fn process(
        &mut self,
        chunk: Range<usize>,
        mut sources: Option<Sources<'_>>,
        targets: &[*mut u8],
    ) -> Result<()> {
        let (layout, live) = (self.layout, self.live);
        let mut sources_at = chunk.start;
        let copier = Copier::new(self.state.len());
        for (index, part) in layout.parts_in(self.bucket, &chunk, live) {
            for piece in chunks(part, UPDATED_AT_ONCE) {
                if let Some(sources) = &mut sources {
                    sources.skip(piece.start - std::mem::replace(&mut sources_at, piece.end));
                    // SAFETY: the piece lies in the chunk, and the room holds one of any dtype.
                    unsafe { sources.combine(piece.len(), &[self.pieces.stored.0.as_mut_ptr()]) }?;
                }
                let bytes = layout.stored(&(piece.start - chunk.start..piece.end - chunk.start));
                // SAFETY: the first target is this rank's own memory, and no peer touches the piece
                // before it is handed out.
                let weights =
                    unsafe { slice::from_raw_parts_mut(targets[0].add(bytes.start), bytes.len()) };
                self.renew(index, &piece, weights, sources.is_some());
                for target in &targets[1..] {
                    // SAFETY: the piece lies in the chunk, and the other targets are peers' memory.
                    unsafe { copier.copy(weights.as_ptr(), target.add(bytes.start), bytes.len()) };
                }
            }
        }
        Ok(())
    }
}
