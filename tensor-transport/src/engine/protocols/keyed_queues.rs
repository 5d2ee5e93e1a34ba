//! A first-in, first-out queue for each key, in which sends and receives wait for each other.

use std::collections::hash_map::Entry;
use std::hash::Hash;

use hashlink::LinkedHashMap;

use crate::engine::Map;

/// Most keys have one entry at a time, which then costs no allocation.
struct Fifo<I, T> {
    first: (I, T),
    rest: Option<Box<LinkedHashMap<I, T>>>,
}

/// Each entry has an id, by which it can leave from anywhere in its queue.
pub(super) struct KeyedQueues<K, I, T>(Map<K, Fifo<I, T>>);

impl<K, I, T> Default for KeyedQueues<K, I, T> {
    fn default() -> Self {
        Self(Map::default())
    }
}

impl<K: Hash + Eq, I: Hash + Eq, T> KeyedQueues<K, I, T> {
    pub fn push(&mut self, key: K, id: I, value: T) {
        match self.0.entry(key) {
            Entry::Occupied(queue) => {
                let rest = queue.into_mut().rest.get_or_insert_default();
                rest.insert(id, value);
            }
            Entry::Vacant(queue) => drop(queue.insert(Fifo {
                first: (id, value),
                rest: None,
            })),
        }
    }

    pub fn pop(&mut self, key: &K) -> Option<(I, T)> {
        let queue = self.0.get_mut(key)?;
        match queue.rest.as_mut().and_then(|rest| rest.pop_front()) {
            Some(next) => Some(std::mem::replace(&mut queue.first, next)),
            None => self.0.remove(key).map(|queue| queue.first),
        }
    }

    pub fn remove(&mut self, key: &K, id: I) -> Option<T> {
        let queue = self.0.get_mut(key)?;
        if queue.first.0 != id {
            return queue.rest.as_mut()?.remove(&id);
        }
        self.pop(key).map(|(_, value)| value)
    }

    /// The oldest entry of each queue.
    pub fn firsts(&self) -> impl Iterator<Item = (&K, &T)> {
        self.0.iter().map(|(key, queue)| (key, &queue.first.1))
    }

    /// Removes every queue whose key and oldest entry pass `test`.
    pub fn drain(&mut self, test: impl Fn(&K, &T) -> bool) -> Vec<T> {
        let queues = self.0.extract_if(|key, queue| test(key, &queue.first.1));
        let entries = queues.flat_map(|(_, queue)| {
            let rest = queue.rest.into_iter().flat_map(|rest| *rest);
            std::iter::once(queue.first).chain(rest)
        });
        entries.map(|(_, value)| value).collect()
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;
    use std::hash::{Hash, Hasher};

    use super::KeyedQueues;

    #[test]
    fn each_key_keeps_its_own_order_through_removals() {
        let mut queues = KeyedQueues::default();
        (0..10).for_each(|n| queues.push(n % 2, n, n));
        assert_eq!(queues.remove(&0, 4), Some(4));
        assert_eq!(queues.remove(&0, 0), Some(0));
        assert_eq!(queues.remove(&0, 5), None);
        assert_eq!(
            Vec::from_iter(std::iter::from_fn(|| queues.pop(&0))),
            [(2, 2), (6, 6), (8, 8)]
        );
        assert_eq!(queues.drain(|_, _| true), [1, 3, 5, 7, 9]);
        assert!(queues.0.is_empty());
    }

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
    fn leaving_a_long_queue_takes_few_comparisons() {
        const COUNT: usize = 10_000;
        let (comparisons, mut queues) = (Cell::new(0), KeyedQueues::default());
        (0..COUNT).for_each(|n| queues.push((), Counted(n, &comparisons), n));
        for n in (0..COUNT).rev() {
            assert_eq!(queues.remove(&(), Counted(n, &comparisons)), Some(n));
        }
        assert!(comparisons.get() < 4 * COUNT, "{comparisons:?}");
    }
}
