//! How much of a step the backward pass hides, when it marks its gradients ready.

use std::hint::black_box;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use tensorverbs::{Group, ParameterServer, ReduceOp, Sgd};

use crate::{LINKS, job, median};

pub const RANK: &str = "one-of-overlap";
const RANKS: usize = 2;
const LAYERS: usize = 16;
const ELEMENTS: usize = 1 << 20;
const LAYER_TIME: Duration = Duration::from_millis(4);
const RUNS: usize = 15;

/// What the thread does for each layer, besides writing its gradients.
#[derive(Clone, Copy)]
enum Work {
    /// As while a GPU computes.
    Sleep,
    /// So many steps of arithmetic, which take longer if the core is shared.
    Compute(u64),
}

impl Work {
    fn computing_for(time: Duration) -> Self {
        const TRIAL: u64 = 1 << 22;
        let trial = |_| {
            let start = Instant::now();
            Self::Compute(TRIAL).run();
            start.elapsed().as_secs_f64()
        };
        let each = median((0..9).map(trial).collect()) / TRIAL as f64;
        Self::Compute((time.as_secs_f64() / each) as u64)
    }

    fn run(self) {
        match self {
            Self::Sleep => std::thread::sleep(LAYER_TIME),
            Self::Compute(steps) => {
                black_box((0..steps).fold(black_box(1.0f64), |it, _| it * 0.999 + 0.5));
            }
        }
    }
}

pub fn table() -> Result<()> {
    println!(
        "\nOverlap: {RANKS} ranks, {LAYERS} buckets of 4 MiB, SGD. Backward pass + step, in ms\n"
    );
    println!("| link | the backward pass | not marked | marked | of the step, hidden |");
    println!("|---|---|--:|--:|--:|");
    LINKS.iter().try_for_each(|&it| job::run(RANK, RANKS, it))
}

pub fn rank() -> Result<()> {
    let group = tensorverbs::join_from_env()?;
    let (_, link) = group.links().next().context("it takes two ranks")?;
    let mut computing = Work::computing_for(LAYER_TIME);
    if let Work::Compute(steps) = &mut computing {
        group.broadcast(std::slice::from_mut(steps), 0)?;
    }
    for (name, work) in [
        ("leaves the core free", Work::Sleep),
        ("computes", computing),
    ] {
        let mut trainers = [Trainer::new(&group, false)?, Trainer::new(&group, true)?];
        for _ in 0..RUNS {
            (trainers.iter_mut()).try_for_each(|trainer| trainer.iterate(&group, work))?;
        }
        let [(backward, step), (marked_backward, marked_step)] =
            trainers.map(|it| (median(it.backward_times), median(it.step_times)));
        let hidden = (backward + step - marked_backward - marked_step) / step * 100.0;
        println!(
            "| {link} | {name} | {backward:.1} + {step:.1} \
             | {marked_backward:.1} + {marked_step:.1} | {hidden:.0}% |"
        );
    }
    Ok(group.barrier()?)
}

struct Trainer {
    server: ParameterServer,
    marks: bool,
    /// What every weight should be.
    weight: f32,
    backward_times: Vec<f64>,
    step_times: Vec<f64>,
}

impl Trainer {
    fn new(group: &Group, marks: bool) -> Result<Self> {
        let builder = (0..LAYERS).fold(ParameterServer::builder(group), |builder, layer| {
            builder.parameter(layer.to_string(), vec![0f32; ELEMENTS])
        });
        let builder = builder.bucket_bytes(ELEMENTS * size_of::<f32>());
        let builder = builder.reduce_op(ReduceOp::Sum).optimizer(Sgd::new(1.0));
        Ok(Self {
            server: builder.build()?,
            marks,
            weight: 0.0,
            backward_times: Vec::new(),
            step_times: Vec::new(),
        })
    }

    fn iterate(&mut self, group: &Group, work: Work) -> Result<()> {
        let steps = self.server.steps() as usize;
        let gradient = |rank: usize| (steps + rank) as f32;
        group.barrier()?;
        let start = Instant::now();
        let (weights, mut gradients) = self.server.split()?;
        for name in weights.names().rev() {
            work.run();
            gradients.get_mut(name)?.fill(gradient(group.rank()));
            if self.marks {
                gradients.mark_ready(name)?;
            }
        }
        let backward = start.elapsed();
        self.server.step()?;
        let mut times = [backward, start.elapsed()].map(|it| it.as_secs_f64() * 1e3);
        group.all_reduce(&mut times, ReduceOp::Max)?;
        self.backward_times.push(times[0]);
        self.step_times.push(times[1] - times[0]);

        self.weight -= (0..group.size()).map(gradient).sum::<f32>();
        let weights = self.server.weights()?;
        for name in weights.names() {
            let is_right = weights.get(name)?.iter().all(|&it| it == self.weight);
            ensure!(is_right, "the weights of layer {name} are wrong");
        }
        Ok(())
    }
}
