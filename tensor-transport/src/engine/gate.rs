//! Operations that wait for the user's work on a device before they begin.

use std::collections::VecDeque;

use super::{Engine, Id, Memory, Op, Route};
use crate::ErrorKind;

#[derive(Default)]
pub(super) struct Gate {
    /// In the order in which they were started.
    held: VecDeque<Id>,
    /// The lines of those, so that nothing started later overtakes them.
    lines: foldhash::HashSet<Line>,
}

/// Operations with one peer under one key keep their order, each way.
type Line = (Route, bool);

fn line_of(op: &Op) -> Option<Line> {
    Some((op.route()?, op.is_outgoing()))
}

impl Gate {
    pub fn is_empty(&self) -> bool {
        self.held.is_empty()
    }

    /// Lets the operation through, or keeps it.
    fn admits(&mut self, id: Id, op: &Op) -> Result<bool, ErrorKind> {
        let is_behind =
            !self.lines.is_empty() && line_of(op).is_some_and(|line| self.lines.contains(&line));
        let is_ready = match &op.memory {
            _ if is_behind => false,
            Memory::Owned(tensor) => tensor.storage.fences.are_passed()?,
            _ => true,
        };
        if !is_ready {
            self.held.push_back(id);
            self.lines.extend(line_of(op));
        }
        Ok(is_ready)
    }
}

impl Engine {
    pub(super) fn begin_when_ready(&mut self, id: Id) {
        let Some(op) = self.ops.get(id).filter(|op| op.verdict.is_none()) else {
            return;
        };
        match self.gate.admits(id, op) {
            Ok(true) => self.begin(id),
            Ok(false) => {}
            Err(kind) => self.end(id, Err(kind)),
        }
    }

    /// Says whether any operation has left the gate.
    pub(super) fn tend_gate(&mut self) -> bool {
        let count = self.gate.held.len();
        if count == 0 {
            return false;
        }
        self.gate.lines.clear();
        for _ in 0..count {
            // It is taken out first, so that no panic can make it begin twice.
            if let Some(id) = self.gate.held.pop_front() {
                self.begin_when_ready(id);
            }
        }
        self.gate.held.len() < count
    }
}
