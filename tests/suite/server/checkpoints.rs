//! Saving and loading.

use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{fs, thread};

use rustix::process::{Resource, Rlimit, Signal, getpid, kill_process, setrlimit};
use tensorverbs::{AdamW, Error, Group, Link, Optimizer, ParameterServer, Sgd, Step, bf16};

use super::model::{Model, Scenario, flat};
use super::models::{exported, written};
use crate::support::{Job, SharedFolder, assert_mentions};

on_every_link!(
    any_number_of_ranks_resumes_bit_for_bit,
    an_update_that_is_cut_short_needs_a_checkpoint
);

fn any_number_of_ranks_resumes_bit_for_bit(link: Link) {
    let folder = SharedFolder::new();
    let (sizes, seeds) = if link == Link::Rdma {
        (&[2, 3][..], 0..2)
    } else {
        (&[3, 3, 1, 4, 2][..], 0..8)
    };
    Job::new(link, *sizes.iter().max().unwrap())
        .sharing(&folder)
        .run(|world| {
            macro_rules! resume {
                ($type:ty, $seed:expr) => {{
                    let path = folder.join($seed.to_string());
                    let mut model = Model::<$type>::new(Scenario::draw($seed, 6000), flat(&world));
                    for (round, &size) in sizes.iter().enumerate() {
                        model.resize(size);
                        model.scenario.bucket_bytes = 4000 * round;
                        let Some(group) = world.split((world.rank() < size).then_some(0)).unwrap()
                        else {
                            (0..2).for_each(|_| model.follow(&world, None));
                            continue;
                        };
                        let mut server = model.builder(&group).build().unwrap();
                        assert_eq!(server.load_if_present(&path).unwrap(), round > 0);
                        model.assert_matches(&server);
                        (0..2).for_each(|_| model.follow(&world, Some(&mut server)));
                        server.save(&path).unwrap();
                        assert_eq!(fs::read_dir(&path).unwrap().count(), 2);
                    }
                }};
            }
            for seed in seeds {
                match seed % 4 {
                    1 => resume!(bf16, seed),
                    3 => resume!(f64, seed),
                    _ => resume!(f32, seed),
                }
            }
        });
}

/// After `n` steps every weight is `-n`, and every velocity 1.
pub fn counter(group: &Group, count: usize) -> ParameterServer {
    let builder =
        ParameterServer::builder(group).optimizer(Sgd::new(1.0).momentum(f64::MIN_POSITIVE));
    builder.parameter("w", vec![0.0; count]).build().unwrap()
}

pub fn count_up(server: &mut ParameterServer) -> tensorverbs::Result<()> {
    server.split()?.1.get_mut("w")?.fill(1.0);
    server.step().map(drop)
}

#[track_caller]
pub fn assert_counted(server: &ParameterServer, steps: u64) {
    let weights = server.weights().unwrap().get("w").unwrap();
    assert_eq!(server.steps(), steps);
    assert!(weights.iter().all(|&weight| weight == -(steps as f32)));
}

/// Updates as a [`counter`] does, but may kill its process in the third step.
struct Mortal(bool);

impl Optimizer for Mortal {
    fn learning_rate(&self) -> f64 {
        1.0
    }

    fn state_names(&self) -> &'static [&'static str] {
        &["momentum_buffer"]
    }

    fn update(&self, _: Step, weights: &mut [f32], _: &[f32], _: &mut [&mut [f32]]) {
        if self.0 && weights[0] == -2.0 {
            kill_process(getpid(), Signal::KILL).unwrap();
        }
        weights.iter_mut().for_each(|weight| *weight -= 1.0);
    }
}

fn an_update_that_is_cut_short_needs_a_checkpoint(link: Link) {
    let folder = SharedFolder::new();
    Job::new(link, 3).victim(1).sharing(&folder).run(|world| {
        let survivors = world.split((world.rank() != 1).then_some(0)).unwrap();
        let builder = ParameterServer::builder(&world).optimizer(Mortal(survivors.is_none()));
        let mut server = builder.parameter("w", vec![0.0; 50_000]).build().unwrap();
        count_up(&mut server).unwrap();
        server.save(&*folder).unwrap();
        count_up(&mut server).unwrap();
        let error = count_up(&mut server).unwrap_err();
        let survivors = survivors.unwrap();
        assert_eq!(error.rank(), Some(1), "{error}");
        assert!(matches!(server.weights(), Err(Error::StepFailed)));
        assert!(matches!(server.save(&*folder), Err(Error::StepFailed)));
        assert!(matches!(server.publish("w"), Err(Error::StepFailed)));
        let unwritten = server.save_weights(folder.join("torn"));
        assert!(matches!(unwritten, Err(Error::StepFailed)));
        assert_mentions(
            server.load(folder.join("none")).unwrap_err(),
            &["there is none"],
        );
        assert!(matches!(server.weights(), Err(Error::StepFailed)));
        server.load(&*folder).unwrap();
        assert_counted(&server, 1);

        let mut server = counter(&survivors, 50_000);
        server.load(&*folder).unwrap();
        count_up(&mut server).unwrap();
        assert_counted(&server, 2);
    });
}

pub fn shard_of(folder: &Path, rank: usize) -> PathBuf {
    let mut entries = fs::read_dir(folder)
        .unwrap()
        .map(|entry| entry.unwrap().path());
    entries
        .find(|path| path.is_dir())
        .unwrap()
        .join(format!("rank-{rank:05}.safetensors"))
}

#[test]
fn damage_and_other_models_are_named_and_change_nothing() {
    let folder = SharedFolder::new();
    Job::new(Link::Shm, 2).sharing(&folder).run(|group| {
        let mut server = counter(&group, 1000);
        count_up(&mut server).unwrap();
        server.save(&*folder).unwrap();
        count_up(&mut server).unwrap();
        let (manifest, shard) = (folder.join("checkpoint.json"), shard_of(&folder, 1));
        type Damage = fn(&mut Vec<u8>);
        let cases: [(&Path, Damage, &str); 8] = [
            (
                &shard,
                |bytes| *bytes.last_mut().unwrap() ^= 1,
                "\"weights/w\" does not match its checksum",
            ),
            (
                &shard,
                |bytes| *bytes.iter_mut().nth_back(3000).unwrap() ^= 1,
                "\"state/momentum_buffer/w\" does not match its checksum",
            ),
            (
                &shard,
                |bytes| bytes[20] ^= 1,
                "its header does not match its checksum",
            ),
            (
                &shard,
                |bytes| bytes.truncate(bytes.len() - 1),
                "bytes, not",
            ),
            (&shard, |bytes| bytes[7] = 0xff, "ends within its header"),
            (&shard, Vec::clear, "ends within its header"),
            (&manifest, Vec::clear, "its manifest is damaged"),
            (
                &manifest,
                |bytes| {
                    *bytes = String::from_utf8_lossy(bytes)
                        .replace("steps\":1", "steps\":7")
                        .into()
                },
                "its manifest does not match",
            ),
        ];
        for (path, damage, mention) in cases {
            let sound = (group.rank() == 0).then(|| fs::read(path).unwrap());
            if let Some(mut bytes) = sound.clone() {
                damage(&mut bytes);
                fs::write(path, bytes).unwrap();
            }
            assert_mentions(
                server.load(&*folder).unwrap_err(),
                &["cannot load", folder.to_str().unwrap(), mention],
            );
            assert_counted(&server, 2);
            if path == manifest {
                assert_mentions(
                    server.save(&*folder).unwrap_err(),
                    &["would be lost", "move the whole folder away"],
                );
            }
            sound.inspect(|bytes| fs::write(path, bytes).unwrap());
        }
        assert_mentions(server.load(&manifest).unwrap_err(), &["give the folder"]);
        let apart = folder.join(group.rank().to_string());
        assert_mentions(
            server.save(apart).unwrap_err(),
            &["on rank 1", "the same folder"],
        );

        let other = || ParameterServer::builder(&group).optimizer(Sgd::new(1.0).momentum(0.5));
        let w = || vec![0f32; 1000];
        for (builder, mention) in [
            (
                other().shaped_parameter("w", [10, 100], w()),
                "shape [1000], and this server with [10, 100]",
            ),
            (
                other().parameter("w", w()).parameter("b", w()),
                "no parameter named \"b\"",
            ),
            (other(), "it has \"w\", which this server lacks"),
            (
                other().parameter("w", w()).optimizer(AdamW::new(1.0)),
                "kept [\"momentum_buffer\"] for \"w\"",
            ),
        ] {
            assert_mentions(
                builder.build().unwrap().load(&*folder).unwrap_err(),
                &[mention],
            );
        }
        let mut double = ParameterServer::<f64>::builder(&group).build().unwrap();
        assert_mentions(
            double.load(&*folder).unwrap_err(),
            &["\"f32\" values", "needs f64"],
        );

        let mut tuned = other()
            .parameter("w", w())
            .optimizer(AdamW::new(1.0))
            .build()
            .unwrap();
        count_up(&mut tuned).unwrap();
        tuned.load_weights(&*folder).unwrap();
        assert_eq!(
            (tuned.steps(), tuned.weights().unwrap().get("w").unwrap()),
            (0, &[-1.0; 1000][..])
        );

        server.set_learning_rate(7.0).unwrap();
        server.load(&*folder).unwrap();
        assert!(server.learning_rates().eq([("default", 1.0)]));
        count_up(&mut server).unwrap();
        assert_counted(&server, 2);
    });
}

#[test]
fn a_rank_that_runs_out_of_room_leaves_the_last_checkpoint() {
    let folder = SharedFolder::new();
    Job::new(Link::Shm, 2).sharing(&folder).run(|group| {
        let mut server = counter(&group, 100_000);
        server.save(&*folder).unwrap();
        count_up(&mut server).unwrap();
        // SAFETY: ignoring a signal installs no code. Writes past the limit then fail as on a full disk.
        unsafe { libc::signal(libc::SIGXFSZ, libc::SIG_IGN) };
        let limit = |current| {
            setrlimit(
                Resource::Fsize,
                Rlimit {
                    current,
                    maximum: None,
                },
            )
            .unwrap()
        };
        for (rank, bytes) in [(1, 200_000), (0, 0)] {
            limit((group.rank() == rank).then_some(bytes));
            let error = server.save(&*folder).unwrap_err();
            limit(None);
            assert_eq!(error.rank(), Some(rank), "{error}");
            assert_mentions(error, &["cannot save", ".safetensors", "File too large"]);
            group.barrier().unwrap();
            assert_eq!(fs::read_dir(&*folder).unwrap().count(), 2);
            // Rank 0 starts its next draft without waiting for the others.
            group.barrier().unwrap();
            assert_counted(&server, 1);
        }
        server.load(&*folder).unwrap();
        assert_counted(&server, 0);
    });
}

#[test]
fn a_kill_at_any_moment_leaves_a_whole_checkpoint() {
    let folder = SharedFolder::new();
    for life in 0..24 {
        let victim = life % 2;
        Job::new(Link::Shm, 2)
            .victim(victim)
            .sharing(&folder)
            .run(|group| {
                let mut server = counter(&group, 200_000);
                assert_eq!(
                    server.load_if_present(folder.join("run")).unwrap(),
                    life > 0
                );
                assert_counted(&server, server.steps());
                let reported = folder.join("reported");
                if group.rank() != victim {
                    let least =
                        fs::read_to_string(&reported).map_or(0, |text| text.parse().unwrap());
                    assert!(
                        (least..=least + 1).contains(&server.steps()),
                        "{} after {least}",
                        server.steps()
                    );
                }
                let started = std::time::Instant::now();
                count_up(&mut server).unwrap();
                server.save(folder.join("run")).unwrap();
                assert_eq!(fs::read_dir(folder.join("run")).unwrap().count(), 2);
                let period = started.elapsed();
                let mut saved = server.steps();
                group.barrier().unwrap();
                if group.rank() == victim {
                    thread::spawn(move || {
                        thread::sleep(Duration::from_millis(1) + period * life as u32 / 20);
                        kill_process(getpid(), Signal::KILL).unwrap();
                    });
                }
                while count_up(&mut server)
                    .and_then(|()| server.save(folder.join("run")))
                    .is_ok()
                {
                    saved = server.steps();
                }
                fs::write(reported, saved.to_string()).unwrap();
            });
    }
}

/// What `tests/fixtures/checkpoint-v1` holds: two steps of this on three ranks.
fn fixture_model() -> Model<f32> {
    let scenario = Scenario {
        counts: vec![3, 70, 0, 20],
        compresses: true,
        has_absences: true,
        scales_loss: true,
        ..Scenario::default()
    };
    Model::new(scenario, vec![vec![0, 1, 2]])
}

#[test]
fn format_version_1_still_opens_whole() {
    let fixture = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/checkpoint-v1");
    Job::new(Link::Shm, 3).run(|group| {
        let mut model = fixture_model();
        let mut server = model.builder(&group).build().unwrap();
        (0..2).for_each(|_| model.step(&group, &mut server));
        let mut server = model.builder(&group).build().unwrap();
        server.set_loss_scale(2.0).unwrap();
        server.load(&fixture).unwrap();
        assert_eq!(server.metadata()["epoch"], "7");
        model.assert_matches(&server);
        assert_eq!(server.loss_scale(), 3.0);
        (0..2).for_each(|_| model.step(&group, &mut server));

        // It has no place for untrained tensors, so they stay as they are.
        let builder = model.builder(&group).untrained("count", [], vec![5i64]);
        let mut server = builder.build().unwrap();
        server.load(&fixture).unwrap();
        let mut tensors = written(&server);
        assert_eq!(tensors.remove("count").unwrap().2, 5i64.to_le_bytes());
        assert!(exported(&fixture) == tensors);
    });
    let bytes = fs::read(shard_of(&fixture, 0)).unwrap();
    let shard = safetensors::SafeTensors::deserialize(&bytes).unwrap();
    assert_eq!(shard.tensor("state/exp_avg/1").unwrap().shape(), [32]);
}

/// `tests/fixtures/checkpoint-v2` holds two steps of this on two ranks, with the untrained tensors
/// that it expects.
#[test]
fn format_version_2_still_opens_whole() {
    let fixture = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/checkpoint-v2");
    Job::new(Link::Shm, 2).run(|group| {
        let mut model = Model::<bf16>::new(fixture_model().scenario, flat(&group));
        let build = |model: &Model<bf16>, count: i64, mean: f32| {
            let builder = model.builder(&group).untrained("count", [], vec![count]);
            builder
                .untrained("mean", [2, 1], vec![mean; 2])
                .build()
                .unwrap()
        };
        let mut saver = build(&model, -7, 0.1);
        (0..2).for_each(|_| model.step(&group, &mut saver));
        let mut server = build(&model, 0, 0.0);
        server.set_loss_scale(2.0).unwrap();
        server.load(&fixture).unwrap();
        assert_eq!(
            (server.loss_scale(), &*server.metadata()["epoch"]),
            (3.0, "7")
        );
        assert!(written(&server) == written(&saver) && exported(&fixture) == written(&saver));
        (0..2).for_each(|_| model.step(&group, &mut server));
    });
}
