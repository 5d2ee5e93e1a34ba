//! A call that fails before any weight has changed loses nothing.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::thread;
use std::time::Duration;

use rustix::process::{Signal, getpid, kill_process};
use tensorverbs::mr_registry::{self, Fence};
use tensorverbs::{Error, Group, Link, ParameterServer, Sgd, Tensor};

use super::models::written;
use crate::support::{Job, SharedFolder, assert_mentions, eventually};

on_every_link!(
    a_refused_step_leaves_the_weights_and_the_buffers,
    a_rank_that_died_while_it_waited_costs_no_weights,
    a_failed_build_gives_the_buffers_back,
    a_step_that_can_never_end_holds_nothing_back,
    a_bucket_that_is_travelling_comes_back
);

const COUNT: usize = 30_000;
const NAMES: [&str; 2] = ["a", "b"];

fn ramp(start: f32) -> Vec<f32> {
    Vec::from_iter((0..COUNT).map(|at| start + at as f32))
}

fn buffer(group: &Group, start: f32) -> Tensor {
    let values = ramp(start);
    group
        .transport()
        .tensor_from(&values, [3, COUNT / 3])
        .unwrap()
}

/// After one step, the weights of "a", in pool memory, and of "b", in a buffer, count up from -1.
fn stepped_once(group: &Group) -> ParameterServer {
    let builder = ParameterServer::builder(group).optimizer(Sgd::new(1.0));
    let builder = builder.parameter("a", ramp(0.0));
    let builder = builder.buffers(buffer(group, 0.0), buffer(group, 0.0), [("b", [COUNT])]);
    let mut server = builder.always_overlap(true).build().unwrap();
    backward(&mut server, false);
    server.step().unwrap();
    server
}

fn backward(server: &mut ParameterServer, marks: bool) {
    let (_, mut gradients) = server.split().unwrap();
    for name in NAMES {
        gradients.set(name, &[1.0; COUNT]).unwrap();
        if marks {
            gradients.mark_ready(name).unwrap();
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Cause {
    RatesDiffer,
    RankLeaves,
    RankSaves,
    RankLoads,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Moment {
    Step,
    StepAfterMarks,
    FirstHalf,
    SecondHalf,
}

fn a_refused_step_leaves_the_weights_and_the_buffers(link: Link) {
    use {Cause::*, Moment::*};
    Job::new(link, 3).run(|world| {
        for (cause, moment) in [
            (RatesDiffer, Step),
            (RatesDiffer, StepAfterMarks),
            (RatesDiffer, FirstHalf),
            (RankLeaves, Step),
            (RankLeaves, StepAfterMarks),
            (RankLeaves, SecondHalf),
            (RankSaves, Step),
            (RankLoads, StepAfterMarks),
        ] {
            let group = world.split(Some(0)).unwrap().unwrap();
            let (mut server, is_odd) = (stepped_once(&group), group.rank() == 1);
            backward(&mut server, moment == StepAfterMarks && !is_odd);
            if moment == SecondHalf {
                server.sum_gradients().unwrap();
                for name in NAMES {
                    server.own_part(name).unwrap().unwrap().weights.fill(7.0);
                }
            }
            world.barrier().unwrap();
            if is_odd && cause == RankLeaves {
                drop((server, group));
                world.barrier().unwrap();
                continue;
            }
            if cause == RatesDiffer {
                let rate = if is_odd { 0.1 + 1e-16 } else { 0.1 };
                server.set_learning_rate(rate).unwrap();
            }
            let outcome = match (cause, moment) {
                (RankSaves, _) if is_odd => server.save("unused"),
                (RankLoads, _) if is_odd => server.load("unused"),
                (_, FirstHalf) => server.sum_gradients().map(drop),
                (_, SecondHalf) => server.hand_out_weights(),
                _ => server.step().map(drop),
            };
            match (cause, outcome.unwrap_err()) {
                (RankLeaves, error) => assert_eq!(error.rank(), Some(1), "{error}"),
                (_, error) => assert!(matches!(error, Error::Mismatch { .. }), "{error}"),
            }
            let assert_intact = |server: &ParameterServer| {
                assert_eq!(server.steps(), 1);
                for name in NAMES {
                    let weights = server.weights().unwrap().get(name).unwrap();
                    assert!(weights == ramp(-1.0), "{name}, {cause:?} at {moment:?}");
                }
            };
            assert_intact(&server);
            let bytes = Vec::from_iter(ramp(-1.0).into_iter().flat_map(f32::to_le_bytes));
            assert!(written(&server).values().map(|it| &it.2).eq([&bytes; 2]));
            backward(&mut server, true);
            assert_mentions(server.step().unwrap_err(), &["the group has failed"]);
            assert_intact(&server);
            let (weights, _) = server.into_buffers().unwrap().remove(0);
            assert!(weights.as_slice::<f32>().unwrap() == ramp(-1.0));
            world.barrier().unwrap();
        }
    });
}

/// Its first letter of the step is with a survivor, which must not go on to the update on that word.
fn a_rank_that_died_while_it_waited_costs_no_weights(link: Link) {
    Job::new(link, 4).victim(1).run(|world| {
        let group = world.split(Some(0)).unwrap().unwrap();
        let survivors = world.split((world.rank() != 1).then_some(0)).unwrap();
        let mut server = stepped_once(&group);
        backward(&mut server, false);
        world.barrier().unwrap();
        if survivors.is_none() {
            thread::spawn(|| {
                thread::sleep(Duration::from_millis(500));
                kill_process(getpid(), Signal::KILL).unwrap();
            });
        } else {
            let (node, victim) = (group.transport(), group.peer(1).unwrap());
            node.recv(victim, "never sent").wait().unwrap_err();
        }
        assert_eq!(server.step().unwrap_err().rank(), Some(1));
        for name in NAMES {
            assert!(server.weights().unwrap().get(name).unwrap() == ramp(-1.0));
        }
        survivors.unwrap().barrier().unwrap();
    });
}

fn a_failed_build_gives_the_buffers_back(link: Link) {
    Job::new(link, 2).run(|world| {
        let group = world.split(Some(0)).unwrap().unwrap();
        let start = 4.0 * group.rank() as f32;
        let mut tensors = Vec::from_iter((0..4).map(|it| buffer(&group, start + it as f32)));
        let mut assert_returned = |last: &[(&str, [usize; 1])], member: &str, problem: &str| {
            let addresses = Vec::from_iter(tensors.iter().map(Tensor::as_ptr));
            let [a, b, c, d] = std::mem::take(&mut tensors).try_into().unwrap();
            let failure = ParameterServer::<f32>::builder(&group)
                .buffers(a, b, [("a", [COUNT])])
                .parameter("pooled", vec![0.0; 3])
                .buffers(c, d, last.iter().copied())
                .parameter_group("plain", Sgd::new(1.0), [member])
                .build()
                .unwrap_err();
            assert_mentions(&failure, &[problem]);
            tensors = failure.into_tensors();
            assert!(tensors.iter().map(Tensor::as_ptr).eq(addresses));
            for (index, tensor) in tensors.iter_mut().enumerate() {
                assert_eq!(tensor.shape(), [3, COUNT / 3]);
                assert!(tensor.as_mut_slice::<f32>().unwrap() == ramp(start + index as f32));
            }
        };
        let sound = [("b", [COUNT])];
        assert_returned(&sound, "misspelt", "which is no parameter");
        assert_returned(&sound, ["b", "misspelt"][group.rank()], "on rank 1");
        assert_returned(
            &[(["b", "B"][group.rank()], [COUNT])],
            "a",
            "on rank 0 it is",
        );
        assert_returned(&[("b", [COUNT + 1])], "a", "its parameters make");
        assert_returned(&[], "a", "was given no parameters");
        if group.rank() == 0 {
            assert_returned(&sound, "a", "the ranks disagree");
        } else {
            group.barrier().unwrap_err();
        }
        assert_returned(&sound, "a", "the group has failed");
        world.barrier().unwrap();
    });
}

/// The failure comes in another call, so that the server hears of it in no step.
fn a_step_that_can_never_end_holds_nothing_back(link: Link) {
    let folder = SharedFolder::new();
    Job::new(link, 2).sharing(&folder).run(|world| {
        for (is_summed, loads) in [(false, false), (false, true), (true, false), (true, true)] {
            let group = world.split(Some(0)).unwrap().unwrap();
            let mut server = stepped_once(&group);
            server.save(&*folder).unwrap();
            let before = written(&server);
            backward(&mut server, true);
            if is_summed {
                server.sum_gradients().unwrap();
                server.own_part("b").unwrap().unwrap().weights.fill(7.0);
                server.own_part("b").unwrap().unwrap().weights.fill(8.0);
            }
            group.broadcast(&mut [0u8], group.rank()).unwrap_err();
            assert!(written(&server) == before);
            if loads {
                server.load(&*folder).unwrap();
            }
            let (weights, _) = server.into_buffers().unwrap().remove(0);
            assert!(weights.as_slice::<f32>().unwrap() == ramp(-1.0));
            world.barrier().unwrap();
        }
    });
}

/// Work on a device that is over once the flag is set. It counts how often it has been asked.
#[derive(Clone, Default)]
struct Work(Arc<(AtomicBool, AtomicUsize)>);

impl Fence for Work {
    fn is_passed(&self) -> mr_registry::Result<bool> {
        self.0.1.fetch_add(1, Relaxed);
        Ok(self.0.0.load(Relaxed))
    }

    fn wait(&self) -> mr_registry::Result<()> {
        eventually(|| self.0.0.load(Relaxed));
        Ok(())
    }
}

fn a_bucket_that_is_travelling_comes_back(link: Link) {
    Job::new(link, 2).run(|world| {
        let group = world.split(Some(0)).unwrap().unwrap();
        let (mut server, work) = (stepped_once(&group), Work::default());
        let (_, mut gradients) = server.split().unwrap();
        gradients.set("b", &ramp(5.0)).unwrap();
        gradients.mark_ready_after("b", work.clone()).unwrap();
        // Only the task that has taken the bucket asks again and again.
        eventually(|| work.0.1.load(Relaxed) > 10);
        world.barrier().unwrap();
        let (weights, gradients) = server.into_buffers().unwrap().remove(0);
        work.0.0.store(true, Relaxed);
        assert!(weights.as_slice::<f32>().unwrap() == ramp(-1.0));
        assert!(gradients.as_slice::<f32>().unwrap() == ramp(5.0));
        world.barrier().unwrap();
    });
}
