//! Trains a small network on handwritten digits, in as many processes as are started:
//!
//! ```sh
//! cargo build --release --bin tensorverbs --example digits
//! target/release/tensorverbs launch --ranks 4 -- target/release/examples/digits
//! ```
//!
//! Given a folder, it saves a checkpoint there after each epoch, and resumes from one that it finds.

mod network;

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use tensorverbs::{Group, ParameterServer, ReduceOp};

use self::network::{BATCH, Digit, EPOCHS, accuracy, backward, flat, load};

/// How far a weight may be from that of a one-process run, which adds in another order.
const TOLERANCE: f32 = 1e-4;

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
    let mut server = network::builder(group, &mut random).build()?;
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
