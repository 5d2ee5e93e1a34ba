//! A forked child shares its parent's pool, so even a node of its own must not use those tensors.

use tensor_transport::{Error, ErrorKind, ExportOptions, Link, Publication, Tensor};

use crate::support::child::{Child, when_child};
use crate::support::*;

/// Says whether every use of a tensor was refused.
fn new_nodes_refuse([received, sent, exported, paired, published]: [Tensor; 5]) -> bool {
    let (a, b) = pair(Link::Shm);
    let _sending = a.send(b.peer(), "x", patterned(&a, SMALL, 2));
    let writable = ExportOptions::new().writable();
    let publication = Publication::new().tensor("w", published);
    let outcomes = [
        b.recv_into(a.peer(), "x", received).wait().map(drop),
        b.send(a.peer(), "y", sent).timeout(BRIEF).wait().map(drop),
        b.export_with(exported, writable).map(drop),
        b.pair(a.peer(), "z", paired).map(drop),
        b.publish("model", publication).map(drop),
    ];
    outcomes.into_iter().all(|outcome| {
        outcome.map_err(Error::from).is_err_and(|error| {
            matches!(error.kind(), ErrorKind::Memory(cause) if matches!(**cause, mr_registry::Error::Forked))
        })
    })
}

#[test]
fn a_forked_childs_own_node_leaves_its_parents_tensors_alone() {
    when_child(Link::Shm, |node, _| {
        let tensors = [SMALL; 5].map(|len| patterned(&node, len, 1));
        let mut status = -1;
        // SAFETY: the only other thread that runs is an idle node's, whose locks the child does
        // not take. The child leaves without running exit handlers.
        unsafe {
            match libc::fork() {
                0 => libc::_exit(i32::from(!new_nodes_refuse(tensors))),
                forked => libc::waitpid(forked, &mut status, 0),
            }
        };
        (tensors.iter()).for_each(|tensor| assert_pattern(tensor, SMALL, 1));
        assert_eq!(status, 0);
    });
    let node = node(Link::Shm);
    assert!(Child::start(&node, Link::Shm).status().success());
}
