//! Queues by key, in which sends and receives wait for each other.

use std::collections::VecDeque;
use std::collections::hash_map::Entry;
use std::hash::Hash;

use foldhash::HashMap;

/// Most keys have one entry at a time, which then costs no allocation.
struct Line<T> {
    first: T,
    rest: VecDeque<T>,
}

pub(super) struct Lines<K, T>(HashMap<K, Line<T>>);

impl<K, T> Default for Lines<K, T> {
    fn default() -> Self {
        Self(HashMap::default())
    }
}

impl<K: Hash + Eq, T> Lines<K, T> {
    pub fn push(&mut self, key: K, value: T) {
        match self.0.entry(key) {
            Entry::Occupied(line) => line.into_mut().rest.push_back(value),
            Entry::Vacant(line) => drop(line.insert(Line {
                first: value,
                rest: VecDeque::new(),
            })),
        }
    }

    pub fn pop(&mut self, key: &K) -> Option<T> {
        self.remove(key, |_| true)
    }

    /// Removes the oldest entry under `key` that passes `test`.
    pub fn remove(&mut self, key: &K, test: impl Fn(&T) -> bool) -> Option<T> {
        let line = self.0.get_mut(key)?;
        if !test(&line.first) {
            return line.rest.remove(line.rest.iter().position(test)?);
        }
        match line.rest.pop_front() {
            Some(next) => Some(std::mem::replace(&mut line.first, next)),
            None => self.0.remove(key).map(|line| line.first),
        }
    }

    /// Removes every line whose key and oldest entry pass `test`.
    pub fn drain(&mut self, test: impl Fn(&K, &T) -> bool) -> Vec<T> {
        let lines = self.0.extract_if(|key, line| test(key, &line.first));
        lines
            .flat_map(|(_, line)| std::iter::once(line.first).chain(line.rest))
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use super::Lines;

    #[test]
    fn each_key_keeps_its_own_order_through_removals() {
        let mut lines = Lines::default();
        (0..8).for_each(|n| lines.push(n % 2, n));
        assert_eq!(lines.remove(&0, |&n| n == 4), Some(4));
        assert_eq!(lines.remove(&0, |&n| n == 5), None);
        assert_eq!(
            Vec::from_iter(std::iter::from_fn(|| lines.pop(&0))),
            [0, 2, 6]
        );
        assert_eq!(lines.drain(|_, _| true), [1, 3, 5, 7]);
        assert!(lines.0.is_empty());
    }
}
