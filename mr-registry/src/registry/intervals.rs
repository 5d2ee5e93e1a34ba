//! A persistent interval tree: a change copies one path, and shares the rest with the old version.
//!
//! Regions can overlap (an adopted `Vec` lies inside a slab of the global allocator), so the
//! predecessor search of an ordinary persistent map would miss some. This is a treap ordered by
//! start, in which each node knows the furthest end beneath it.

use std::cmp::Ordering;
use std::sync::Arc;

use crate::util::priority;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Key {
    pub(super) start: usize,
    /// Unique among the intervals of one tree.
    pub(super) id: u64,
}

pub(super) struct Intervals<V>(Option<Arc<Node<V>>>);

struct Node<V> {
    key: Key,
    end: usize,
    furthest_end: usize,
    left: Intervals<V>,
    right: Intervals<V>,
    value: V,
}

impl<V> Default for Intervals<V> {
    fn default() -> Self {
        Self(None)
    }
}

impl<V> Clone for Intervals<V> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<V: Clone> Intervals<V> {
    /// Offers `accept` the intervals that contain `start..end`, greatest key first, until it takes one.
    pub(super) fn find_map<T>(
        &self,
        start: usize,
        end: usize,
        accept: impl Fn(&V) -> Option<T> + Copy,
    ) -> Option<T> {
        let mut tree = self;
        loop {
            let node = tree.0.as_deref().filter(|node| node.furthest_end >= end)?;
            if node.key.start <= start {
                let found = node.right.find_map(start, end, accept);
                let found = found.or_else(|| (node.end >= end).then(|| accept(&node.value))?);
                if found.is_some() {
                    return found;
                }
            }
            tree = &node.left;
        }
    }

    pub(super) fn for_each(&self, visit: &mut impl FnMut(&V)) {
        if let Some(node) = &self.0 {
            node.left.for_each(visit);
            visit(&node.value);
            node.right.for_each(visit);
        }
    }

    pub(super) fn with(&self, key: Key, end: usize, value: V) -> Self {
        match &self.0 {
            Some(node) if priority(node.key.id) > priority(key.id) => {
                if key < node.key {
                    node.above(node.left.with(key, end, value), node.right.clone())
                } else {
                    node.above(node.left.clone(), node.right.with(key, end, value))
                }
            }
            _ => {
                let (left, right) = self.split(key);
                Self::node(key, end, value, left, right)
            }
        }
    }

    pub(super) fn without(&self, key: Key) -> Self {
        let Some(node) = &self.0 else {
            return Self(None);
        };
        match key.cmp(&node.key) {
            Ordering::Less => node.above(node.left.without(key), node.right.clone()),
            Ordering::Greater => node.above(node.left.clone(), node.right.without(key)),
            Ordering::Equal => node.left.join(&node.right),
        }
    }

    /// The intervals before `key`, and the rest.
    fn split(&self, key: Key) -> (Self, Self) {
        let Some(node) = &self.0 else {
            return (Self(None), Self(None));
        };
        if node.key < key {
            let (before, after) = node.right.split(key);
            (node.above(node.left.clone(), before), after)
        } else {
            let (before, after) = node.left.split(key);
            (before, node.above(after, node.right.clone()))
        }
    }

    /// Every key of `later` must be greater than every key of `self`.
    fn join(&self, later: &Self) -> Self {
        match (&self.0, &later.0) {
            (None, _) => later.clone(),
            (_, None) => self.clone(),
            (Some(first), Some(second)) if priority(first.key.id) > priority(second.key.id) => {
                first.above(first.left.clone(), first.right.join(later))
            }
            (_, Some(second)) => second.above(self.join(&second.left), second.right.clone()),
        }
    }

    fn node(key: Key, end: usize, value: V, left: Self, right: Self) -> Self {
        let children = left.0.iter().chain(&right.0);
        let furthest_end = children
            .map(|child| child.furthest_end)
            .fold(end, usize::max);
        Self(Some(Arc::new(Node {
            key,
            end,
            furthest_end,
            left,
            right,
            value,
        })))
    }
}

impl<V: Clone> Node<V> {
    /// A copy of this node with other children.
    fn above(&self, left: Intervals<V>, right: Intervals<V>) -> Intervals<V> {
        Intervals::node(self.key, self.end, self.value.clone(), left, right)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::sample::Index;

    use super::*;

    fn depth<V>(tree: &Intervals<V>) -> usize {
        tree.0
            .as_ref()
            .map_or(0, |node| 1 + depth(&node.left).max(depth(&node.right)))
    }

    #[test]
    fn ascending_inserts_keep_the_tree_shallow() {
        let tree = (0..100_000).fold(Intervals::default(), |tree, id| {
            let start = id as usize * 10;
            tree.with(Key { start, id }, start + 10, id)
        });
        assert!(depth(&tree) < 60, "depth {}", depth(&tree));
        assert_eq!(
            tree.find_map(777_772, 777_780, |&id| Some(id)),
            Some(77_777)
        );
    }

    proptest! {
        #[test]
        fn every_version_agrees_with_a_scan(
            steps in prop::collection::vec((0..60usize, 0..30usize, any::<Option<Index>>()), 1..80),
            queries in prop::collection::vec((0..100usize, 0..20usize), 30),
        ) {
            let mut versions = vec![(Intervals::default(), Vec::<(Key, usize)>::new())];
            for (id, (start, len, removal)) in (0..).zip(steps) {
                let (mut tree, mut model) = versions.last().unwrap().clone();
                if let Some(removal) = removal.filter(|_| id % 2 == 0 && !model.is_empty()) {
                    tree = tree.without(model.remove(removal.index(model.len())).0);
                }
                model.push((Key { start, id }, start + len));
                versions.push((tree.with(Key { start, id }, start + len, id), model));
            }
            // Every third entry is refused, as that of a dying region is.
            let accept = |&id: &u64| (id % 3 != 0).then_some(id);
            for (tree, model) in &versions {
                for &(start, len) in &queries {
                    let containing = model.iter().filter(|(key, end)| key.start <= start && start + len <= *end);
                    let expected = containing.map(|(key, _)| key).filter(|key| accept(&key.id).is_some()).max();
                    prop_assert_eq!(tree.find_map(start, start + len, accept), expected.map(|key| key.id));
                }
            }
        }
    }
}
