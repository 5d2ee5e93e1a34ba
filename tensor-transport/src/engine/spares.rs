//! Byte vectors kept for reuse, so that messages cost no allocation.

const SMALLEST: usize = 256;
/// From 256 bytes to 128 KiB.
const CLASSES: usize = 10;
const BYTES_PER_CLASS: usize = 512 * 1024;

/// Sorted by size, so that a small message that waits long does not hold a large vector.
#[derive(Default)]
pub(super) struct Spares([Vec<Vec<u8>>; CLASSES]);

impl Spares {
    fn class(&mut self, capacity: usize) -> Option<&mut Vec<Vec<u8>>> {
        self.0
            .get_mut((capacity / SMALLEST).checked_ilog2()? as usize)
    }

    pub fn copy_of(&mut self, bytes: &[u8]) -> Vec<u8> {
        let capacity = bytes.len().max(SMALLEST).next_power_of_two();
        let spare = self.class(capacity).and_then(Vec::pop);
        let mut copy = spare.unwrap_or_else(|| Vec::with_capacity(capacity));
        cm_endpoint::copy::append(bytes, &mut copy);
        copy
    }

    pub fn put(&mut self, mut spare: Vec<u8>) {
        let capacity = spare.capacity();
        if let Some(class) = self.class(capacity)
            && class.len() * capacity < BYTES_PER_CLASS
        {
            spare.clear();
            class.push(spare);
        }
    }
}

/// What follows the head of a received message.
#[derive(Debug, Default)]
pub(crate) struct Payload {
    pub(super) message: Vec<u8>,
    pub(super) start: usize,
}

impl Payload {
    pub fn bytes(&self) -> &[u8] {
        &self.message[self.start..]
    }
}
