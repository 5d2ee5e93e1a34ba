//! What groups talk through: the transport's channels, and in unit tests and fuzzers the simulation's.

use tensor_transport::{Node, Peer, Result};
#[cfg(not(any(test, fuzzing)))]
pub(crate) use tensor_transport::{
    Piece,
    channel::{Borrowed, Channel, Loan, Moving, Task},
};

#[cfg(any(test, fuzzing))]
pub(crate) use crate::simulation::{Borrowed, Channel, Loan, Moving, Piece, Task};

pub(crate) fn open(node: &Node, id: u64, members: Vec<Peer>) -> Result<Channel> {
    #[cfg(any(test, fuzzing))]
    return Channel::new(node, id, members);
    #[cfg(not(any(test, fuzzing)))]
    node.channel(id, members)
}
