//! Trains a candle model on handwritten digits in as many processes as are started, and compares the
//! weights with those that candle reaches by itself in one:
//!
//! ```sh
//! cargo build --release --features candle --example candle_digits
//! mpirun -n 4 target/release/examples/candle_digits
//! ```
//!
//! The data is that of the `digits` example: E. Alpaydin and C. Kaynak (1998), UCI Machine Learning
//! Repository.

mod alone;
mod together;

use std::collections::BTreeMap;

use anyhow::ensure;
use candle_core::{DType, Device, Module, Result, Tensor};
use candle_nn::{Activation, Sequential, VarBuilder, VarMap, linear};

const PIXELS: usize = 64;
const BATCH: usize = 64;
const EPOCHS: usize = 3;
/// The digits that are kept for measuring the accuracy.
const HELD_OUT: usize = 297;
/// How far a weight may be from that of a one-process run, which adds in another order.
const TOLERANCE: f32 = 1e-4;

struct Digits {
    pixels: Tensor,
    labels: Tensor,
}

pub(crate) fn main() -> anyhow::Result<()> {
    let all = Digits::load()?;
    let (pixels, labels) = all.select(HELD_OUT..all.len())?;
    let training = Digits { pixels, labels };

    let (model, map) = new_model()?;
    let group = together::train(&model, &map, &training)?;
    let weights = flat(&map)?;
    let mut leaders = weights.clone();
    group.broadcast(&mut leaders, 0)?;
    ensure!(weights == leaders, "the weights differ from rank 0's");
    group.barrier()?;
    if group.rank() != 0 {
        return Ok(());
    }
    println!("all {} ranks hold the same weights", group.size());

    let (pixels, labels) = all.select(0..HELD_OUT)?;
    let is_right = model.forward(&pixels)?.argmax(1)?.eq(&labels)?;
    let accuracy = 100. * (is_right.to_dtype(DType::F32)?.mean_all()?).to_scalar::<f32>()?;
    println!("accuracy on {HELD_OUT} held-out digits: {accuracy:.1}%");
    ensure!(accuracy >= 85., "the accuracy is below 85%");

    let (model, map) = new_model()?;
    alone::train(&model, &map, &training)?;
    let gaps = (weights.iter().zip(flat(&map)?)).map(|(ours, candles)| (ours - candles).abs());
    let gap = gaps.max_by(f32::total_cmp).unwrap_or(f32::NAN);
    println!("largest difference from candle's one-process run: {gap:.1e}");
    ensure!(gap <= TOLERANCE, "that is more than {TOLERANCE:.0e}");
    Ok(())
}

/// candle cannot seed its generator on the CPU, and the two runs must start alike.
fn new_model() -> Result<(Sequential, VarMap)> {
    let map = VarMap::new();
    let builder = VarBuilder::from_varmap(&map, DType::F32, &Device::Cpu);
    let model = candle_nn::seq()
        .add(linear(PIXELS, 32, builder.pp("hidden"))?)
        .add(Activation::Silu)
        .add(linear(32, 10, builder.pp("output"))?);
    let mut random = fastrand::Rng::with_seed(1);
    for var in by_name(&map) {
        let noise = (0..var.elem_count()).map(|_| 0.4 * (random.f32() - 0.5));
        var.set(&Tensor::from_iter(noise, var.device())?.reshape(var.shape())?)?;
    }
    Ok((model, map))
}

fn by_name(map: &VarMap) -> impl Iterator<Item = candle_core::Var> {
    let vars = map.data().lock().expect("nothing has panicked").clone();
    BTreeMap::from_iter(vars).into_values()
}

fn flat(map: &VarMap) -> Result<Vec<f32>> {
    let parts = by_name(map).map(|var| var.flatten_all()?.to_vec1());
    Ok(parts.collect::<Result<Vec<_>>>()?.concat())
}

impl Digits {
    fn load() -> Result<Self> {
        let data = smartcore::dataset::digits::load_dataset();
        let pixels = Tensor::from_vec(data.data, ((), PIXELS), &Device::Cpu)?;
        Ok(Self {
            pixels: pixels.affine(1. / 16., -0.3)?,
            labels: Tensor::new(data.target, &Device::Cpu)?.to_dtype(DType::U32)?,
        })
    }

    fn len(&self) -> usize {
        self.labels.elem_count()
    }

    fn select(&self, rows: impl Iterator<Item = usize>) -> Result<(Tensor, Tensor)> {
        let rows = Tensor::from_iter(rows.map(|row| row as u32), &Device::Cpu)?;
        let select = |all: &Tensor| all.index_select(&rows, 0);
        Ok((select(&self.pixels)?, select(&self.labels)?))
    }
}
