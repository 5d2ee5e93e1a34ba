//! Queues by key, in which sends and receives wait for each other.

use std::collections::hash_map::Entry;
use std::hash::Hash;

use hashlink::LinkedHashMap;

use super::Map;

/// Most keys have one entry at a time, which then costs no allocation.
struct Line<I, T> {
    first: (I, T),
    rest: Option<Box<LinkedHashMap<I, T>>>,
}

/// Each entry has an id, by which it can leave from anywhere in its line.
pub(super) struct Lines<K, I, T>(Map<K, Line<I, T>>);

impl<K, I, T> Default for Lines<K, I, T> {
    fn default() -> Self {
        Self(Map::default())
    }
}

impl<K: Hash + Eq, I: Hash + Eq, T> Lines<K, I, T> {
    pub fn push(&mut self, key: K, id: I, value: T) {
        match self.0.entry(key) {
            Entry::Occupied(line) => {
                line.into_mut()
                    .rest
                    .get_or_insert_default()
                    .insert(id, value);
            }
            Entry::Vacant(line) => drop(line.insert(Line {
                first: (id, value),
                rest: None,
            })),
        }
    }

    pub fn pop(&mut self, key: &K) -> Option<(I, T)> {
        let line = self.0.get_mut(key)?;
        match line.rest.as_mut().and_then(|rest| rest.pop_front()) {
            Some(next) => Some(std::mem::replace(&mut line.first, next)),
            None => self.0.remove(key).map(|line| line.first),
        }
    }

    pub fn remove(&mut self, key: &K, id: I) -> Option<T> {
        let line = self.0.get_mut(key)?;
        if line.first.0 != id {
            return line.rest.as_mut()?.remove(&id);
        }
        self.pop(key).map(|(_, value)| value)
    }

    /// The oldest entry of each line.
    pub fn firsts(&self) -> impl Iterator<Item = (&K, &T)> {
        self.0.iter().map(|(key, line)| (key, &line.first.1))
    }

    /// Removes every line whose key and oldest entry pass `test`.
    pub fn drain(&mut self, test: impl Fn(&K, &T) -> bool) -> Vec<T> {
        let lines = self.0.extract_if(|key, line| test(key, &line.first.1));
        let entries = lines.flat_map(|(_, line)| {
            let rest = line.rest.into_iter().flat_map(|rest| *rest);
            std::iter::once(line.first).chain(rest)
        });
        entries.map(|(_, value)| value).collect()
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;
    use std::hash::{Hash, Hasher};

    use super::Lines;

    #[test]
    fn each_key_keeps_its_own_order_through_removals() {
        let mut lines = Lines::default();
        (0..10).for_each(|n| lines.push(n % 2, n, n));
        assert_eq!(lines.remove(&0, 4), Some(4));
        assert_eq!(lines.remove(&0, 0), Some(0));
        assert_eq!(lines.remove(&0, 5), None);
        assert_eq!(
            Vec::from_iter(std::iter::from_fn(|| lines.pop(&0))),
            [(2, 2), (6, 6), (8, 8)]
        );
        assert_eq!(lines.drain(|_, _| true), [1, 3, 5, 7, 9]);
        assert!(lines.0.is_empty());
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
    fn leaving_a_long_line_takes_few_comparisons() {
        const COUNT: usize = 10_000;
        let (comparisons, mut lines) = (Cell::new(0), Lines::default());
        (0..COUNT).for_each(|n| lines.push((), Counted(n, &comparisons), n));
        for n in (0..COUNT).rev() {
            assert_eq!(lines.remove(&(), Counted(n, &comparisons)), Some(n));
        }
        assert!(comparisons.get() < 4 * COUNT, "{comparisons:?}");
    }
}
