//! Operations that wait before they launch: for the user's work on a device, for their memory to
//! be registered, or behind one that does.

use std::collections::VecDeque;
use std::collections::hash_map::Entry;

use super::{Engine, Id, Map, Memory, Op, Route};
use crate::ErrorKind;
use crate::tensor::Fences;

#[derive(Default)]
pub(super) struct Gate {
    /// Each starts with an operation that is not ready, which none behind it may overtake.
    lines: Map<Line, VecDeque<Id>>,
    /// The lines in which an operation has ended.
    changed: Vec<Line>,
    /// A fence is the user's code, so the drivers ask it while the engine is unlocked.
    pub fenced: VecDeque<(Id, Fences)>,
}

/// Operations with one peer under one key keep their order, each way.
type Line = (Route, bool);

fn line_of(op: &Op) -> Option<Line> {
    Some((op.route()?, op.is_outgoing()))
}

impl Gate {
    pub fn has_work(&self) -> bool {
        !self.changed.is_empty()
    }

    pub fn op_ended(&mut self, op: &Op) {
        if !self.lines.is_empty() {
            let line = line_of(op).filter(|line| self.lines.contains_key(line));
            self.changed.extend(line);
        }
    }
}

impl Engine {
    /// Launches the operation, whose peer is connected, now or when it is ready.
    pub(super) fn launch_when_ready(&mut self, id: Id) {
        self.register_for_launch(id);
        let Some(op) = self.ops.get_mut(id).filter(|op| op.verdict.is_none()) else {
            return;
        };
        if let Memory::Owned(tensor) = &op.memory
            && !tensor.storage.fences.is_empty()
        {
            op.is_fenced = true;
            (self.gate.fenced).push_back((id, tensor.storage.fences.clone()));
        }
        let is_ready = op.is_ready();
        if is_ready && self.gate.lines.is_empty() {
            return self.launch(id);
        }
        match line_of(op).map(|line| self.gate.lines.entry(line)) {
            Some(Entry::Occupied(line)) => line.into_mut().push_back(id),
            _ if is_ready => self.launch(id),
            Some(Entry::Vacant(line)) => drop(line.insert([id].into())),
            None => {}
        }
    }

    /// For an operation that has one reason fewer to wait.
    pub(super) fn launch_if_ready(&mut self, id: Id) {
        let Some(op) = self.running(id).filter(|op| op.is_ready()) else {
            return;
        };
        match line_of(op) {
            Some(line) => self.advance_line(&line),
            None => self.launch(id),
        }
    }

    fn advance_line(&mut self, line: &Line) {
        while let Some(waiting) = self.gate.lines.get_mut(line) {
            let is_waiting = |op: &Op| op.verdict.is_none() && !op.is_ready();
            match waiting.front() {
                Some(&id) if self.ops.get(id).is_some_and(is_waiting) => return,
                Some(&id) => {
                    waiting.pop_front();
                    self.launch(id);
                }
                None => drop(self.gate.lines.remove(line)),
            }
        }
    }

    /// Lets those through that were behind an operation that has ended, and says whether any was.
    pub(super) fn tend_gate(&mut self) -> bool {
        let has_work = self.gate.has_work();
        while let Some(line) = self.gate.changed.pop() {
            self.advance_line(&line);
        }
        has_work
    }

    /// The operations that wait for fences. Whoever takes one out puts it back, or calls
    /// [`fences_passed`](Self::fences_passed).
    pub fn fenced(&mut self) -> &mut VecDeque<(Id, Fences)> {
        &mut self.gate.fenced
    }

    pub fn is_running(&mut self, id: Id) -> bool {
        self.running(id).is_some()
    }

    pub fn fences_passed(&mut self, id: Id, verdict: Result<(), ErrorKind>) {
        match (self.running(id), verdict) {
            (Some(op), Ok(())) => {
                op.is_fenced = false;
                self.launch_if_ready(id);
            }
            (_, verdict) => self.end(id, verdict),
        }
    }
}
