//! Letters and leases among the members of a communicator.

use tensor_transport::communicator::{Access, Communicator};
use tensor_transport::{ErrorKind, Link, Node, Piece};

use crate::support::*;

on_every_link!(simulated too: letters_and_leases_go_round_a_ring);

fn members<const N: usize>(nodes: [Node; N]) -> [Communicator; N] {
    let peers = Vec::from_iter(nodes.iter().map(Node::peer));
    nodes.map(|node| node.communicator(7, peers.clone()).unwrap())
}

fn letters_and_leases_go_round_a_ring(link: Link) {
    let member = |communicator: &Communicator| {
        let (rank, node) = (communicator.rank(), communicator.node());
        let (next, previous) = ((rank + 1) % 3, (rank + 2) % 3);
        let (own, mut copy) = (pattern(LARGE, rank), vec![0u8; LARGE]);
        let work = async {
            communicator.send(next, 1, &[rank as u8], b"one").await?;
            communicator.send(next, 2, &[], b"two").await?;
            assert_eq!(
                communicator.recv(previous, 2, <[u8]>::to_vec).await?,
                b"two"
            );
            let letter = communicator.recv(previous, 1, <[u8]>::to_vec).await?;
            assert_eq!(letter, [&[previous as u8][..], b"one"].concat());

            // SAFETY: both vectors outlive the loan and the read, and nothing else uses them.
            let loan = unsafe {
                communicator.expose(next, 1, node.span(own.as_ptr(), LARGE), Access::Read)
            }
            .await?;
            let borrowed = communicator.attach(previous, 1).await?;
            // SAFETY: as above.
            unsafe {
                borrowed.read(
                    node.span(copy.as_mut_ptr(), LARGE),
                    &[Piece::new(0, 0, LARGE)],
                )
            }
            .await?;
            borrowed.release()?;
            loan.await
        };
        communicator.run("ring", &"ring", work).unwrap();
        assert_bytes(&copy, LARGE, previous);
    };
    let communicators = members([(); 3].map(|()| node(link)));
    std::thread::scope(|scope| {
        communicators
            .iter()
            .for_each(|communicator| drop(scope.spawn(|| member(communicator))))
    });
}

#[test]
fn a_timeout_names_the_rank_and_poisons_every_member() {
    let [first, _silent, third] = members([
        node(Link::Shm).with_timeout(BRIEF),
        node(Link::Shm),
        node(Link::Shm),
    ]);
    let await_letter = |communicator: &Communicator, from| {
        communicator.run("gather", &"gather", communicator.recv(from, 0, |_| ()))
    };
    assert_eq!(
        assert_fails!(await_letter(&first, 1), ErrorKind::Timeout(_)).rank(),
        Some(1)
    );
    for communicator in [&third, &first] {
        let error = assert_fails!(await_letter(communicator, 0), ErrorKind::Poisoned(_));
        assert_eq!(error.rank(), Some(1));
        assert!(
            error.to_string().contains("on rank 0, gather with rank 1"),
            "{error}"
        );
    }
}

#[test]
fn a_member_that_leaves_is_missed_after_its_last_letter() {
    let [stays, leaves] = members([node(Link::Tcp), node(Link::Tcp)]);
    let alive = leaves.node().clone();
    leaves
        .run("post", &"post", leaves.send(0, 0, &[], b"last"))
        .unwrap();
    drop(leaves);
    let letter = stays.run("take", &"take", stays.recv(1, 0, <[u8]>::to_vec));
    assert_eq!(letter.unwrap(), b"last");
    assert_fails!(
        stays.run("take", &"take", stays.recv(1, 0, |_| ())),
        ErrorKind::Left
    );
    assert_fails!(
        alive.communicator(7, vec![alive.peer()]),
        ErrorKind::Duplicate { .. }
    );
}
