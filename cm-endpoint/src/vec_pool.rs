//! A free list of vectors, so that the steady state allocates nothing.

const SMALLEST_BYTES: usize = 256;
/// From 256 bytes to 512 KiB.
const CLASSES: usize = 12;
const BYTES_PER_CLASS: usize = 512 * 1024;

/// Emptied vectors, in classes of size so that a short message does not tie up a long vector.
#[derive(Debug)]
pub struct VecPool<T> {
    classes: [Vec<Vec<T>>; CLASSES],
    least_kept: usize,
}

impl<T> VecPool<T> {
    /// Each class keeps 512 KiB, or `least_kept` vectors if that is more.
    pub const fn new(least_kept: usize) -> Self {
        let classes = [const { Vec::new() }; _];
        Self {
            classes,
            least_kept,
        }
    }

    #[inline]
    fn class(&mut self, capacity: usize) -> Option<&mut Vec<Vec<T>>> {
        let index = (capacity * size_of::<T>() / SMALLEST_BYTES).checked_ilog2()?;
        self.classes.get_mut(index as usize)
    }

    /// An empty vector with room for `len` items.
    #[inline]
    pub fn take(&mut self, len: usize) -> Vec<T> {
        let smallest = SMALLEST_BYTES.div_ceil(size_of::<T>().max(1));
        let capacity = len.max(smallest).next_power_of_two();
        let spare = self.class(capacity).and_then(Vec::pop);
        let mut vector = spare.unwrap_or_else(|| Vec::with_capacity(capacity));
        vector.reserve(len);
        vector
    }

    /// Keeps `vector` for a later [`take`](Self::take), unless its class is full.
    #[inline]
    pub fn put(&mut self, mut vector: Vec<T>) {
        let (least, bytes) = (self.least_kept, vector.capacity() * size_of::<T>());
        if let Some(class) = self.class(vector.capacity())
            && (class.len() < least || class.len() * bytes < BYTES_PER_CLASS)
        {
            vector.clear();
            class.push(vector);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_vector_serves_again_only_for_a_like_size() {
        let mut pool = VecPool::<[u8; 24]>::new(0);
        let mut first = pool.take(1000);
        first.push([1; 24]);
        let address = first.as_ptr();
        pool.put(first);
        assert!(pool.take(2).capacity() < 1000);
        let again = pool.take(600);
        assert_eq!((again.as_ptr(), again.len()), (address, 0));
    }

    #[test]
    fn a_class_keeps_a_bounded_number() {
        for (least, len, kept) in [(0, 128 << 10, 4), (6, 128 << 10, 6), (6, 1 << 20, 0)] {
            let mut pool = VecPool::<u8>::new(least);
            (0..10).for_each(|_| pool.put(Vec::with_capacity(len)));
            assert_eq!(pool.classes.iter().map(Vec::len).sum::<usize>(), kept);
        }
    }
}
