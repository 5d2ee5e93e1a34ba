//! The parameter server on the device, against the same model as on the host.

use std::path::Path;

use safetensors::Dtype;
use tensorverbs::{Gpu, Group, Link, Optimizer, ParameterServer, Sgd, Step, bf16};

use crate::elastic::steps::assert_survives;
use crate::server::model::{Model, Scenario, assert_trains, flat};
use crate::server::models::{declare, pretrained, write, written};
use crate::support::{Job, SharedFolder, assert_mentions, hosts_of};

with_a_gpu!(
    training_gives_the_bits_of_one_process,
    frameworks_streams_and_checkpoints_work,
    an_elastic_server_goes_on_without_ranks
);

pub fn on_gpu(ordinal: usize, seed: usize) -> Scenario {
    Scenario {
        gpu: Some(ordinal),
        ..Scenario::draw(seed, 6000)
    }
}

fn training_gives_the_bits_of_one_process(link: Link) {
    let (names, rounds) = (["a", "a", "b"], if link == Link::Rdma { 2 } else { 10 });
    Job::new(link, 3).on_hosts(&names).run(|world| {
        let apart = world.split(Some(world.rank() as u32 / 2)).unwrap().unwrap();
        for seed in 0..rounds {
            assert_trains(&world, hosts_of(&names), on_gpu(0, seed));
            assert_trains(&apart, flat(&apart), on_gpu(0, rounds + seed));
        }
        world.barrier().unwrap();
    });
}

fn an_elastic_server_goes_on_without_ranks(link: Link) {
    for seed in 0..if link == Link::Rdma { 1 } else { 5 } {
        let victims = [seed % 3, (seed + 1) % 3];
        let job = Job::new(link, 3).victim(victims[0]).victim(victims[1]);
        job.run(|group| assert_survives(&group, flat(&group), on_gpu(0, seed), &victims));
    }
}

fn frameworks_streams_and_checkpoints_work(link: Link) {
    let folder = SharedFolder::new();
    Job::new(link, 2)
        .env("CUDA_DOUBLE_STREAM_DELAY_MS", "20")
        .sharing(&folder)
        .run(|group| {
            let gpu = Gpu::new(0).unwrap();
            a_bucket_waits_for_its_stream(&group, &gpu);
            a_framework_updates_its_parts_by_address(&group, &gpu);
            a_model_goes_in_and_out_and_outlives_its_group(&group, &gpu, &folder);

            // A checkpoint goes from the device to the host and back.
            let scenario = Scenario {
                compresses: true,
                clips: true,
                ..on_gpu(0, 3)
            };
            let mut model = Model::<f32>::new(scenario, flat(&group));
            for gpu in [Some(0), None, Some(0)] {
                model.scenario.gpu = gpu;
                let mut server = model.builder(&group).build().unwrap();
                server.load_if_present(&*folder).unwrap();
                model.step(&group, &mut server);
                server.save(&*folder).unwrap();
            }

            let builder = || ParameterServer::builder(&group).parameter("w", vec![0f32; 4]);
            let mixed = if group.rank() == 1 {
                builder().gpu(&gpu)
            } else {
                builder()
            };
            assert_mentions(
                mixed.build().unwrap_err(),
                &["on a GPU, but on rank 0 it is on the host"],
            );
            assert_mentions(
                builder().gpu(&gpu).optimizer(Idle).build().unwrap_err(),
                &["no kernel for", "Idle"],
            );
            let there = || {
                group
                    .transport()
                    .with_pool(gpu.pool())
                    .zeros::<f32>([1])
                    .unwrap()
            };
            assert_mentions(
                builder()
                    .buffers(there(), there(), [("b", [1])])
                    .build()
                    .unwrap_err(),
                &["the buffers' GPU"],
            );
        });
}

struct Idle;

impl Optimizer for Idle {
    fn learning_rate(&self) -> f64 {
        0.0
    }

    fn update(&self, _: Step, _: &mut [f32], _: &[f32], _: &mut [&mut [f32]]) {}
}

fn a_bucket_waits_for_its_stream(group: &Group, gpu: &Gpu) {
    const COUNT: usize = 100_000;
    let builder = ParameterServer::builder(group)
        .gpu(gpu)
        .optimizer(Sgd::new(1.0))
        .bucket_bytes(0);
    let mut server = builder
        .parameter("a", vec![0f32; COUNT])
        .parameter("b", vec![0f32; COUNT])
        .build()
        .unwrap();
    let (stream, pinned) = (
        gpu.stream().unwrap(),
        group.transport().with_pool(gpu.staging_pool()),
    );
    let own = pinned
        .tensor_from(&[1.0 + group.rank() as f32; COUNT], [COUNT])
        .unwrap();
    for step in 1..=2 {
        let (weights, mut gradients) = server.split().unwrap();
        assert_mentions(weights.get("a").unwrap_err(), &["host cannot address"]);
        gradients.zero().unwrap();
        for name in ["b", "a"] {
            // SAFETY: the bucket waits for the fence, and `own` outlives the step.
            unsafe {
                stream.upload(
                    own.as_ptr(),
                    gradients.as_mut_ptr(name).unwrap().cast(),
                    4 * COUNT,
                )
            }
            .unwrap();
            gradients
                .mark_ready_after(name, stream.fence().unwrap())
                .unwrap();
        }
        // One rank is late in the first step, so that the buckets travel early, and none in the second.
        if step == 1 && group.rank() == 1 {
            std::thread::sleep(std::time::Duration::from_millis(10));
        }
        server.step().unwrap();
        for name in ["a", "b"] {
            assert!(server.weights().unwrap().to_vec(name).unwrap() == [-1.5 * step as f32; COUNT]);
        }
    }
    server.publish("policy").unwrap();
    let version = group
        .transport()
        .latest(group.peer(1 - group.rank()).unwrap(), "policy")
        .wait()
        .unwrap();
    assert!(
        version
            .fetch("b")
            .wait()
            .unwrap()
            .as_slice::<f32>()
            .unwrap()
            == [-3.0; COUNT]
    );
    group.barrier().unwrap();
}

fn a_framework_updates_its_parts_by_address(group: &Group, gpu: &Gpu) {
    let builder = ParameterServer::builder(group).gpu(gpu);
    let mut server = builder
        .parameter("w", vec![bf16::ZERO; 100])
        .build()
        .unwrap();
    server.set_loss_scale(4.0).unwrap();
    server
        .split()
        .unwrap()
        .1
        .set("w", &[bf16::from_f32(8.0 * group.rank() as f32); 100])
        .unwrap();
    server.sum_gradients().unwrap();
    let part = server.own_part_raw("w").unwrap().unwrap();
    let (stream, pinned) = (
        gpu.stream().unwrap(),
        group.transport().with_pool(gpu.staging_pool()),
    );
    let summed = pinned.zeros::<bf16>([part.range.len()]).unwrap();
    let new = pinned
        .tensor_from(
            &Vec::from_iter(part.range.clone().map(|at| at as f32)),
            [part.range.len()],
        )
        .unwrap();
    // SAFETY: each pair has the part's elements, and the stream is waited for.
    unsafe {
        stream
            .download(part.gradients.cast(), summed.as_ptr(), summed.byte_len())
            .unwrap();
        stream
            .upload(new.as_ptr(), part.weights.cast(), new.byte_len())
            .unwrap();
    }
    stream.synchronize().unwrap();
    assert!(
        summed
            .as_slice::<bf16>()
            .unwrap()
            .iter()
            .all(|it| it.to_f64() * part.scale == 1.0)
    );
    server.hand_out_weights().unwrap();
    let weights = server.weights().unwrap().to_vec("w").unwrap();
    assert!(
        weights
            .into_iter()
            .eq((0..100).map(|at| bf16::from_f32(at as f32)))
    );
}

fn a_model_goes_in_and_out_and_outlives_its_group(world: &Group, gpu: &Gpu, folder: &Path) {
    let group = world.split(Some(0)).unwrap().unwrap();
    let (file, run) = (folder.join(group.rank().to_string()), folder.join("run"));
    write(&file, &pretrained(Dtype::F64)).unwrap();
    let builder = ParameterServer::builder(&group).gpu(gpu);
    let mut narrow = declare(builder, bf16::ONE).build().unwrap();
    narrow.load_weights(&file).unwrap();
    assert!(written(&narrow) == pretrained(Dtype::BF16));
    narrow.save(&run).unwrap();

    let builder = ParameterServer::builder(&group).gpu(gpu);
    let mut server = declare(builder.optimizer(Sgd::new(1.0)), 1f32)
        .build()
        .unwrap();
    server.load_weights(&run).unwrap();
    // The gradients of the last step are gone when their address is given out, and no others.
    let count = server
        .weights()
        .unwrap()
        .shape("conv.weight")
        .unwrap()
        .iter()
        .product();
    for (long, short) in [
        (Some(1.0), Some(1.0)),
        (None, Some(-1.0)),
        (Some(-1.0), None),
        (None, None),
    ] {
        let (_, mut gradients) = server.split().unwrap();
        let all = [("conv.weight", long, count), ("fc.bias", short, 5)];
        for (name, value, count) in all {
            value.inspect(|&it| gradients.set(name, &vec![it; count]).unwrap());
        }
        for (name, ..) in all {
            gradients.as_mut_ptr(name).unwrap();
        }
        server.step().unwrap();
    }
    assert!(written(&server) == pretrained(Dtype::F32));
    let batches = server.weights().unwrap().untrained("bn.batches").unwrap();
    assert_eq!(batches.to_vec::<i64>().unwrap(), [1 << 60 | 1]);

    server.split().unwrap().1.mark_ready("conv.weight").unwrap();
    server.sum_gradients().unwrap();
    let part = server.own_part_raw("conv.weight").unwrap().unwrap();
    let (stream, pinned) = (
        gpu.stream().unwrap(),
        group.transport().with_pool(gpu.staging_pool()),
    );
    let new = pinned.zeros::<f32>([part.range.len()]).unwrap();
    // SAFETY: both have the part's elements, and the stream is waited for.
    unsafe { stream.upload(new.as_ptr(), part.weights.cast(), new.byte_len()) }.unwrap();
    stream.synchronize().unwrap();
    group.broadcast(&mut [0u8], group.rank()).unwrap_err();
    server.hand_out_weights().unwrap_err();
    assert!(written(&server) == pretrained(Dtype::F32));
    world.barrier().unwrap();
}
