//! A step's launches, waits and copies do not grow with the number of parameters or buckets.

use tensorverbs::{AdamW, Gpu, Group, Link, ParameterServer, ServerBuilder, Weight, bf16};

use super::driver::count;
use crate::support::Job;

const ELEMENTS: usize = 96 << 10;

/// The launches, waits and copies that `work` makes.
fn cost(work: impl FnOnce()) -> [u64; 3] {
    let counts = || [c"launches", c"waits", c"copies"].map(count);
    let before = counts();
    work();
    let after = counts();
    std::array::from_fn(|index| after[index] - before[index])
}

/// With the model cut into so many parameters, the costs of asking for every gradient's address, of
/// a step with all the gradients, and of a step that lacks every other one. Steps include the marks.
fn costs<T: Weight<Master = f32>>(
    group: &Group,
    parameters: usize,
    value: T,
    configure: fn(ServerBuilder<'_, T>) -> ServerBuilder<'_, T>,
) -> [[u64; 3]; 3] {
    let values = vec![value; ELEMENTS / parameters];
    let names = Vec::from_iter((0..parameters).map(|it| it.to_string()));
    let builder = ParameterServer::builder(group)
        .gpu(&Gpu::new(0).unwrap())
        .optimizer(AdamW::new(0.01));
    let builder = names
        .iter()
        .fold(builder, |it, name| it.parameter(name, values.clone()));
    let mut server = configure(builder).build().unwrap();
    let step = |server: &mut ParameterServer<T>, stride| {
        let (_, mut gradients) = server.split().unwrap();
        let present = || names.iter().step_by(stride);
        present().for_each(|name| gradients.set(name, &values).unwrap());
        cost(|| {
            let (_, mut gradients) = server.split().unwrap();
            present().for_each(|name| gradients.mark_ready(name).unwrap());
            server.step().unwrap();
        })
    };
    // The first step opens the peer's slabs, and leaves gradients to be cleared.
    step(&mut server, 1);
    let (_, mut gradients) = server.split().unwrap();
    let clearing = cost(|| {
        names
            .iter()
            .for_each(|name| _ = gradients.as_mut_ptr(name).unwrap())
    });
    assert_eq!(cost(|| gradients.zero().unwrap()), clearing);
    [clearing, step(&mut server, 1), step(&mut server, 2)]
}

#[test]
#[ignore = "needs the test double"]
fn on_the_double_a_step_costs_the_same_for_any_number_of_parameters() {
    Job::new(Link::Shm, 2).run(|group| {
        // A batch is a launch, a wait and the copy of its table. The update is one batch, and
        // clearing the absent gradients another. Summing and handing out are a launch and a wait each.
        for parameters in [4, 192] {
            let plain = costs(&group, parameters, 1f32, |it| it);
            assert_eq!(plain, [[1, 1, 1], [3, 3, 1], [4, 4, 2]]);
            // The norm is a batch, and a copy of its sums.
            let clipped = costs(&group, parameters, bf16::ONE, |it| it.clip_norm(1.0));
            assert_eq!(clipped, [[1, 1, 1], [4, 4, 3], [5, 5, 4]]);
            let compressed = costs(&group, parameters, 1f32, |it| it.compress_gradients(true));
            assert_eq!(compressed, [[1, 1, 1], [4, 4, 2], [5, 5, 3]]);
        }
    });
}

#[test]
#[ignore = "needs the test double"]
fn on_the_double_a_step_costs_the_same_for_any_number_of_buckets() {
    Job::new(Link::Shm, 2).run(|group| {
        for buckets in [2, 48, 300] {
            let builder = ParameterServer::builder(&group).gpu(&Gpu::new(0).unwrap());
            let builder = builder
                .optimizer(tensorverbs::Sgd::new(1.0))
                .bucket_bytes(0);
            let names = Vec::from_iter((0..buckets).map(|it| it.to_string()));
            let declared = names
                .iter()
                .fold(builder, |it, name| it.parameter(name, vec![0f32; 1000]));
            let mut server = declared.build().unwrap();
            // The first step probes the peer's GPU, and opens its slabs.
            let (_, mut gradients) = server.split().unwrap();
            names
                .iter()
                .for_each(|name| gradients.set(name, &[0.0; 1000]).unwrap());
            server.step().unwrap();
            let (_, mut gradients) = server.split().unwrap();
            let own = [1.0 + 2.0 * group.rank() as f32; 1000];
            names
                .iter()
                .for_each(|name| gradients.set(name, &own).unwrap());
            // The sums and the update each copy a table, and so do more than 64 new shards.
            let copies = 2 + u64::from(buckets > 64);
            assert_eq!(cost(|| _ = server.step().unwrap()), [3, 3, copies]);
            let (weights, _) = server.split().unwrap();
            for name in &names {
                assert_eq!(weights.to_vec(name).unwrap(), [-2.0; 1000]);
            }
        }
    });
}
