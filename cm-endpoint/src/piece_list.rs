//! A transfer's list of pieces, whose memory serves a later transfer.

use std::ops::Deref;

use parking_lot::Mutex;
use smallvec::SmallVec;

use crate::{Piece, VecPool};

/// Shared, because one thread may start a transfer and another end it. Nobody waits for the lock,
/// which a forked child could find held for good.
static SPARES: Mutex<VecPool<Piece>> = Mutex::new(VecPool::new(16));

#[derive(Debug)]
pub(crate) struct PieceList(SmallVec<[Piece; 1]>);

impl PieceList {
    pub fn with_capacity(capacity: usize) -> Self {
        if capacity <= 1 {
            return Self(SmallVec::new());
        }
        let spare = SPARES.try_lock().map(|mut spares| spares.take(capacity));
        let list = spare.unwrap_or_else(|| Vec::with_capacity(capacity));
        Self(SmallVec::from_vec(list))
    }

    pub fn extend(&mut self, pieces: impl Iterator<Item = Piece>) {
        self.0.extend(pieces);
    }
}

impl Deref for PieceList {
    type Target = [Piece];

    fn deref(&self) -> &[Piece] {
        &self.0
    }
}

impl Drop for PieceList {
    fn drop(&mut self) {
        if self.0.spilled()
            && let Some(mut spares) = SPARES.try_lock()
        {
            spares.put(std::mem::take(&mut self.0).into_vec());
        }
    }
}
