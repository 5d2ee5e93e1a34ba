//! The arithmetic of an elastic job, as one process would do it.
//!
//! Gradients are small whole numbers, so their sums are exact in any order. One more parameter has an
//! element for each process, and shows after a step whose gradients it has summed.

use gradient_sync::{Optimizer, ReduceOp, Step, Weight};
use half::bf16;

use super::roll::{MOST_PROCESSES, Processes};
use super::script::Script;

pub trait Stored: Weight<Master = f32> {
    fn narrow(value: f32) -> Self;

    fn widen(self) -> f32;
}

impl Stored for f32 {
    fn narrow(value: f32) -> Self {
        value
    }

    fn widen(self) -> f32 {
        self
    }
}

impl Stored for bf16 {
    fn narrow(value: f32) -> Self {
        Self::from_f32(value)
    }

    fn widen(self) -> f32 {
        self.to_f32()
    }
}

/// Its result depends on the state and on the number of the update, so a loss of either shows.
pub struct Descent;

impl Optimizer for Descent {
    fn learning_rate(&self) -> f64 {
        0.25
    }

    fn state_names(&self) -> &'static [&'static str] {
        &["velocity"]
    }

    fn update(&self, step: Step, weights: &mut [f32], gradients: &[f32], state: &mut [&mut [f32]]) {
        let rate = step.learning_rate() as f32 / step.number() as f32;
        for ((weight, gradient), velocity) in weights.iter_mut().zip(gradients).zip(&mut *state[0])
        {
            *velocity = 0.75 * *velocity + gradient;
            *weight -= rate * *velocity;
        }
    }
}

/// The rule of the parameter that shows the contributors: the weights are the last gradients.
pub struct Attendance;

impl Optimizer for Attendance {
    fn learning_rate(&self) -> f64 {
        1.0
    }

    fn update(&self, _: Step, weights: &mut [f32], gradients: &[f32], _: &mut [&mut [f32]]) {
        weights.copy_from_slice(gradients);
    }
}

/// The parameters' sizes. The first shows the contributors.
pub fn counts(script: &Script) -> impl Iterator<Item = usize> {
    std::iter::once(MOST_PROCESSES).chain(script.counts.iter().copied())
}

/// The first weights of a process that starts the job. Only one process's may be used.
pub fn initial(script: &Script, process: usize) -> Vec<f32> {
    let all = 0..counts(script).sum();
    all.map(|at| ((at + process) % 31) as f32).collect()
}

/// The sum of what these processes have for a step, of all the parameters one after another.
pub fn gradients(script: &Script, processes: Processes, step: u64) -> Vec<f32> {
    let attendance = (0..MOST_PROCESSES).map(|it| f32::from(u8::from(processes.contains(it))));
    let rest = values(processes, step, script.counts.iter().sum());
    attendance.chain(rest).collect()
}

/// The sum of numbers that differ by process, step and place.
pub fn values(processes: Processes, step: u64, count: usize) -> Vec<f32> {
    const PERIOD: usize = 251;
    let value = |at: usize, process: usize| {
        ((at * (process + 2) + step as usize * 7 + process) % PERIOD % 17) as f32 - 8.0
    };
    let period = (0..PERIOD.min(count)).map(|at| processes.iter().map(|it| value(at, it)).sum());
    let mut values = Vec::from_iter(period).repeat(count.div_ceil(PERIOD));
    values.truncate(count);
    values
}

pub fn contributors(weights: &[f32]) -> Processes {
    (0..MOST_PROCESSES)
        .filter(|&it| weights[it] != 0.0)
        .collect()
}

pub struct Model {
    master: Vec<f32>,
    velocities: Vec<f32>,
    steps: u64,
}

impl Model {
    pub fn new(master: Vec<f32>) -> Self {
        Self {
            velocities: vec![0.0; master.len() - MOST_PROCESSES],
            master,
            steps: 0,
        }
    }

    pub fn weights<T: Stored>(&self) -> Vec<f32> {
        self.master
            .iter()
            .map(|&it| T::narrow(it).widen())
            .collect()
    }

    /// The `norm` is the one that the step reported, since its last bits depend on the shards. The
    /// error is the true one, if that is further off.
    pub fn step<T: Stored>(
        &mut self,
        script: &Script,
        contributors: Processes,
        norm: Option<f64>,
    ) -> Result<(), f64> {
        let divisor = match script.op {
            ReduceOp::Avg => contributors.len() as f32,
            _ => 1.0,
        };
        let mut sums = gradients(script, contributors, self.steps);
        (sums.iter_mut()).for_each(|it| *it = T::narrow(*it / divisor).widen());
        let mut scale = 1.0;
        if let Some(limit) = script.clip_norm {
            let squares = sums.iter().map(|&it| f64::from(it) * f64::from(it));
            let exact = squares.sum::<f64>().sqrt();
            let norm = norm
                .filter(|it| (it / exact - 1.0).abs() < 1e-9)
                .ok_or(exact)?;
            scale = (limit / (norm + 1e-6)).min(1.0);
        }
        let scale = (scale * script.halves.unwrap_or(1.0)) as f32;
        sums.iter_mut().for_each(|it| *it *= scale);
        self.steps += 1;
        let step = Step::new(self.steps, Descent.learning_rate());
        let (attendance, weights) = self.master.split_at_mut(MOST_PROCESSES);
        attendance.copy_from_slice(&sums[..MOST_PROCESSES]);
        Descent.update(
            step,
            weights,
            &sums[MOST_PROCESSES..],
            &mut [&mut self.velocities],
        );
        Ok(())
    }
}
