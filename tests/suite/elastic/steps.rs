//! Steps in which ranks die, beside the arithmetic of one process.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::thread;
use std::time::Duration;

use tensorverbs::{AdamW, Group, Link, Optimizer, Step, bf16, f16};

use super::{adamw, assert_as_if_alone, backward, builder, die, train_to};
use crate::server::model::{Model, Scenario, flat};
use crate::support::{Job, assert_mentions, hosts_of};

on_every_link!(
    a_step_without_a_rank_has_the_bits_of_the_ranks_that_are_left,
    a_step_in_whose_update_a_rank_dies_is_applied_once,
    ranks_die_at_any_time,
);

/// Loses the `victims` one after another, each before it has entered a step.
pub fn assert_survives(
    group: &Group,
    hosts: Vec<Vec<usize>>,
    scenario: Scenario,
    victims: &[usize],
) {
    macro_rules! train {
        ($type:ty) => {{
            let mut model = Model::<$type>::new(scenario, hosts);
            let mut server = model.builder(group).elastic(true).build().unwrap();
            model.assert_matches(&server);
            for &victim in victims {
                (0..2).for_each(|_| model.step(group, &mut server));
                group.retrying(Group::barrier).unwrap();
                if group.rank() == victim {
                    die();
                }
                model.lose(victim);
            }
            (0..2).for_each(|_| model.step(group, &mut server));
            assert_eq!(server.group().size(), group.size() - victims.len());
        }};
    }
    match scenario.seed % 5 {
        1 => train!(bf16),
        2 => train!(f64),
        3 => train!(f16),
        _ => train!(f32),
    }
}

fn a_step_without_a_rank_has_the_bits_of_the_ranks_that_are_left(link: Link) {
    for seed in 0..if link == Link::Rdma { 2 } else { 10 } {
        let victims = [seed % 4, (seed + 1 + seed / 4) % 4];
        let job = Job::new(link, 4).victim(victims[0]).victim(victims[1]);
        job.run(|group| {
            assert_survives(&group, flat(&group), Scenario::draw(seed, 90_000), &victims)
        });
    }
}

#[test]
fn a_whole_host_is_lost() {
    const HOSTS: [&str; 5] = ["a", "b", "a", "c", "b"];
    let job = Job::new(Link::Tcp, 5).on_hosts(&HOSTS).victim(0).victim(2);
    job.run(|group| {
        let mut model = Model::<f32>::new(Scenario::draw(4, 90_000), hosts_of(&HOSTS));
        let mut server = model.builder(&group).elastic(true).build().unwrap();
        (0..2).for_each(|_| model.step(&group, &mut server));
        let _ = group.barrier();
        if HOSTS[group.rank()] == "a" {
            die();
        }
        [0, 2].into_iter().for_each(|rank| model.lose(rank));
        (0..2).for_each(|_| model.step(&group, &mut server));
    });
}

/// AdamW, which kills its process after so many calls.
pub struct Dying(pub AtomicUsize);

impl Optimizer for Dying {
    fn learning_rate(&self) -> f64 {
        Optimizer::<f32>::learning_rate(&adamw())
    }

    fn state_names(&self) -> &'static [&'static str] {
        <AdamW as Optimizer>::state_names(&adamw())
    }

    fn update(&self, step: Step, weights: &mut [f32], gradients: &[f32], state: &mut [&mut [f32]]) {
        if self.0.fetch_sub(1, Relaxed) == 0 {
            die();
        }
        adamw().update(step, weights, gradients, state);
    }
}

fn a_step_in_whose_update_a_rank_dies_is_applied_once(link: Link) {
    for (size, victim) in [(4, 0), (3, 2), (2, 0)] {
        Job::new(link, size).victim(victim).run(|group| {
            let calls = if group.rank() == victim {
                500
            } else {
                usize::MAX
            };
            let mut server = builder(&group, Dying(calls.into())).build().unwrap();
            train_to(&mut server, 7);
            assert_eq!(server.group().size(), size - 1);
            assert_as_if_alone(&server);
        });
    }
}

fn ranks_die_at_any_time(link: Link) {
    for seed in 0..if link == Link::Rdma { 1 } else { 6 } {
        // No shard has both for its owners, before the first loss or after.
        let victims = [seed % 5, (seed + 2) % 5];
        Job::new(link, 5)
            .victim(victims[0])
            .victim(victims[1])
            .run(|group| {
                let mut server = builder(&group, adamw()).build().unwrap();
                train_to(&mut server, 2);
                if victims.contains(&group.rank()) {
                    let time =
                        fastrand::Rng::with_seed((seed * 5 + group.rank()) as u64).u64(..30_000);
                    thread::spawn(move || {
                        thread::sleep(Duration::from_micros(time));
                        die()
                    });
                }
                while server.group().retrying(|it| Ok(it.size())).unwrap() > 3 {
                    backward(&mut server);
                    match server.steps() % 3 {
                        0 => server
                            .sum_gradients()
                            .and_then(|_| server.update_weights(1.0)),
                        _ => server.step().map(drop),
                    }
                    .unwrap();
                }
                let steps = server.steps() + 2;
                train_to(&mut server, steps);
                assert_as_if_alone(&server);
            });
    }
}

#[test]
fn a_rank_dies_between_the_halves() {
    Job::new(Link::Shm, 3).victim(1).run(|group| {
        let mut server = builder(&group, adamw()).build().unwrap();
        train_to(&mut server, 2);
        backward(&mut server);
        server.sum_gradients().unwrap();
        assert_mentions(
            server.own_part("0").unwrap_err(),
            &["elastic", "two owners"],
        );
        if group.rank() == 1 {
            die();
        }
        server.update_weights(1.0).unwrap();
        train_to(&mut server, 5);
        assert_as_if_alone(&server);
    });
}

#[test]
fn ranks_that_disagree_get_an_error() {
    Job::new(Link::Shm, 2).run(|group| {
        let mut server = builder(&group, adamw()).build().unwrap();
        train_to(&mut server, 1);
        server.set_learning_rate(group.rank() as f64).unwrap();
        backward(&mut server);
        assert_mentions(server.step().unwrap_err(), &["the ranks disagree"]);
        assert_as_if_alone(&server);
    });
}
