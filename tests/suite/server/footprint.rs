//! A rank needs its weights, its gradients, its share of the state, and at most 64 MiB more. If the
//! server is elastic, it needs another share, and the sums of both its shards.

use std::fs;

use tensorverbs::{AdamW, Link, ParameterServer, ReduceOp, Weight, bf16};

use super::model::Number;
use crate::support::{Job, SharedFolder, heap};

const MIB: usize = 1 << 20;

/// This process's share of the memory in use. Over a job's ranks, it adds up to what they use.
fn proportional_set_size() -> usize {
    let text = fs::read_to_string("/proc/self/smaps_rollup").unwrap();
    let line = text
        .lines()
        .find_map(|line| line.strip_prefix("Pss:"))
        .unwrap();
    line.trim_end_matches("kB").trim().parse::<usize>().unwrap() << 10
}

fn assert_fits<T: Weight<Master = f32> + Number>(
    link: Link,
    size: usize,
    count: usize,
    is_elastic: bool,
) {
    const PARAMETERS: usize = 100;
    let folder = SharedFolder::new();
    Job::new(link, size).sharing(&folder).run(|group| {
        let mut builder = ParameterServer::builder(&group).optimizer(AdamW::new(0.1));
        for index in 0..PARAMETERS {
            builder =
                builder.parameter(index.to_string(), vec![T::nearest(1.0); count / PARAMETERS]);
        }
        let mut server = builder.elastic(is_elastic).build().unwrap();
        heap::forget_peak();
        for marks in [false, true] {
            let (weights, mut gradients) = server.split().unwrap();
            for name in weights.names().rev() {
                gradients.get_mut(name).unwrap().fill(T::nearest(0.5));
                if marks {
                    gradients.mark_ready(name).unwrap();
                }
            }
            server.step().unwrap();
        }
        server.save(&*folder).unwrap();
        server.load(&*folder).unwrap();

        group.barrier().unwrap();
        let mut used = [(proportional_set_size() + heap::peak()) as f64];
        group.all_reduce(&mut used, ReduceOp::Max).unwrap();
        let rows = if size_of::<T>() == 2 { 3 } else { 2 };
        let share = rows * count * size_of::<f32>() / size;
        let for_recovery = usize::from(is_elastic) * (share + 2 * count * size_of::<T>() / size);
        let needed = 2 * count * size_of::<T>() + share + for_recovery;
        let extra = (used[0] - needed as f64) / MIB as f64;
        if group.rank() == 0 {
            let line = format!(
                "{count} {} on {size} ranks over {link}: {} MiB + {extra:.1} MiB\n",
                T::DTYPE,
                needed / MIB
            );
            fs::write(folder.join("figures"), line).unwrap();
        }
        assert!(
            (0.0..=64.0).contains(&extra),
            "{extra:.1} MiB over {} MiB",
            needed / MIB
        );
    });
    if !Job::is_rank() {
        print!("{}", fs::read_to_string(folder.join("figures")).unwrap());
    }
}

#[test]
fn at_25_million_parameters() {
    assert_fits::<f32>(Link::Shm, 4, 25_000_000, false);
    assert_fits::<bf16>(Link::Tcp, 2, 25_000_000, false);
    assert_fits::<f32>(Link::Shm, 4, 25_000_000, true);
}

#[test]
#[ignore = "needs 10 GiB; `cargo xtask test footprint` runs it"]
fn at_250_million_parameters() {
    assert_fits::<f32>(Link::Shm, 4, 250_000_000, false);
    assert_fits::<bf16>(Link::Tcp, 2, 250_000_000, false);
}
