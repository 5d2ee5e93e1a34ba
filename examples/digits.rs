//! Trains a small network on handwritten digits, in as many processes as are started:
//!
//! ```sh
//! cargo build --release --bin tensorverbs --example digits
//! target/release/tensorverbs launch --ranks 4 -- target/release/examples/digits
//! ```
//!
//! Given a folder, it saves a checkpoint there after each epoch, and resumes from one that it finds.
//!
//! The data is "Optical Recognition of Handwritten Digits" by E. Alpaydin and C. Kaynak (1998), from
//! the UCI Machine Learning Repository, as the smartcore crate ships it.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use tensorverbs::{Gradients, Group, ParameterServer, ReduceOp, Sgd, Weights};

const PIXELS: usize = 64;
const HIDDEN: usize = 32;
const CLASSES: usize = 10;
const BATCH: usize = 64;
const EPOCHS: usize = 12;
/// How far a weight may be from that of a one-process run, which adds in another order.
const TOLERANCE: f32 = 1e-4;

struct Digit {
    pixels: [f32; PIXELS],
    label: usize,
}

fn main() -> Result<()> {
    let group = tensorverbs::join_from_env()?;
    let leads = group.rank() == 0;
    for (rank, link) in group.links().filter(|_| leads) {
        println!("link to rank {rank}: {link}");
    }
    let (training, held_out) = load();
    let checkpoint = std::env::args_os().nth(1).map(PathBuf::from);
    let server = train(&group, &training, checkpoint.as_deref(), |epoch, loss| {
        if leads {
            println!("epoch {epoch:2}/{EPOCHS}: loss {loss:.4}");
        }
    })?;
    let weights = server.weights()?;

    let own_bits = Vec::from_iter(flat(&weights)?.into_iter().map(f32::to_bits));
    let mut leaders_bits = own_bits.clone();
    group.broadcast(&mut leaders_bits, 0)?;
    ensure!(own_bits == leaders_bits, "the weights differ from rank 0's");
    group.barrier()?;
    if !leads {
        return Ok(());
    }
    println!(
        "all {} ranks hold the same weights, bit for bit (hash {:016x})",
        group.size(),
        BuildHasherDefault::<DefaultHasher>::new().hash_one(&own_bits)
    );

    let accuracy = accuracy(&weights, &held_out)?;
    println!(
        "accuracy on {} held-out digits: {accuracy:.1}%",
        held_out.len()
    );
    ensure!(accuracy >= 95.0, "the accuracy is below 95%");

    let alone = train(&Group::builder(0, 1).join()?, &training, None, |_, _| {})?;
    let pairs = flat(&weights)?.into_iter().zip(flat(&alone.weights()?)?);
    let gap = pairs
        .map(|(a, b)| (a - b).abs())
        .max_by(f32::total_cmp)
        .unwrap_or(0.0);
    println!("largest difference from a one-process run: {gap:.1e} (tolerance {TOLERANCE:.0e})");
    ensure!(
        gap <= TOLERANCE,
        "the weights differ from a one-process run's"
    );
    Ok(())
}

/// Each rank works out the gradients for its share of a batch, and `step` does the rest.
fn train(
    group: &Group,
    digits: &[Digit],
    checkpoint: Option<&Path>,
    report: impl Fn(usize, f32),
) -> Result<ParameterServer> {
    let mut random = fastrand::Rng::with_seed(1);
    let mut noise = |count| Vec::from_iter((0..count).map(|_| 0.4 * (random.f32() - 0.5)));
    let mut server = ParameterServer::builder(group)
        .shaped_parameter("w1", [HIDDEN, PIXELS], noise(HIDDEN * PIXELS))
        .parameter("b1", vec![0.0; HIDDEN])
        .shaped_parameter("w2", [CLASSES, HIDDEN], noise(CLASSES * HIDDEN))
        .parameter("b2", vec![0.0; CLASSES])
        .optimizer(Sgd::new(0.3).momentum(0.9))
        .reduce_op(ReduceOp::Sum)
        .build()?;
    if let Some(folder) = checkpoint {
        server.load_if_present(folder)?;
    }
    let finished_epochs = server.steps() as usize / digits.len().div_ceil(BATCH);

    let mut order = Vec::from_iter(digits);
    for epoch in 1..=EPOCHS {
        random.shuffle(&mut order);
        if epoch <= finished_epochs {
            continue;
        }
        let mut loss = [0.0];
        for batch in order.chunks(BATCH) {
            let (weights, mut gradients) = server.split()?;
            for digit in batch.iter().skip(group.rank()).step_by(group.size()) {
                loss[0] += backward(&weights, &mut gradients, digit)?;
            }
            server.step()?;
        }
        group.all_reduce(&mut loss, ReduceOp::Sum)?;
        if let Some(folder) = checkpoint {
            server.save(folder)?;
        }
        report(epoch, loss[0] / digits.len() as f32);
    }
    Ok(server)
}

fn flat(weights: &Weights) -> Result<Vec<f32>> {
    let parameters = weights.names().map(|name| weights.get(name));
    Ok(parameters.collect::<Result<Vec<_>, _>>()?.concat())
}

/// Returns the hidden layer, and the probability of each class.
fn forward(weights: &Weights, digit: &Digit) -> Result<([f32; HIDDEN], [f32; CLASSES])> {
    let hidden = layer(weights.get("w1")?, weights.get("b1")?, &digit.pixels).map(f32::tanh);
    let odds = layer(weights.get("w2")?, weights.get("b2")?, &hidden).map(f32::exp);
    let total: f32 = odds.iter().sum();
    Ok((hidden, odds.map(|odds| odds / total)))
}

fn layer<const N: usize>(matrix: &[f32], bias: &[f32], input: &[f32]) -> [f32; N] {
    std::array::from_fn(|unit| {
        let row = &matrix[unit * input.len()..];
        bias[unit] + input.iter().zip(row).map(|(x, w)| x * w).sum::<f32>()
    })
}

/// Adds one digit's share to the gradient of the batch's mean loss, and returns its loss.
fn backward(weights: &Weights, gradients: &mut Gradients, digit: &Digit) -> Result<f32> {
    let (hidden, probabilities) = forward(weights, digit)?;
    let [dw1, db1, dw2, db2] = gradients.get_disjoint_mut(["w1", "b1", "w2", "b2"])?;
    let mut hidden_errors = [0.0; HIDDEN];
    for (class, row) in weights.get("w2")?.chunks(HIDDEN).enumerate() {
        let error = (probabilities[class] - f32::from(class == digit.label)) / BATCH as f32;
        db2[class] += error;
        add_scaled(&mut dw2[class * HIDDEN..], error, &hidden);
        add_scaled(&mut hidden_errors, error, row);
    }
    for unit in 0..HIDDEN {
        let error = hidden_errors[unit] * (1.0 - hidden[unit] * hidden[unit]);
        db1[unit] += error;
        add_scaled(&mut dw1[unit * PIXELS..], error, &digit.pixels);
    }
    Ok(-probabilities[digit.label].ln())
}

fn add_scaled(sums: &mut [f32], scale: f32, values: &[f32]) {
    for (sum, value) in sums.iter_mut().zip(values) {
        *sum += scale * value;
    }
}

/// The percentage of digits whose own class is the likeliest.
fn accuracy(weights: &Weights, digits: &[Digit]) -> Result<f32> {
    let mut right = 0;
    for digit in digits {
        let (_, probabilities) = forward(weights, digit)?;
        right += usize::from(
            probabilities
                .iter()
                .all(|&p| p <= probabilities[digit.label]),
        );
    }
    Ok(100.0 * right as f32 / digits.len() as f32)
}

/// Returns the digits to train on, and every fifth one apart.
fn load() -> (Vec<Digit>, Vec<Digit>) {
    let data = smartcore::dataset::digits::load_dataset();
    let (mut training, mut held_out) = (Vec::new(), Vec::new());
    for (index, (pixels, &label)) in data.data.chunks(PIXELS).zip(&data.target).enumerate() {
        let set = if index % 5 == 0 {
            &mut held_out
        } else {
            &mut training
        };
        set.push(Digit {
            pixels: std::array::from_fn(|at| pixels[at] / 16.0 - 0.3),
            label: label as usize,
        });
    }
    (training, held_out)
}
