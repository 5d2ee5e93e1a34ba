//! A network with one hidden layer, and its data.
//!
//! The data is "Optical Recognition of Handwritten Digits" by E. Alpaydin and C. Kaynak (1998), from
//! the UCI Machine Learning Repository, as the smartcore crate ships it.

use anyhow::Result;
use tensorverbs::{Gradients, Group, ParameterServer, ReduceOp, ServerBuilder, Sgd, Weights};

const PIXELS: usize = 64;
const HIDDEN: usize = 32;
const CLASSES: usize = 10;
pub const BATCH: usize = 64;
pub const EPOCHS: usize = 12;

pub struct Digit {
    pixels: [f32; PIXELS],
    label: usize,
}

/// The parameters with their first values, and the optimizer.
pub fn builder<'a>(group: &'a Group, random: &mut fastrand::Rng) -> ServerBuilder<'a> {
    let mut noise = |count| Vec::from_iter((0..count).map(|_| 0.4 * (random.f32() - 0.5)));
    ParameterServer::builder(group)
        .shaped_parameter("w1", [HIDDEN, PIXELS], noise(HIDDEN * PIXELS))
        .parameter("b1", vec![0.0; HIDDEN])
        .shaped_parameter("w2", [CLASSES, HIDDEN], noise(CLASSES * HIDDEN))
        .parameter("b2", vec![0.0; CLASSES])
        .optimizer(Sgd::new(0.3).momentum(0.9))
        .reduce_op(ReduceOp::Sum)
}

pub fn flat(weights: &Weights) -> Result<Vec<f32>> {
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
pub fn backward(weights: &Weights, gradients: &mut Gradients, digit: &Digit) -> Result<f32> {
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
pub fn accuracy(weights: &Weights, digits: &[Digit]) -> Result<f32> {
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
pub fn load() -> (Vec<Digit>, Vec<Digit>) {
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
