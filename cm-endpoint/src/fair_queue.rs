//! Transfers that wait for a link, served so that a long one does not hold up a short one.

use std::hash::Hash;

use crate::tagged_queue::TaggedQueue;

/// The bytes of one turn, and the longest transfer of the first class.
const QUANTUM: u64 = 1 << 20;
/// Each class takes transfers 16 times as long as the one before, and the last takes the rest.
const CLASSES: usize = 4;

/// Classes of size take turns. Within a class the oldest goes first, so that a stream of like
/// transfers ends one by one, and not all at once at its end.
pub(crate) struct FairQueue<K, T> {
    classes: [TaggedQueue<K, T>; CLASSES],
    len: usize,
    turn: usize,
    spent: u64,
}

impl<K, T> Default for FairQueue<K, T> {
    fn default() -> Self {
        Self {
            classes: Default::default(),
            len: 0,
            turn: 0,
            spent: 0,
        }
    }
}

impl<K: Copy + Hash + Eq, T> FairQueue<K, T> {
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    pub fn push(&mut self, tag: K, bytes: u64, item: T) {
        let fits = |class: &usize| bytes <= QUANTUM << (4 * class);
        let class = (0..CLASSES).find(fits).unwrap_or(CLASSES - 1);
        self.classes[class].push(tag, item);
        self.len += 1;
    }

    /// The transfer whose turn it is.
    pub fn front_mut(&mut self) -> Option<&mut T> {
        while self.len > 0 && self.classes[self.turn].is_empty() {
            self.end_turn();
        }
        self.classes[self.turn].front_mut()
    }

    /// Counts bytes that the front has moved. One that `is_finished` stays there until it is popped.
    pub fn charge(&mut self, bytes: u64, is_finished: bool) {
        self.spent += bytes;
        if self.spent >= QUANTUM && !is_finished {
            self.end_turn();
        }
    }

    /// Takes what [`front_mut`](Self::front_mut) last gave.
    pub fn pop_front(&mut self) -> Option<T> {
        let item = self.classes[self.turn].pop_front()?;
        self.len -= 1;
        self.charge(0, false);
        Some(item)
    }

    fn end_turn(&mut self) {
        (self.turn, self.spent) = ((self.turn + 1) % CLASSES, 0);
    }

    /// Takes an item with this tag.
    pub fn take_tagged(&mut self, tag: K) -> Option<T> {
        let item = (self.classes.iter_mut()).find_map(|class| class.take_tagged(tag))?;
        self.len -= 1;
        Some(item)
    }

    pub fn clear(&mut self) {
        self.len = 0;
        self.classes.iter_mut().for_each(TaggedQueue::clear);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The transfers of these lengths in MiB, as they end, each with the MiB moved by then.
    fn endings(lengths: &[u64]) -> Vec<(usize, u64)> {
        let mut queue = FairQueue::default();
        for (name, &len) in lengths.iter().enumerate() {
            queue.push((), len * QUANTUM, (name, len));
        }
        let (mut ended, mut moved) = (Vec::new(), 0);
        while let Some((name, left)) = queue.front_mut() {
            (*left, moved) = (*left - 1, moved + 1);
            let (name, is_finished) = (*name, *left == 0);
            queue.charge(QUANTUM, is_finished);
            if is_finished {
                ended.push((name, moved));
                queue.pop_front();
            }
        }
        ended
    }

    #[test]
    fn a_short_transfer_passes_a_long_one() {
        assert_eq!(endings(&[2048, 4]), [(1, 7), (0, 2052)]);
    }

    #[test]
    fn short_transfers_do_not_starve_a_long_one() {
        let lengths = Vec::from_iter([1; 100].into_iter().chain([20]));
        assert!(endings(&lengths).contains(&(100, 40)));
    }

    #[test]
    fn like_transfers_end_in_their_order() {
        assert_eq!(endings(&[16, 8, 16]), [(0, 16), (1, 24), (2, 40)]);
    }
}
