//! Checkpoints of an elastic server, and the loss of both copies of a shard.

use tensorverbs::{Error, Link};

use super::steps::Dying;
use super::{adamw, assert_as_if_alone, backward, builder, die, train_to};
use crate::support::{Job, SharedFolder, assert_mentions};

#[test]
fn a_save_and_a_load_go_on_without_a_rank() {
    let folder = SharedFolder::new();
    let job = Job::new(Link::Shm, 4)
        .sharing(&folder)
        .victim(0)
        .victim(2)
        .victim(3);
    job.run(|group| {
        let mut server = builder(&group, adamw()).build().unwrap();
        let lose = |rank| (group.rank() == rank).then(die);
        train_to(&mut server, 3);
        lose(0);
        server.save(&*folder).unwrap();
        train_to(&mut server, 5);
        lose(2);
        server.load(&*folder).unwrap();
        assert_eq!(server.steps(), 3);
        // The second copies come from the checkpoint too.
        lose(3);
        train_to(&mut server, 6);
        assert_as_if_alone(&server);
    });
}

#[test]
fn without_both_copies_the_weights_stay_and_a_checkpoint_loads() {
    let folder = SharedFolder::new();
    let job = Job::new(Link::Shm, 5).sharing(&folder).victim(1).victim(2);
    job.run(|group| {
        let mut server = builder(&group, adamw()).build().unwrap();
        train_to(&mut server, 2);
        server.save(&*folder).unwrap();
        train_to(&mut server, 4);
        let _ = group.barrier();
        if [1, 2].contains(&group.rank()) {
            die();
        }
        for _ in 0..2 {
            backward(&mut server);
            let error = server.step().unwrap_err();
            assert!(matches!(error, Error::StateLost { .. }), "{error}");
            assert_mentions(error, &["ranks 1, 2", "both copies", "checkpoint"]);
            assert_eq!(server.steps(), 4);
            assert_as_if_alone(&server);
        }
        assert!(matches!(
            server.save(&*folder),
            Err(Error::StateLost { .. })
        ));
        server.load(&*folder).unwrap();
        train_to(&mut server, 6);
        assert_as_if_alone(&server);
    });
}

#[test]
fn if_both_go_in_an_update_each_weight_is_old_or_new_and_all_ranks_have_the_same() {
    Job::new(Link::Tcp, 5).victim(1).victim(2).run(|group| {
        let calls = if [1, 2].contains(&group.rank()) {
            0
        } else {
            usize::MAX
        };
        let mut server = builder(&group, Dying(calls.into())).build().unwrap();
        let old = server.weights().unwrap().to_vec("0").unwrap();
        backward(&mut server);
        assert!(matches!(server.step(), Err(Error::StateLost { .. })));
        let own = server.weights().unwrap().to_vec("0").unwrap();

        let alone = tensorverbs::Group::builder(0, 1).join().unwrap();
        let mut whole = builder(&alone, adamw()).build().unwrap();
        train_to(&mut whole, 1);
        let new = whole.weights().unwrap().to_vec("0").unwrap();
        assert!((0..own.len()).all(|at| own[at] == old[at] || own[at] == new[at]));
        let mut leaders = own.clone();
        server.group().broadcast(&mut leaders, 0).unwrap();
        assert!(leaders == own);
    });
}
