//! The one history that all the processes of an elastic job must have.

use std::collections::BTreeMap;

use super::model::{self, Model, Stored};
use super::roll::Processes;
use super::script::Script;
use crate::rank::expect_same;
use crate::verdict;

/// What a process has after a step.
pub struct Outcome {
    pub process: usize,
    pub steps: u64,
    pub weights: Vec<f32>,
    pub norm: Option<f64>,
    /// Its group before the step, and after.
    pub groups: [Processes; 2],
}

struct Entry {
    contributors: Processes,
    norm: Option<f64>,
    weights: Vec<f32>,
}

#[derive(Default)]
pub struct Ledger {
    model: Option<Model>,
    /// The start, and then each step.
    entries: Vec<Entry>,
    /// By step and process, over whom the retried call before that step has summed.
    own_calls: BTreeMap<(u64, usize), Processes>,
    last_step: Option<u64>,
}

impl Ledger {
    /// The most that any process has taken.
    pub fn steps(&self) -> u64 {
        self.entries.len().saturating_sub(1) as u64
    }

    pub fn latest_contributors(&self) -> Processes {
        (self.entries.last()).map_or(Processes::default(), |it| it.contributors)
    }

    /// Picks a last step that no process has finished.
    pub fn wind_up(&mut self) {
        self.last_step = Some(self.steps() + 1);
    }

    pub fn is_last(&self, steps: u64) -> bool {
        self.last_step == Some(steps)
    }

    pub fn has_ended(&self) -> bool {
        self.is_last(self.steps())
    }

    /// The job starts from the weights of its first process.
    pub fn check_start(&mut self, script: &Script, weights: &[f32]) {
        if self.entries.is_empty() {
            let first = model::initial(script, 0);
            self.model = Some(Model::new(first.clone()));
            self.entries.push(Entry {
                contributors: Processes::default(),
                norm: None,
                weights: first,
            });
        }
        self.check_weights(0, weights);
    }

    pub fn check_weights(&self, steps: u64, weights: &[f32]) {
        let Some(entry) = self.entries.get(steps as usize) else {
            verdict::fail(format_args!(
                "it has the weights of step {steps}, which nobody took"
            ));
        };
        let bits = |values: &[f32]| Vec::from_iter(values.iter().map(|it| it.to_bits()));
        expect_same(
            format_args!("step {steps}"),
            &bits(weights),
            &bits(&entry.weights),
        );
    }

    pub fn note_own_call(&mut self, steps: u64, process: usize, over: Processes) {
        self.own_calls.insert((steps + 1, process), over);
    }

    pub fn check_step<T: Stored>(&mut self, script: &Script, outcome: &Outcome) {
        let (steps, contributors) = (outcome.steps, model::contributors(&outcome.weights));
        let [before, after] = outcome.groups;
        if !(before.includes(contributors) && contributors.includes(after)) {
            verdict::fail(format_args!(
                "step {steps} began among {before:?} and ended among {after:?}, but summed {contributors:?}"
            ));
        }
        if steps > self.steps() {
            self.add::<T>(script, contributors, outcome.norm);
        }
        let entry = &self.entries[steps as usize];
        if (entry.contributors, entry.norm) != (contributors, outcome.norm) {
            verdict::fail(format_args!(
                "step {steps} was taken twice: by {:?} with a norm of {:?}, and by {contributors:?} with {:?}",
                entry.contributors, entry.norm, outcome.norm
            ));
        }
        self.check_weights(steps, &outcome.weights);
        let own_call = |process| self.own_calls.get(&(steps, process));
        if (contributors.iter()).any(|it| own_call(it) != own_call(outcome.process)) {
            verdict::fail(format_args!(
                "{contributors:?} took step {steps} after different results of a retried call"
            ));
        }
        if before != after {
            verdict::count(match contributors == after {
                true => "steps that were summed without a lost rank",
                false => "steps that kept the gradients of a lost rank",
            });
        }
    }

    fn add<T: Stored>(&mut self, script: &Script, contributors: Processes, norm: Option<f64>) {
        let (steps, latest) = (self.steps() + 1, self.latest_contributors());
        let mut dropped = self
            .entries
            .iter()
            .map(|it| it.contributors.without(latest));
        if dropped.any(|it| !it.among(contributors).is_empty()) {
            verdict::fail(format_args!(
                "one of {contributors:?} came back for step {steps}"
            ));
        }
        let model = self.model.as_mut().expect("a process checks its start");
        if let Err(exact) = model.step::<T>(script, contributors, norm) {
            verdict::fail(format_args!(
                "step {steps} gave a norm of {norm:?} for {exact}"
            ));
        }
        self.entries.push(Entry {
            contributors,
            norm,
            weights: model.weights::<T>(),
        });
    }
}
