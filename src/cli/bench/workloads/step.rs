//! A step of the parameter server.

use std::time::{Duration, Instant};

use anyhow::Result;

use super::Workload;
use crate::cli::bench::buffer::{Place, filled};
use crate::cli::bench::data::{Number, Pattern, check};
use crate::{AdamW, Group, Optimizer, ParameterServer, Step, Weight, bf16, f16};

const LEARNING_RATE: f64 = 1e-3;

/// A weight that is updated as an `f32`.
pub trait Float: Number + Weight<Master = f32> + Into<f32> {
    const NEAREST: fn(f32) -> Self;
}

impl Float for f32 {
    const NEAREST: fn(f32) -> Self = |value| value;
}

impl Float for f16 {
    const NEAREST: fn(f32) -> Self = Self::from_f32;
}

impl Float for bf16 {
    const NEAREST: fn(f32) -> Self = Self::from_f32;
}

/// The server, and beside it a whole model that this rank steps alone, to check against.
pub struct AdamWStep<'a, T: Float> {
    group: &'a Group,
    pattern: Pattern<T>,
    server: ParameterServer<T>,
    is_on_gpu: bool,
    optimizer: AdamW,
    weights: Vec<f32>,
    gradients: Vec<f32>,
    moments: [Vec<f32>; 2],
}

impl<'a, T: Float> AdamWStep<'a, T> {
    pub fn new(place: &Place<'a>, count: usize) -> Result<Self> {
        let optimizer = AdamW::new(LEARNING_RATE);
        let mut builder = ParameterServer::builder(place.group)
            .parameter("w", filled(count, T::whole(1))?)
            .optimizer(optimizer.clone());
        if let Some(gpu) = place.gpu {
            builder = builder.gpu(gpu);
        }
        Ok(Self {
            group: place.group,
            pattern: Pattern::new(place.group.size())?,
            server: builder.build()?,
            is_on_gpu: place.gpu.is_some(),
            optimizer,
            weights: filled(count, 1.0)?,
            gradients: filled(count, 0.0)?,
            moments: [filled(count, 0.0)?, filled(count, 0.0)?],
        })
    }
}

impl<T: Float> Workload for AdamWStep<'_, T> {
    fn prepare(&mut self, run: usize) -> Result<()> {
        let ((_, mut gradients), rank) = (self.server.split()?, self.group.rank());
        if self.is_on_gpu {
            let values = (0..self.weights.len()).map(self.pattern.of_rank(run, rank));
            gradients.set("w", &Vec::from_iter(values))?;
        } else {
            self.pattern.fill(run, rank, gradients.get_mut("w")?);
        }
        Ok(())
    }

    fn time(&mut self, _run: usize) -> Result<Duration> {
        let start = Instant::now();
        self.server.step()?;
        Ok(start.elapsed())
    }

    fn check(&mut self, run: usize) -> Result<()> {
        let (sum, ranks) = (self.pattern.sum(run), self.group.size() as f32);
        for (index, gradient) in self.gradients.iter_mut().enumerate() {
            *gradient = T::NEAREST(sum(index).into() / ranks).into();
        }
        let mut moments = self.moments.each_mut().map(Vec::as_mut_slice);
        let step = Step::new(run as u64 + 1, LEARNING_RATE);
        (self.optimizer).update(step, &mut self.weights, &self.gradients, &mut moments);
        let (weights, expected) = (self.server.weights()?, |at| T::NEAREST(self.weights[at]));
        match self.is_on_gpu {
            true => check(run, &weights.to_vec("w")?, expected),
            false => check(run, weights.get("w")?, expected),
        }
    }
}
