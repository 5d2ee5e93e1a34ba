//! The operations that are measured.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use super::Memory;
use super::data::{Pattern, check};
use crate::{AdamW, Group, Optimizer, ParameterServer, Peer, ReduceOp, Step, Tensor};

/// The three parts of a run, of which only the second is timed.
pub trait Workload {
    fn prepare(&mut self, run: usize) -> Result<()>;

    /// Does the operation. A rank whose time does not count returns zero.
    fn time(&mut self, run: usize) -> Result<Duration>;

    fn check(&mut self, run: usize) -> Result<()>;
}

enum Buffer {
    /// Empty while the library has the tensor, and after it has failed.
    Pool(Option<Tensor>),
    Heap(Vec<f32>),
}

impl Buffer {
    fn new(group: &Group, count: usize, memory: Memory) -> Result<Self> {
        Ok(match memory {
            Memory::Pool => Self::Pool(Some(group.transport().zeros::<f32>([count])?)),
            Memory::Heap => Self::Heap(filled(count, 0.0)?),
        })
    }

    fn values(&mut self) -> Result<&mut [f32]> {
        Ok(match self {
            Self::Pool(tensor) => tensor.as_mut().context(LOST)?.as_mut_slice()?,
            Self::Heap(values) => values,
        })
    }
}

const LOST: &str = "the tensor was lost in an earlier failure";

fn filled(count: usize, value: f32) -> Result<Vec<f32>> {
    let mut values = Vec::new();
    (values.try_reserve_exact(count)).with_context(|| format!("no room for {count} elements"))?;
    values.resize(count, value);
    Ok(values)
}

pub struct Transfer<'a> {
    group: &'a Group,
    /// Ranks above 1 only pass the barriers.
    end: Option<(Peer, Buffer)>,
}

impl<'a> Transfer<'a> {
    pub fn new(group: &'a Group, count: usize, memory: Memory) -> Result<Self> {
        let end = match group.rank() {
            rank @ (0 | 1) => Some((group.peer(1 - rank)?, Buffer::new(group, count, memory)?)),
            _ => None,
        };
        Ok(Self { group, end })
    }
}

impl Workload for Transfer<'_> {
    fn prepare(&mut self, run: usize) -> Result<()> {
        if let Some((_, buffer)) = &mut self.end {
            Pattern { run }.fill(self.group.rank(), buffer.values()?);
        }
        Ok(())
    }

    fn time(&mut self, run: usize) -> Result<Duration> {
        let Some((peer, buffer)) = &mut self.end else {
            return Ok(Duration::ZERO);
        };
        let (node, key, sends) = (
            self.group.transport(),
            (run as u64, "x"),
            self.group.rank() == 0,
        );
        let start = Instant::now();
        match buffer {
            Buffer::Heap(values) if sends => node.send_from(*peer, key, &values[..])?,
            Buffer::Heap(values) => node.recv_slice(*peer, key, values)?,
            Buffer::Pool(slot) => {
                let tensor = slot.take().context(LOST)?;
                let operation = if sends {
                    node.send(*peer, key, tensor)
                } else {
                    node.recv_into(*peer, key, tensor)
                };
                *slot = Some(operation.wait().map_err(crate::Error::from)?);
            }
        }
        Ok(if sends {
            start.elapsed()
        } else {
            Duration::ZERO
        })
    }

    fn check(&mut self, run: usize) -> Result<()> {
        match &mut self.end {
            Some((_, buffer)) => check(run, buffer.values()?, |at| Pattern { run }.of_rank(0, at)),
            None => Ok(()),
        }
    }
}

pub struct AllReduce<'a> {
    group: &'a Group,
    buffer: Buffer,
}

impl<'a> AllReduce<'a> {
    pub fn new(group: &'a Group, count: usize, memory: Memory) -> Result<Self> {
        let buffer = Buffer::new(group, count, memory)?;
        Ok(Self { group, buffer })
    }
}

impl Workload for AllReduce<'_> {
    fn prepare(&mut self, run: usize) -> Result<()> {
        Pattern { run }.fill(self.group.rank(), self.buffer.values()?);
        Ok(())
    }

    fn time(&mut self, _run: usize) -> Result<Duration> {
        let start = Instant::now();
        match &mut self.buffer {
            Buffer::Heap(values) => self.group.all_reduce(values, ReduceOp::Sum)?,
            Buffer::Pool(slot) => {
                let tensor = slot.take().context(LOST)?;
                *slot = Some(self.group.all_reduce_tensor(tensor, ReduceOp::Sum)?);
            }
        }
        Ok(start.elapsed())
    }

    fn check(&mut self, run: usize) -> Result<()> {
        check(
            run,
            self.buffer.values()?,
            Pattern { run }.sum(self.group.size()),
        )
    }
}

const LEARNING_RATE: f64 = 1e-3;

/// The server, and beside it a whole model that this rank steps alone, to check against.
pub struct AdamWStep<'a> {
    group: &'a Group,
    server: ParameterServer,
    optimizer: AdamW,
    weights: Vec<f32>,
    gradients: Vec<f32>,
    moments: [Vec<f32>; 2],
}

impl<'a> AdamWStep<'a> {
    pub fn new(group: &'a Group, count: usize) -> Result<Self> {
        let (weights, optimizer) = (filled(count, 1.0)?, AdamW::new(LEARNING_RATE));
        let server = ParameterServer::builder(group)
            .parameter("w", &weights)
            .optimizer(optimizer.clone())
            .build()?;
        Ok(Self {
            group,
            server,
            optimizer,
            weights,
            gradients: filled(count, 0.0)?,
            moments: [filled(count, 0.0)?, filled(count, 0.0)?],
        })
    }
}

impl Workload for AdamWStep<'_> {
    fn prepare(&mut self, run: usize) -> Result<()> {
        let (_, mut gradients) = self.server.split()?;
        Pattern { run }.fill(self.group.rank(), gradients.get_mut("w")?);
        Ok(())
    }

    fn time(&mut self, _run: usize) -> Result<Duration> {
        let start = Instant::now();
        self.server.step()?;
        Ok(start.elapsed())
    }

    fn check(&mut self, run: usize) -> Result<()> {
        let (sum, ranks) = (Pattern { run }.sum(self.group.size()), self.group.size());
        for (index, gradient) in self.gradients.iter_mut().enumerate() {
            *gradient = sum(index) / ranks as f32;
        }
        let mut moments = self.moments.each_mut().map(Vec::as_mut_slice);
        let step = Step::new(run as u64 + 1, LEARNING_RATE);
        self.optimizer
            .update(step, &mut self.weights, &self.gradients, &mut moments);
        check(run, self.server.weights()?.get("w")?, |index| {
            self.weights[index]
        })
    }
}
