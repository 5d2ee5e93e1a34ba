//! An owner's work in a step: sum, update and hand out, while the piece is in the nearest cache.

use std::ops::Range;
use std::slice;

use smallvec::SmallVec;
use tensor_transport::{DType, Tensor};

use crate::collective::{Stage, chunks};
use crate::kernels::Reduction;
use crate::{Optimizer, ReduceOp, Result};

/// Elements in a piece. Its sum, weights and state fit the first-level cache together.
const PIECE: usize = 1024;

#[repr(align(64))]
struct Piece([f32; PIECE]);

/// The optimizer, with its state for this rank's shard.
pub(super) struct Update {
    pub optimizer: Box<dyn Optimizer>,
    reduction: Reduction,
    /// One row for each value that the optimizer keeps per weight.
    state: Tensor,
    /// In bytes.
    shard_start: usize,
    sum: Box<Piece>,
}

impl Update {
    pub fn new(
        optimizer: Box<dyn Optimizer>,
        op: ReduceOp,
        state: Tensor,
        shard_start: usize,
    ) -> Self {
        Self {
            optimizer,
            reduction: Reduction::new(DType::F32, op).expect("the builder allows only sums"),
            state,
            shard_start,
            sum: Box::new(Piece([0.0; PIECE])),
        }
    }

    pub fn begin(&mut self, step: u64) -> Result<impl Stage> {
        self.optimizer.begin_step(step);
        Ok(Stepping {
            optimizer: &*self.optimizer,
            reduction: self.reduction,
            row_len: self.state.shape()[1],
            state: self.state.as_mut_slice()?,
            shard_start: self.shard_start,
            sum: &mut self.sum,
        })
    }
}

struct Stepping<'a> {
    optimizer: &'a dyn Optimizer,
    reduction: Reduction,
    state: &'a mut [f32],
    row_len: usize,
    shard_start: usize,
    sum: &'a mut Piece,
}

impl Stage for Stepping<'_> {
    unsafe fn process(
        &mut self,
        chunk: Range<usize>,
        sources: &mut [*const u8],
        targets: &[*mut u8],
    ) {
        let first = (chunk.start - self.shard_start) / size_of::<f32>();
        for piece in chunks(0..chunk.len() / size_of::<f32>(), PIECE) {
            let (count, sum) = (piece.len(), &mut self.sum.0[..piece.len()]);
            let place = |target: &*mut u8| target.cast::<f32>().wrapping_add(piece.start);
            // SAFETY: `sources` have been advanced to this piece of the chunk, for which the caller
            // vouches. The first target is this rank's own aligned memory, and no peer touches the
            // piece before it is handed out.
            let weights = unsafe {
                self.reduction
                    .reduce(sources, &[sum.as_mut_ptr().cast()], count);
                slice::from_raw_parts_mut(place(&targets[0]), count)
            };
            let rows = self.state.chunks_exact_mut(self.row_len);
            let mut state: SmallVec<[_; 4]> =
                rows.map(|row| &mut row[first..][piece.clone()]).collect();
            self.optimizer.update(weights, sum, &mut state);

            for target in targets[1..].iter().map(place) {
                let (from, len) = (weights.as_ptr().cast::<u8>(), size_of_val(weights));
                // SAFETY: the piece lies in the chunk, and the other targets are peers' memory.
                unsafe { target.cast::<u8>().copy_from_nonoverlapping(from, len) };
            }
            for source in &mut *sources {
                *source = source.wrapping_add(size_of_val(weights));
            }
        }
    }
}
