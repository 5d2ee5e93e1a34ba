//! What the gradients hold when a step begins, and what scales them.

use tensorverbs::{Group, Link, ParameterServer, ServerBuilder, Sgd, f16};

use crate::support::{Job, SharedFolder, assert_mentions};

on_every_link!(each_step_starts_from_zero);

const COUNT: usize = 20_000;

fn each_step_starts_from_zero(link: Link) {
    Job::new(link, 2).run(|group| {
        for compresses in [false, true] {
            let builder = || ParameterServer::builder(&group).compress_gradients(compresses);
            assert_sums_start_from_zero(&group, builder(), false);
            assert_sums_start_from_zero(&group, builder(), true);
        }
    });
}

fn assert_sums_start_from_zero(group: &Group, builder: ServerBuilder<'_>, marks: bool) {
    let builder = builder.optimizer(Sgd::new(1.0)).bucket_bytes(0);
    let builder = (["added", "borrowed", "marked"].into_iter())
        .fold(builder, |it, name| it.parameter(name, vec![0f32; COUNT]));
    let mut server = builder.always_overlap(true).build().unwrap();
    let times = |factor: f32| Vec::from_iter((0..COUNT).map(|at| factor * (1 + at % 8) as f32));
    let own = times(1.0 + group.rank() as f32);
    for step in 0..3 {
        let (weights, mut gradients) = server.split().unwrap();
        gradients.accumulate("added", &own).unwrap();
        let borrowed = gradients.get_mut("borrowed").unwrap();
        assert!(borrowed == [0.0; COUNT], "in step {step}");
        borrowed.copy_from_slice(&own);
        assert!(gradients.get_mut("borrowed").unwrap() == own);
        if step == 0 {
            gradients.set("marked", &own).unwrap();
        }
        for name in weights.names().filter(|&name| marks || name == "marked") {
            gradients.mark_ready(name).unwrap();
        }
        server.step().unwrap();
    }
    let weights = server.weights().unwrap();
    assert!(weights.get("added").unwrap() == times(-4.5));
    assert!(weights.get("borrowed").unwrap() == times(-4.5));
    assert!(weights.get("marked").unwrap() == times(-1.5));
}

#[test]
fn a_load_turns_loss_scaling_neither_on_nor_off() {
    let folder = SharedFolder::new();
    Job::new(Link::Shm, 2).sharing(&folder).run(|group| {
        for (saved, own, loaded) in [
            (1024.0, None, 1.0),
            (1024.0, Some(1.0), 1.0),
            (1.0, Some(8.0), 8.0),
            (1024.0, Some(8.0), 1024.0),
        ] {
            let builder = ParameterServer::builder(&group).optimizer(Sgd::new(1.0));
            let mut narrow = builder.parameter("w", vec![f16::ZERO; 70]).build().unwrap();
            narrow.set_loss_scale(saved).unwrap();
            narrow.save(&*folder).unwrap();

            let builder = ParameterServer::builder(&group).optimizer(Sgd::new(1.0));
            let mut server = builder.parameter("w", vec![5f32; 70]).build().unwrap();
            own.inspect(|&scale| server.set_loss_scale(scale).unwrap());
            server.load(&*folder).unwrap();
            assert_eq!(server.loss_scale(), loaded);
            let (_, mut gradients) = server.split().unwrap();
            gradients.set("w", &[loaded as f32; 70]).unwrap();
            server.step().unwrap();
            assert_eq!(server.weights().unwrap().get("w").unwrap(), [-1.0; 70]);
        }
    });
}

#[test]
fn what_compression_owes_is_not_paid_at_another_loss_scale() {
    let folder = SharedFolder::new();
    Job::new(Link::Shm, 2).sharing(&folder).run(|group| {
        let scaled = |scale| {
            let builder = ParameterServer::builder(&group).optimizer(Sgd::new(1.0));
            let builder = builder
                .compress_gradients(true)
                .parameter("w", vec![0f32; 70]);
            let mut server = builder.build().unwrap();
            server.set_loss_scale(scale).unwrap();
            server
        };
        let step = |server: &mut ParameterServer, gradient| {
            server.split().unwrap().1.set("w", &[gradient; 70]).unwrap();
            server.step().unwrap();
            server.weights().unwrap().get("w").unwrap()[69]
        };
        // It travels as 1024, and 2 are owed.
        let mut saver = scaled(1024.0);
        assert_eq!(step(&mut saver, 1026.0), -1.0);
        saver.save(&*folder).unwrap();
        for (scale, weight) in [(1.0, -1.0), (8.0, -1026.0 / 1024.0)] {
            let mut server = scaled(scale);
            server.load(&*folder).unwrap();
            assert_eq!(step(&mut server, 0.0), weight);
        }
        saver.set_loss_scale(1.0).unwrap();
        saver.save(&*folder).unwrap();
        assert_eq!(step(&mut saver, 0.0), -1.0);
        saver.load(&*folder).unwrap();
        assert_eq!(step(&mut saver, 0.0), -1.0);
    });
}

#[test]
fn a_load_into_a_narrower_type_makes_no_weight_infinite() {
    let folder = SharedFolder::new();
    Job::new(Link::Shm, 2).sharing(&folder).run(|group| {
        let wide = ParameterServer::builder(&group).parameter("w", vec![7e4f32]);
        wide.build().unwrap().save(&*folder).unwrap();
        let narrow = ParameterServer::builder(&group).parameter("w", vec![f16::ONE]);
        let mut narrow = narrow.build().unwrap();
        let error = narrow.load(&*folder).unwrap_err();
        assert_mentions(error, &["\"w\", 7e4 is too large for f16"]);
        assert_eq!(narrow.weights().unwrap().get("w").unwrap(), [f16::ONE]);
    });
}
