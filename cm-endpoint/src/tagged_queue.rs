//! A queue from which all the items with one tag can be taken, with no look at the others.

use std::collections::VecDeque;
use std::collections::hash_map::Entry;
use std::hash::Hash;

use foldhash::HashMap;

/// Items are numbered as they come, and a number is never used again.
pub(crate) struct TaggedQueue<K, T> {
    /// An item that is taken leaves its place empty until that reaches the front.
    places: VecDeque<TaggedSlot<K, T>>,
    front: u64,
    /// The first and the last place of each tag, among those before `unchained`. Places are added
    /// only when a tag is asked for, so items that just pass through cost no hashing.
    chains: HashMap<K, (u64, u64)>,
    unchained: u64,
}

struct TaggedSlot<K, T> {
    tag: K,
    next_of_tag: Option<u64>,
    item: Option<T>,
}

impl<K, T> Default for TaggedQueue<K, T> {
    fn default() -> Self {
        Self {
            places: VecDeque::new(),
            front: 0,
            chains: HashMap::default(),
            unchained: 0,
        }
    }
}

impl<K: Copy + Hash + Eq, T> TaggedQueue<K, T> {
    pub fn is_empty(&self) -> bool {
        self.places.is_empty()
    }

    pub fn next_number(&self) -> u64 {
        self.front + self.places.len() as u64
    }

    pub fn push(&mut self, tag: K, item: T) {
        self.places.push_back(TaggedSlot {
            tag,
            next_of_tag: None,
            item: Some(item),
        });
    }

    fn index(&self, number: u64) -> Option<usize> {
        number.checked_sub(self.front)?.try_into().ok()
    }

    fn place(&mut self, number: u64) -> Option<&mut TaggedSlot<K, T>> {
        self.places.get_mut(self.index(number)?)
    }

    pub fn get(&self, number: u64) -> Option<&T> {
        self.places.get(self.index(number)?)?.item.as_ref()
    }

    pub fn get_mut(&mut self, number: u64) -> Option<&mut T> {
        self.place(number)?.item.as_mut()
    }

    pub fn front_mut(&mut self) -> Option<&mut T> {
        self.get_mut(self.front)
    }

    pub fn pop_front(&mut self) -> Option<T> {
        self.take(self.front)
    }

    pub fn take(&mut self, number: u64) -> Option<T> {
        let item = self.place(number)?.item.take();
        while let Some(place) = self.places.front().filter(|place| place.item.is_none()) {
            if self.front < self.unchained {
                self.unchain(place.tag, self.front, place.next_of_tag);
            }
            self.places.pop_front();
            self.front += 1;
        }
        item
    }

    /// Takes the oldest item with this tag.
    pub fn take_tagged(&mut self, tag: K) -> Option<T> {
        if self.is_empty() {
            return None;
        }
        self.chain_newcomers();
        loop {
            let &(first, _) = self.chains.get(&tag)?;
            let next = self.place(first)?.next_of_tag;
            self.unchain(tag, first, next);
            if let Some(item) = self.take(first) {
                return Some(item);
            }
        }
    }

    fn chain_newcomers(&mut self) {
        for number in self.unchained.max(self.front)..self.next_number() {
            let tag = self.places[(number - self.front) as usize].tag;
            let (_, last) = self.chains.entry(tag).or_insert((number, number));
            let before = std::mem::replace(last, number);
            if let Some(place) = self.place(before).filter(|_| before != number) {
                place.next_of_tag = Some(number);
            }
        }
        self.unchained = self.next_number();
    }

    /// Moves a tag's chain on to `next`, if it starts at `number`.
    fn unchain(&mut self, tag: K, number: u64, next: Option<u64>) {
        if let Entry::Occupied(mut chain) = self.chains.entry(tag)
            && chain.get().0 == number
        {
            match next {
                Some(next) => chain.get_mut().0 = next,
                None => drop(chain.remove()),
            }
        }
    }

    pub fn clear(&mut self) {
        self.front = self.next_number();
        self.places.clear();
        self.chains.clear();
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;
    use std::hash::Hasher;

    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn it_agrees_with_a_list(steps in prop::collection::vec((0..5, 0..4u8, 0..40u64), 0..120)) {
            let (mut queue, mut list) = (TaggedQueue::default(), Vec::new());
            for (action, tag, number) in steps {
                let (taken, index) = match action {
                    0 => (queue.pop_front(), (!list.is_empty()).then_some(0)),
                    1 => (queue.take_tagged(tag), list.iter().position(|&(it, _)| it == tag)),
                    2 => (queue.take(number), list.iter().position(|&(_, it)| it == number)),
                    _ => {
                        list.push((tag, queue.next_number()));
                        queue.push(tag, queue.next_number());
                        continue;
                    }
                };
                prop_assert_eq!(taken, index.map(|index| list.remove(index).1));
                prop_assert_eq!(queue.front_mut().copied(), list.first().map(|it| it.1));
                prop_assert_eq!(queue.is_empty(), list.is_empty());
                prop_assert!(!list.is_empty() || queue.chains.is_empty());
            }
        }
    }

    #[derive(Clone, Copy)]
    struct Counted<'a>(usize, &'a Cell<usize>);

    impl PartialEq for Counted<'_> {
        fn eq(&self, other: &Self) -> bool {
            self.1.set(self.1.get() + 1);
            self.0 == other.0
        }
    }

    impl Eq for Counted<'_> {}

    impl Hash for Counted<'_> {
        fn hash<H: Hasher>(&self, state: &mut H) {
            self.0.hash(state);
        }
    }

    #[test]
    fn taking_by_tag_from_a_long_queue_takes_few_comparisons() {
        const COUNT: usize = 10_000;
        let (comparisons, mut queue) = (Cell::new(0), TaggedQueue::default());
        (0..COUNT).for_each(|n| queue.push(Counted(n, &comparisons), n));
        for n in (0..COUNT).rev() {
            assert_eq!(queue.take_tagged(Counted(n, &comparisons)), Some(n));
        }
        assert!(comparisons.get() < 6 * COUNT, "{comparisons:?}");
    }
}
