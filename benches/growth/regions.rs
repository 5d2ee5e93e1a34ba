//! Finding a region by address, alone and while another thread adds and removes regions.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use anyhow::{Result, ensure};
use tensorverbs::mr_registry::{Buffer, Registry};

use crate::median;

const REGION_BYTES: usize = 256;
const LOOKUPS: usize = 200_000;
const INSERTS: usize = 20_000;
const ROUNDS: usize = 5;
/// About as many buffers as one training step keeps going back to.
const WORKING_SET: usize = 10;

pub fn table(counts: &[usize]) -> Result<()> {
    println!("\nRegions, in ns\n");
    println!(
        "| regions | lookup among {WORKING_SET} in use | lookup of any | the same, under inserts \
         | insert and removal |"
    );
    println!("|--:|--:|--:|--:|--:|");
    for &count in counts {
        let registry = Registry::new();
        let mut buffers = Vec::from_iter((0..count).map(|_| add_region(&registry)));
        fastrand::Rng::with_seed(1).shuffle(&mut buffers);
        let regions = buffers.iter().map(Buffer::region);
        let targets = Vec::from_iter(regions.map(|it| (it.as_ptr().cast_const(), it.id())));
        let few = look_up(&registry, &targets[..count.min(WORKING_SET)])?;
        let any = look_up(&registry, &targets)?;
        let is_over = AtomicBool::new(false);
        let contested = std::thread::scope(|scope| {
            scope.spawn(|| {
                while !is_over.load(Relaxed) {
                    drop(add_region(&registry));
                }
            });
            let time = look_up(&registry, &targets);
            is_over.store(true, Relaxed);
            time
        })?;
        let insert = nanoseconds_each(INSERTS, |_| {
            drop(add_region(&registry));
            Ok(())
        })?;
        ensure!(registry.stats().regions == count, "regions were lost");
        println!("| {count} | {few:.0} | {any:.0} | {contested:.0} | {insert:.0} |");
    }
    Ok(())
}

fn add_region(registry: &Registry) -> Buffer {
    registry.adopt(vec![0u8; REGION_BYTES])
}

fn look_up(registry: &Registry, targets: &[(*const u8, u64)]) -> Result<f64> {
    nanoseconds_each(LOOKUPS, |index| {
        let (start, id) = targets[index % targets.len()];
        let found = registry.find(start.wrapping_add(REGION_BYTES / 2), 8);
        ensure!(found.is_some_and(|it| it.id() == id), "a lookup went wrong");
        Ok(())
    })
}

fn nanoseconds_each(count: usize, mut action: impl FnMut(usize) -> Result<()>) -> Result<f64> {
    let round = |_| {
        let start = Instant::now();
        (0..count).try_for_each(&mut action)?;
        Ok(start.elapsed().as_secs_f64() * 1e9 / count as f64)
    };
    Ok(median((0..ROUNDS).map(round).collect::<Result<_>>()?))
}
