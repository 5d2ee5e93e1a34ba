//! The `digits` example as an elastic job. Kill any rank, and the others go on. The launcher starts
//! it again, and it gets the model from them:
//!
//! ```sh
//! cargo build --release --bin tensorverbs --example elastic_digits
//! target/release/tensorverbs launch --ranks 4 --restarts 20 -- target/release/examples/elastic_digits
//! ```

#[path = "digits/network.rs"]
mod network;

use std::time::Duration;

use anyhow::{Result, ensure};
use tensorverbs::GroupBuilder;

use self::network::{BATCH, EPOCHS, accuracy, backward, flat, load};

/// Without it, the job would be over before anyone could kill a rank.
const PAUSE: Duration = Duration::from_millis(30);

fn main() -> Result<()> {
    let (training, held_out) = load();
    let group = GroupBuilder::from_env()?.elastic(true).join()?;
    let mut random = fastrand::Rng::with_seed(1);
    let mut server = network::builder(&group, &mut random)
        .elastic(true)
        .build()?;

    // Every process works out the same batches, so the step says where the job is in the data.
    let mut order = Vec::from_iter(&training);
    let mut batches = Vec::new();
    for _ in 0..EPOCHS {
        random.shuffle(&mut order);
        batches.extend(order.chunks(BATCH).map(<[_]>::to_vec));
    }
    let mut announced = None;
    while let Some(batch) = batches.get(server.steps() as usize) {
        let (group, step) = (server.group(), server.steps());
        let (rank, size, process) = (group.rank(), group.size(), std::process::id());
        if announced.replace(group.id()) != Some(group.id()) {
            println!("step {step}: process {process} is rank {rank} of {size}");
        }
        let (weights, mut gradients) = server.split()?;
        for digit in batch.iter().skip(rank).step_by(size) {
            backward(&weights, &mut gradients, digit)?;
        }
        std::thread::sleep(PAUSE);
        server.step()?;
        // A newcomer starts at the top of the loop, where the others are about to be.
        server.admit()?;
    }

    let weights = server.weights()?;
    let own_bits = Vec::from_iter(flat(&weights)?.into_iter().map(f32::to_bits));
    let leaders_bits = group.retrying(|group| {
        let mut bits = own_bits.clone();
        group.broadcast(&mut bits, 0).map(|()| bits)
    })?;
    ensure!(own_bits == leaders_bits, "the weights differ from rank 0's");
    let accuracy = accuracy(&weights, &held_out)?;
    println!(
        "after {} steps, the accuracy is {accuracy:.1}%",
        server.steps()
    );
    ensure!(accuracy >= 95.0, "the accuracy is below 95%");
    Ok(())
}
