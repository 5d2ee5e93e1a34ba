//! What a peer's message may claim.

use std::time::Instant;

use cm_endpoint::{Connection, Endpoint};
use tensor_transport::{ConnectionError, DType, ErrorKind, Failure, Link, Node, Tensor, limits};

use crate::support::*;

const OFFER: u8 = 0;
const ANSWER: u8 = 3;

/// An operation's id, in the first slot.
const fn id(generation: u32) -> [[u8; 4]; 2] {
    [[0; 4], generation.to_le_bytes()]
}

/// What a node that waits for the key `name` makes of `message` from a member with no engine.
fn received(name: &str, message: impl serde::Serialize) -> (Node, Result<Tensor, Failure>) {
    let node = node(Link::Tcp);
    let dial =
        Endpoint::new(config(Link::Tcp)).and_then(|it| it.dial(node.peer().address().unwrap()));
    let mut member: Connection = dial.unwrap().wait().unwrap();
    let receiving = node.recv(node.accept().wait().unwrap(), name);
    (member.send(&postcard::to_stdvec(&message).unwrap(), &[])).unwrap();
    eventually(|| {
        // The node may hang up.
        let _ = member.service(Instant::now(), |_| ());
        receiving.is_finished()
    });
    let result = receiving.wait();
    (node, result)
}

/// An offer of bytes under a lease of their size.
fn offer(name: &str, shape: &[usize]) -> impl serde::Serialize {
    let len: usize = shape.iter().product();
    let lease = (len > 0).then_some((0, 1u32, len, false, false, 0u8));
    let (key, layout) = ((None::<u64>, name), (DType::U8.code(), shape));
    (OFFER, id(0), key, layout, None::<u32>, lease, false)
}

#[track_caller]
fn assert_malformed((node, result): (Node, Result<Tensor, Failure>)) {
    assert_fails!(result, ErrorKind::Connection(ConnectionError::Protocol(_)));
    assert_eq!(node.pool().stats().reserved_bytes, 0);
}

#[test]
fn an_offer_may_reach_each_limit_and_not_pass_it() {
    let name = "x".repeat(limits::NAME_BYTES + 1);
    let shape = [0; limits::DIMENSIONS + 1];
    let (_node, result) = received(&name[1..], offer(&name[1..], &shape[1..]));
    assert_eq!(result.unwrap().shape(), &shape[1..]);
    assert_malformed(received("x", offer(&name, &[0])));
    assert_malformed(received("x", offer("x", &shape)));
    assert_malformed(received("x", offer("x", &[limits::TENSOR_BYTES + 1])));

    let (node, result) = received("x", offer("x", &[limits::TENSOR_BYTES]));
    assert_fails!(result, ErrorKind::Memory(_));
    assert_eq!(node.pool().stats().reserved_bytes, 0);
}

#[test]
fn a_length_that_nothing_follows_is_refused() {
    let start = (OFFER, id(0), None::<u64>);
    assert_malformed(received("x", (start, usize::MAX)));
    assert_malformed(received("x", (start, "x", DType::U8.code(), usize::MAX)));
}

#[test]
fn a_peers_word_alone_does_not_make_a_receive_succeed() {
    // The node's second operation has the slot of its first.
    assert_malformed(received("x", (ANSWER, id(1), None::<u8>)));
}
