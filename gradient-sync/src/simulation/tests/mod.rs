//! What only a simulation can show: large groups, and many orders of events.

mod traffic;

use half::bf16;

use super::{seat, simulate, traffic_of};
use crate::collective::NO_HOST;
use crate::{Error, Group, ParameterServer, ReduceOp, Sgd};

/// Their sum depends on the order in which they are added.
fn noise(seed: usize, count: usize) -> Vec<f32> {
    let mut random = fastrand::Rng::with_seed(seed as u64);
    let value = |_| (random.f32() - 0.5) * 2f32.powi(random.i32(-8..8));
    (0..count).map(value).collect()
}

#[test]
fn a_seed_fixes_the_order_of_events() {
    let ends = |seed| {
        simulate(&[NO_HOST; 5], seed, |group| {
            let mut values = noise(group.rank(), 10_000);
            group.all_reduce(&mut values, ReduceOp::Sum).unwrap();
            seat().0.clock.now()
        })
    };
    assert_eq!(ends(1), ends(1));
    assert_ne!(ends(1), ends(2));
}

#[test]
fn a_call_that_one_rank_never_makes_fails_on_the_rest() {
    let results = simulate(&[NO_HOST; 3], 0, |it| (it.rank() > 0).then(|| it.barrier()));
    let has_failed = |it: &Option<_>| matches!(it, Some(Err(Error::Transport(_))));
    assert!(results[1..].iter().all(has_failed), "{results:?}");
}

fn large_and_small_sums<T: tensor_transport::Element>(
    group: &Group,
    values: Vec<T>,
) -> [Vec<T>; 2] {
    let (mut whole, mut pieces) = (values.clone(), values);
    group.all_reduce(&mut whole, ReduceOp::Avg).unwrap();
    for piece in pieces.chunks_mut(2000) {
        group.all_reduce(piece, ReduceOp::Avg).unwrap();
    }
    [whole, pieces]
}

#[test]
fn a_large_group_adds_large_data_in_the_order_of_small_data() {
    for size in [33, 47, 64, 65, 100, 129] {
        simulate(&vec![NO_HOST; size], size as u64, |group| {
            let values = noise(group.rank(), 3999);
            let halves = Vec::from_iter(values.iter().copied().map(bf16::from_f32));
            let [whole, pieces] = large_and_small_sums(&group, values);
            assert!(whole == pieces, "f32 on {size} ranks");
            let [whole, pieces] = large_and_small_sums(&group, halves);
            assert!(whole == pieces, "bf16 on {size} ranks");
        });
    }
}

const NAMES: [&str; 3] = ["a", "b", "c"];
const ELEMENTS: usize = 48;

fn server(group: &Group) -> ParameterServer {
    let builder = ParameterServer::builder(group).bucket_bytes(ELEMENTS * size_of::<f32>());
    let builder = (NAMES.iter()).fold(builder, |it, &name| it.parameter(name, noise(0, ELEMENTS)));
    builder.optimizer(Sgd::new(0.125)).build().unwrap()
}

fn step(server: &mut ParameterServer, rank: usize, mut marks: impl FnMut() -> bool) {
    let seed = (server.steps() as usize * 1000 + rank) * NAMES.len();
    let (_, mut gradients) = server.split().unwrap();
    gradients.set_samples(1 + seed as u64 % 2).unwrap();
    for (index, name) in NAMES.into_iter().enumerate() {
        gradients.set(name, &noise(seed + index, ELEMENTS)).unwrap();
        if marks() {
            gradients.mark_ready(name).unwrap();
        }
    }
    server.step().unwrap();
}

#[test]
fn a_large_group_steps_by_the_weighted_mean_of_its_gradients() {
    const RANKS: usize = 37;
    let gradient = |rank: usize| noise(rank * NAMES.len(), ELEMENTS);
    for marks in [false, true] {
        simulate(&[NO_HOST; RANKS], 0, |group| {
            let mut server = server(&group);
            step(&mut server, group.rank(), || marks);
            let samples = 1.0 + (group.rank() % 2) as f32;
            let mut sums = Vec::from_iter(gradient(group.rank()).iter().map(|it| it * samples));
            group.all_reduce(&mut sums, ReduceOp::Sum).unwrap();
            let total = (RANKS + RANKS / 2) as f32;
            let expected = noise(0, ELEMENTS).into_iter().zip(sums);
            let expected = expected.map(|(weight, sum)| weight - 0.125 * (sum / total));
            assert_eq!(
                server.weights().unwrap().get("a").unwrap(),
                Vec::from_iter(expected)
            );
        });
    }
}

#[test]
fn the_weights_do_not_depend_on_who_marks_what_in_which_step() {
    let train = |seed: u64, chance: f32| {
        simulate(&[NO_HOST; 3], seed, |group| {
            let mut random = fastrand::Rng::with_seed(seed * 3 + group.rank() as u64);
            let mut server = server(&group);
            (0..12).for_each(|_| step(&mut server, group.rank(), || random.f32() < chance));
            NAMES.map(|name| server.weights().unwrap().to_vec(name).unwrap())
        })
    };
    let expected = train(0, 0.0);
    for seed in 1..=20 {
        assert_eq!(train(seed, [0.08, 0.6][seed as usize % 2]), expected);
    }
}

#[test]
fn a_step_has_no_round_of_the_overlap_unless_it_or_the_last_one_was_marked() {
    simulate(&[NO_HOST; 2], 0, |group| {
        let mut server = server(&group);
        let [first, _, after_marked, last] = [false, true, false, false]
            .map(|marks| traffic_of(|| step(&mut server, 0, || marks)).letters);
        // The census, and an agreement for each bucket.
        let least = 1 + NAMES.len() as u64;
        assert_eq!([first, last], [least; 2]);
        assert!(after_marked > least);
    });
}
