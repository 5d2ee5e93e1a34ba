//! A transfer's list of pieces, whose memory serves a later transfer.

use std::ops::Deref;

use parking_lot::Mutex;
use smallvec::SmallVec;

use crate::Piece;

/// Together these keep at most 6 MiB.
const MOST_SPARES: usize = 16;
const LONGEST_SPARE: usize = 16 * 1024;

/// Shared, because one thread may start a transfer and another end it. Nobody waits for the lock,
/// which a forked child could find held for good.
static SPARES: Mutex<Vec<Vec<Piece>>> = Mutex::new(Vec::new());

#[derive(Debug)]
pub(crate) struct PieceList(SmallVec<[Piece; 1]>);

impl PieceList {
    pub fn with_capacity(capacity: usize) -> Self {
        if capacity <= 1 {
            return Self(SmallVec::new());
        }
        let spare = SPARES.try_lock().and_then(|mut spares| spares.pop());
        let mut list = spare.unwrap_or_default();
        list.reserve_exact(capacity);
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
            && self.0.capacity() <= LONGEST_SPARE
            && let Some(mut spares) = SPARES.try_lock().filter(|it| it.len() < MOST_SPARES)
        {
            self.0.clear();
            spares.push(std::mem::take(&mut self.0).into_vec());
        }
    }
}
