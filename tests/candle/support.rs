//! Ranks as threads, and a small model.

#[path = "../suite/support/port.rs"]
mod port;

use std::fmt::Debug;
use std::net::Ipv4Addr;
use std::thread;
use std::time::Duration;

use candle_core::{DType, Device, Result, Tensor, Var};
use candle_nn::VarMap;
use tensorverbs::{Config, Group, Link, Node, Secret};

pub const CPU: &Device = &Device::Cpu;

/// Each `VarMap` has an order of its own in threads too.
pub fn on_ranks(size: usize, body: impl Fn(&Group) -> Result<()> + Sync) {
    on_link(Link::Shm, size, body);
}

pub fn on_link(link: Link, size: usize, body: impl Fn(&Group) -> Result<()> + Sync) {
    let (_reservation, master) = port::reserve_port(Ipv4Addr::LOCALHOST.into());
    let member = |rank| {
        let node = Node::builder(Config::new(Secret::new("candle")).link(link)).bind(master.ip());
        let builder = Group::builder(rank, size).node(node);
        let builder = builder.master("127.0.0.1", master.port());
        let group = builder.timeout(Duration::from_secs(60)).join().unwrap();
        body(&group).unwrap();
        // This shows too that the group has survived every refusal.
        group.barrier().unwrap();
    };
    thread::scope(|scope| (0..size).for_each(|rank| drop(scope.spawn(move || member(rank)))));
}

/// Adds a variable that is full of `value`.
pub fn add(map: &VarMap, name: &str, dtype: DType, shape: &[usize], value: f64) -> Result<Var> {
    let var = Var::from_tensor(&Tensor::full(value, shape, CPU)?.to_dtype(dtype)?)?;
    insert(map, name, &var);
    Ok(var)
}

pub fn insert(map: &VarMap, name: &str, var: &Var) {
    map.data().lock().unwrap().insert(name.into(), var.clone());
}

pub fn values(tensor: &Tensor) -> Vec<f64> {
    let flat = tensor.to_dtype(DType::F64).unwrap().flatten_all().unwrap();
    flat.to_vec1().unwrap()
}

/// A loss whose gradient for each variable is full of its factor.
pub fn linear_loss<'a>(terms: impl IntoIterator<Item = (&'a Var, f64)>) -> Result<Tensor> {
    let zero = Tensor::new(0f64, CPU)?;
    terms.into_iter().try_fold(zero, |sum, (var, factor)| {
        sum + (var.to_dtype(DType::F64)?.sum_all()? * factor)?
    })
}

/// Two layers, which start from other weights for each `seed`.
pub struct Model {
    pub map: VarMap,
    layers: [Var; 2],
}

impl Model {
    pub fn new(seed: usize) -> Result<Self> {
        let map = VarMap::new();
        let layer = |index: usize| {
            let var = Var::from_tensor(&noise(2 * seed + index, 6)?).unwrap();
            insert(&map, &format!("layer {index}"), &var);
            Ok::<_, candle_core::Error>(var)
        };
        let layers = [layer(0)?, layer(1)?];
        Ok(Self { map, layers })
    }

    /// The mean over one of `parts` equal parts of a step's batch.
    pub fn loss(&self, step: usize, (part, parts): (usize, usize)) -> Result<Tensor> {
        let batch = &noise(100 + step, 12)?.chunk(parts, 0)?[part];
        let hidden = batch.matmul(&self.layers[0])?.tanh()?;
        let output = hidden.matmul(&self.layers[1].t()?)?;
        (output - batch)?.sqr()?.mean_all()
    }

    #[track_caller]
    pub fn assert_near(&self, other: &Self) {
        for (own, other) in self.layers.iter().zip(&other.layers) {
            for (own, other) in values(own).into_iter().zip(values(other)) {
                assert!((own - other).abs() < 1e-12, "{own} is not {other}");
            }
        }
    }
}

fn noise(seed: usize, rows: usize) -> Result<Tensor> {
    let mut random = fastrand::Rng::with_seed(seed as u64);
    Tensor::from_iter((0..rows * 6).map(|_| random.f64() - 0.5), CPU)?.reshape((rows, 6))
}

#[track_caller]
pub fn assert_refused(outcome: Result<impl Debug>, words: &str) {
    let error = outcome.unwrap_err().to_string();
    assert!(error.contains(words), "{words:?} is not in: {error}");
}
