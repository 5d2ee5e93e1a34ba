//! Several GPUs in one process. With one real GPU, its two ranks share that.

use tensorverbs::{Error, Gpu, GroupBuilder, Link, ReduceOp};

use super::server::on_gpu;
use crate::server::model::assert_trains;
use crate::support::{Job, assert_mentions, hosts_of};

with_a_gpu!(two_gpus_in_each_process_train_in_two_levels);

pub fn two_gpus() -> [Gpu; 2] {
    [0, 1 % Gpu::count().unwrap()].map(|ordinal| Gpu::new(ordinal).unwrap())
}

fn two_gpus_in_each_process_train_in_two_levels(link: Link) {
    let rounds = if link == Link::Rdma { 1 } else { 6 };
    let job = Job::new(link, 2).on_hosts(&["a", "b"]);
    job.run_unjoined(|process| {
        let builder = GroupBuilder::from_env().unwrap();
        let ranks = builder.run_per_gpu(&two_gpus(), |group, gpu| {
            assert!(group.size() == 4 && group.is_two_level());
            for seed in 0..rounds {
                assert_trains(
                    group,
                    hosts_of(&["a", "a", "b", "b"]),
                    on_gpu(gpu.ordinal(), seed),
                );
            }
            group.barrier().map(|()| group.rank())
        });
        assert_eq!(ranks.unwrap(), [2 * process, 2 * process + 1]);
    });
}

#[test]
#[ignore = "needs a CUDA driver"]
fn the_first_failure_among_a_process_s_gpus_ends_all_and_is_the_one_returned() {
    Job::new(Link::Shm, 1).run_unjoined(|_| {
        let builder = GroupBuilder::from_env().unwrap();
        let outcome = builder.clone().run_per_gpu(&two_gpus(), |group, _| {
            anyhow::ensure!(group.rank() == 0, "out of data");
            Ok(group.all_reduce(&mut [1f32], ReduceOp::Sum)?)
        });
        assert_eq!(outcome.unwrap_err().to_string(), "out of data");
        let none = builder.run_per_gpu(&[], |_, _| Ok::<_, Error>(()));
        assert_mentions(none.unwrap_err(), &["number of GPUs"]);
    });
}
