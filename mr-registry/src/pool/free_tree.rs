//! The free blocks in order of size: a treap whose nodes are recycled, so that it stops allocating
//! once it has reached its largest size. A `BTreeSet` allocates and frees as it rebalances.

use std::cmp::Ordering;

use slab::Slab;

use crate::util::priority;

/// Ordered by length, then by address.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct FreeBlock {
    pub(super) len: usize,
    pub(super) start: usize,
    pub(super) id: usize,
}

type Subtree = Option<usize>;

struct Node {
    block: FreeBlock,
    priority: u64,
    left: Subtree,
    right: Subtree,
}

#[derive(Default)]
pub(super) struct FreeTree {
    nodes: Slab<Node>,
    root: Subtree,
    inserts: u64,
}

impl FreeTree {
    pub(super) fn insert(&mut self, block: FreeBlock) {
        self.inserts += 1;
        let node = Node {
            block,
            priority: priority(self.inserts),
            left: None,
            right: None,
        };
        let new = self.nodes.insert(node);
        self.root = Some(self.insert_under(self.root, new));
    }

    pub(super) fn remove(&mut self, block: FreeBlock) {
        self.root = self.remove_under(self.root, block);
    }

    /// The smallest block of at least `len` bytes that `fits`.
    pub(super) fn smallest(
        &self,
        len: usize,
        fits: impl Fn(FreeBlock) -> bool + Copy,
    ) -> Option<FreeBlock> {
        self.smallest_under(self.root, len, fits)
    }

    pub(super) fn largest(&self) -> Option<FreeBlock> {
        let right_edge = std::iter::successors(self.root, |&at| self.nodes[at].right);
        right_edge.last().map(|at| self.nodes[at].block)
    }

    fn smallest_under(
        &self,
        mut tree: Subtree,
        len: usize,
        fits: impl Fn(FreeBlock) -> bool + Copy,
    ) -> Option<FreeBlock> {
        loop {
            let node = &self.nodes[tree?];
            if node.block.len >= len {
                let found = self.smallest_under(node.left, len, fits);
                if found.is_some() || fits(node.block) {
                    return found.or(Some(node.block));
                }
            }
            tree = node.right;
        }
    }

    fn insert_under(&mut self, tree: Subtree, new: usize) -> usize {
        let Node {
            block, priority, ..
        } = self.nodes[new];
        let Some(at) = tree.filter(|&at| self.nodes[at].priority > priority) else {
            (self.nodes[new].left, self.nodes[new].right) = self.split(tree, block);
            return new;
        };
        if block < self.nodes[at].block {
            self.nodes[at].left = Some(self.insert_under(self.nodes[at].left, new));
        } else {
            self.nodes[at].right = Some(self.insert_under(self.nodes[at].right, new));
        }
        at
    }

    fn remove_under(&mut self, tree: Subtree, block: FreeBlock) -> Subtree {
        let at = tree?;
        let Node { left, right, .. } = self.nodes[at];
        match block.cmp(&self.nodes[at].block) {
            Ordering::Less => self.nodes[at].left = self.remove_under(left, block),
            Ordering::Greater => self.nodes[at].right = self.remove_under(right, block),
            Ordering::Equal => {
                self.nodes.remove(at);
                return self.join(left, right);
            }
        }
        tree
    }

    /// The blocks before `block`, and the rest.
    fn split(&mut self, tree: Subtree, block: FreeBlock) -> (Subtree, Subtree) {
        let Some(at) = tree else { return (None, None) };
        if self.nodes[at].block < block {
            let (before, after) = self.split(self.nodes[at].right, block);
            self.nodes[at].right = before;
            (tree, after)
        } else {
            let (before, after) = self.split(self.nodes[at].left, block);
            self.nodes[at].left = after;
            (before, tree)
        }
    }

    fn join(&mut self, before: Subtree, after: Subtree) -> Subtree {
        let (Some(first), Some(second)) = (before, after) else {
            return before.or(after);
        };
        if self.nodes[first].priority > self.nodes[second].priority {
            self.nodes[first].right = self.join(self.nodes[first].right, after);
            before
        } else {
            self.nodes[second].left = self.join(before, self.nodes[second].left);
            after
        }
    }
}
