//! A server with any mix of settings, beside the documented arithmetic in one process.

use std::fmt::Debug;
use std::ops::{Add, Div, Mul};

use tensorverbs::{
    AdamW, Group, Optimizer, ParameterServer, ReduceOp, ServerBuilder, Sgd, Step, Tensor, Weight,
    bf16, f16,
};

use crate::support::model::{host_sum, noise};

/// A float that `f64` holds exactly.
pub trait Number:
    Copy + Debug + Into<f64> + Add<Output = Self> + Mul<Output = Self> + Div<Output = Self>
{
    fn nearest(value: f64) -> Self;
}

macro_rules! numbers {
    ($($type:ty => $nearest:expr),+) => {$(
        impl Number for $type {
            fn nearest(value: f64) -> Self {
                $nearest(value)
            }
        }
    )+};
}

numbers!(
    f64 => |it| it,
    f32 => |it| it as f32,
    bf16 => |it| bf16::from_f32(it as f32),
    f16 => |it| f16::from_f32(it as f32)
);

fn convert<T: Number>(value: impl Number) -> T {
    T::nearest(value.into())
}

#[derive(Clone, Debug, Default)]
pub struct Scenario {
    pub seed: usize,
    pub counts: Vec<usize>,
    pub bucket_bytes: usize,
    pub sums: bool,
    pub clips: bool,
    pub compresses: bool,
    pub weighs: bool,
    pub has_absences: bool,
    pub scales_loss: bool,
    pub marks: bool,
    /// All but the first two parameters are in buffers of the test's.
    pub in_place: bool,
    /// The ordinal of the GPU that it is on.
    pub gpu: Option<usize>,
}

impl Scenario {
    /// The same on every rank.
    pub fn draw(seed: usize, longest: usize) -> Self {
        let mut random = fastrand::Rng::with_seed(seed as u64);
        Self {
            seed,
            counts: vec![
                random.usize(..40),
                random.usize(longest / 2..longest),
                0,
                random.usize(..3000),
                1,
                random.usize(..300),
            ],
            bucket_bytes: [0, 9000, 25 << 20][random.usize(..3)],
            sums: random.bool(),
            clips: random.bool(),
            compresses: random.bool(),
            weighs: random.bool(),
            has_absences: random.bool(),
            scales_loss: random.bool(),
            marks: random.bool(),
            in_place: random.bool(),
            gpu: None,
        }
    }

    fn samples(&self, step: u64, rank: usize) -> u64 {
        if self.weighs {
            (step + 3 * rank as u64) % 4 * 3
        } else {
            1
        }
    }

    /// Parameter 1 is absent on some ranks, and parameter 3 at times on all.
    fn is_absent(&self, step: u64, rank: usize, index: usize) -> bool {
        self.has_absences
            && (index == 1 && (step as usize + rank).is_multiple_of(3)
                || index == 3 && step.is_multiple_of(2))
    }

    fn gradient<T: Number>(&self, step: u64, rank: usize, index: usize, at: usize) -> T {
        T::nearest(f64::from(noise(self.seed + 100 * step as usize + index, rank, at)) / 3.0)
    }
}

const CLIP_NORM: f64 = 50.0;

fn adamw() -> AdamW {
    AdamW::new(1.0)
}

fn sgd() -> Sgd {
    Sgd::new(1.0).momentum(0.9).weight_decay(0.01)
}

struct Parameter<M> {
    master: Vec<M>,
    state: [Vec<M>; 2],
    updates: u64,
    /// Every rank's.
    residuals: Vec<Vec<f32>>,
}

pub struct Model<T: Weight> {
    pub scenario: Scenario,
    /// The ranks on each host. A flat group is one host.
    hosts: Vec<Vec<usize>>,
    /// What each rank was before any was lost. Its data go by that.
    first_ranks: Vec<usize>,
    parameters: Vec<Parameter<T::Master>>,
    steps: u64,
}

impl<T: Weight<Master: Number> + Number> Model<T>
where
    AdamW: Optimizer<T::Master>,
    Sgd: Optimizer<T::Master>,
{
    pub fn new(mut scenario: Scenario, hosts: Vec<Vec<usize>>) -> Self {
        scenario.compresses &= size_of::<T>() == size_of::<f32>();
        let parameter = |(index, &count)| Parameter {
            master: Self::initial(index, 0, count)
                .into_iter()
                .map(convert)
                .collect(),
            state: [(); 2].map(|()| vec![convert(0.0); count]),
            updates: 0,
            residuals: Vec::new(),
        };
        let parameters = scenario.counts.iter().enumerate().map(parameter).collect();
        Self {
            scenario,
            first_ranks: (0..hosts.iter().map(Vec::len).sum()).collect(),
            hosts,
            parameters,
            steps: 0,
        }
    }

    fn initial(index: usize, rank: usize, count: usize) -> Vec<T> {
        (0..count)
            .map(|at| convert(noise(index, rank, at)))
            .collect()
    }

    /// Carries on in a flat group of another size.
    pub fn resize(&mut self, size: usize) {
        if self.size() != size {
            self.parameters
                .iter_mut()
                .for_each(|it| it.residuals.clear());
        }
        self.first_ranks = (0..size).collect();
        self.hosts = vec![self.first_ranks.clone()];
    }

    /// Carries on without the rank that was `first_rank` at the start.
    pub fn lose(&mut self, first_rank: usize) {
        let rank = self.first_ranks.binary_search(&first_rank).unwrap();
        self.first_ranks.remove(rank);
        for parameter in self
            .parameters
            .iter_mut()
            .filter(|it| !it.residuals.is_empty())
        {
            parameter.residuals.remove(rank);
        }
        for host in &mut self.hosts {
            host.retain(|&it| it != rank);
            host.iter_mut()
                .for_each(|it| *it -= usize::from(*it > rank));
        }
        self.hosts.retain(|host| !host.is_empty());
        self.hosts.sort();
        if self.hosts.len() == self.size() {
            self.hosts = vec![(0..self.size()).collect()];
        }
    }

    fn size(&self) -> usize {
        self.hosts.iter().map(Vec::len).sum()
    }

    /// Each rank gives other first values.
    pub fn builder<'a>(&self, group: &'a Group) -> ServerBuilder<'a, T> {
        let it = &self.scenario;
        let mut builder = ParameterServer::builder(group)
            .optimizer(adamw())
            .parameter_group("plain", sgd(), ["0", "3"])
            .bucket_bytes(it.bucket_bytes)
            .always_overlap(true)
            .compress_gradients(it.compresses)
            .reduce_op(if it.sums {
                ReduceOp::Sum
            } else {
                ReduceOp::Avg
            });
        let node = group.transport().clone();
        #[cfg(feature = "cuda")]
        let node = match it.gpu.map(|gpu| tensorverbs::Gpu::new(gpu).unwrap()) {
            Some(gpu) => {
                builder = builder.gpu(&gpu);
                node.with_pool(gpu.pool())
            }
            None => node,
        };
        if it.clips {
            builder = builder.clip_norm(CLIP_NORM);
        }
        let initial = |index| Self::initial(index, group.rank(), it.counts[index]);
        let pooled = if it.in_place { 2 } else { it.counts.len() };
        for index in 0..pooled {
            builder = builder.parameter(index.to_string(), initial(index));
        }
        if it.in_place {
            let rest = pooled..it.counts.len();
            let values = Vec::from_iter(rest.clone().flat_map(initial));
            let adopt = || {
                if it.gpu.is_some() {
                    return node.tensor_from(&values, [values.len()]).unwrap();
                }
                let layout =
                    tensorverbs::tensor_transport::Layout::new(T::DTYPE, [values.len()]).unwrap();
                Tensor::from_buffer(
                    group.transport().pool().registry().adopt(values.clone()),
                    layout,
                )
                .unwrap()
            };
            builder = builder.buffers(
                adopt(),
                adopt(),
                rest.map(|index| (index.to_string(), [it.counts[index]])),
            );
        }
        builder
    }

    /// Takes a step in both, and compares them.
    pub fn step(&mut self, group: &Group, server: &mut ParameterServer<T>) {
        self.follow(group, Some(server));
    }

    /// Like `step`, where only the first ranks of `world` have a server.
    pub fn follow(&mut self, world: &Group, mut server: Option<&mut ParameterServer<T>>) {
        self.steps += 1;
        let (rate, loss_scale) = (
            0.1 / self.steps as f64,
            if self.scenario.scales_loss { 3.0 } else { 1.0 },
        );
        let report = server.as_mut().map(|server| {
            server.set_learning_rate(rate).unwrap();
            server.set_group_learning_rate("plain", rate / 2.0).unwrap();
            server.set_loss_scale(loss_scale).unwrap();
            self.backward(world.rank(), server);
            server.step().unwrap()
        });
        // The last bits of the norm depend on the shards, so the model takes the server's.
        let mut norm = [report.and_then(|it| it.gradient_norm()).unwrap_or(0.0)];
        world.latest().broadcast(&mut norm, 0).unwrap();
        let norm = self.scenario.clips.then_some(norm[0]);

        let combined = Vec::from_iter((0..self.parameters.len()).map(|index| self.combine(index)));
        let has_samples = self
            .first_ranks
            .iter()
            .any(|&rank| self.scenario.samples(self.steps, rank) > 0);
        assert!(
            report.is_none_or(|it| (it.is_skipped(), it.gradient_norm()) == (!has_samples, norm)),
            "{report:?}"
        );
        let mut scale = loss_scale.recip();
        if let Some(norm) = norm {
            let squares: f64 = combined
                .iter()
                .flatten()
                .flatten()
                .map(|&it| it.into().powi(2))
                .sum();
            assert!(
                (norm - squares.sqrt() * scale).abs() <= 1e-12 * norm,
                "{norm} in {:?}",
                self.scenario
            );
            scale *= (CLIP_NORM / (norm + 1e-6)).min(1.0);
        }
        for (index, (parameter, gradients)) in self.parameters.iter_mut().zip(combined).enumerate()
        {
            let Some(gradients) = gradients else { continue };
            let gradients = Vec::from_iter(
                gradients
                    .into_iter()
                    .map(|it| convert::<T::Master>(it) * convert(scale)),
            );
            parameter.updates += 1;
            let (weights, mut state) = (
                &mut parameter.master,
                parameter.state.each_mut().map(Vec::as_mut_slice),
            );
            match index {
                0 | 3 => sgd().update(
                    Step::new(parameter.updates, rate / 2.0),
                    weights,
                    &gradients,
                    &mut state[..1],
                ),
                _ => adamw().update(
                    Step::new(parameter.updates, rate),
                    weights,
                    &gradients,
                    &mut state,
                ),
            }
        }
        server.inspect(|server| self.assert_matches(server));
    }

    fn backward(&self, rank: usize, server: &mut ParameterServer<T>) {
        let (it, step) = (&self.scenario, self.steps);
        let (_, mut gradients) = server.split().unwrap();
        let samples = it.samples(step, rank);
        gradients.set_samples(samples).unwrap();
        // Each rank has an order of its own, and leaves some unmarked.
        let mut random = fastrand::Rng::with_seed(step * 100 + rank as u64);
        let mut order = Vec::from_iter(0..it.counts.len());
        random.shuffle(&mut order);
        for index in order {
            let (name, is_absent) = (index.to_string(), it.is_absent(step, rank, index));
            if is_absent && (index == 1 || !it.in_place) && random.bool() {
                continue;
            }
            let value = |at| match is_absent || samples == 0 {
                true => convert(f64::NAN),
                false => it.gradient(step, rank, index, at),
            };
            gradients
                .set(&name, &Vec::from_iter((0..it.counts[index]).map(value)))
                .unwrap();
            if is_absent {
                gradients.mark_absent(&name).unwrap();
            } else if it.marks && random.u8(..8) > 0 {
                gradients.mark_ready(&name).unwrap();
                std::thread::sleep(std::time::Duration::from_micros(random.u64(..1500)));
            }
        }
    }

    /// A parameter's combined gradients, unless no rank has any.
    fn combine(&mut self, index: usize) -> Option<Vec<T>> {
        let (size, it, step) = (self.size(), &self.scenario, self.steps);
        let (count, residuals) = (it.counts[index], &mut self.parameters[index].residuals);
        residuals.resize(size, vec![0.0; count]);
        let first = &self.first_ranks;
        let samples = |rank: usize| it.samples(step, first[rank]);
        let counts_in = |rank| samples(rank) > 0 && !it.is_absent(step, first[rank], index);
        let term = |rank: usize, at: usize, residual: &mut f32| -> T::Master {
            if !counts_in(rank) {
                return convert(0.0);
            }
            let mut gradient: f64 = it.gradient::<T>(step, first[rank], index, at).into();
            if it.compresses {
                let owed = gradient as f32 + *residual;
                gradient = bf16::from_f32(owed).into();
                *residual = owed - gradient as f32;
            }
            convert::<T::Master>(gradient) * convert(samples(rank) as f64)
        };
        let total = if it.sums {
            1
        } else {
            (0..size).map(samples).sum()
        };
        let combined = |at| {
            let terms =
                Vec::from_iter((0..size).map(|rank| term(rank, at, &mut residuals[rank][at])));
            convert(host_sum(&self.hosts, |rank| terms[rank]) / convert(total as f64))
        };
        (0..size)
            .any(counts_in)
            .then(|| (0..count).map(combined).collect())
    }

    #[track_caller]
    pub fn assert_matches(&self, server: &ParameterServer<T>) {
        assert_eq!(server.steps(), self.steps);
        for (index, parameter) in self.parameters.iter().enumerate() {
            let actual = server
                .weights()
                .unwrap()
                .to_vec(&index.to_string())
                .unwrap();
            assert_eq!(actual.len(), parameter.master.len());
            for (at, (&actual, &master)) in actual.iter().zip(&parameter.master).enumerate() {
                let [actual, expected]: [f64; 2] = [actual.into(), convert::<T>(master).into()];
                assert!(
                    actual.is_finite() && actual.to_bits() == expected.to_bits(),
                    "{} weight {at} of {index} is {actual}, not {expected}, after step {} on {:?} in {:?}",
                    T::DTYPE,
                    self.steps,
                    self.hosts,
                    self.scenario
                );
            }
        }
    }
}

/// The one host of a flat group.
pub fn flat(group: &Group) -> Vec<Vec<usize>> {
    vec![(0..group.size()).collect()]
}

/// Takes four steps of a scenario, whose seed also picks the dtype.
pub fn assert_trains(group: &Group, hosts: Vec<Vec<usize>>, scenario: Scenario) {
    macro_rules! train {
        ($type:ty) => {{
            let mut model = Model::<$type>::new(scenario, hosts);
            let mut server = model.builder(group).build().unwrap();
            model.assert_matches(&server);
            (0..4).for_each(|_| model.step(group, &mut server));
        }};
    }
    match scenario.seed % 5 {
        1 => train!(bf16),
        2 => train!(f64),
        3 => train!(f16),
        _ => train!(f32),
    }
}
