//! What groups talk through: the transport's communicators, and in unit tests and fuzzers the simulation's.

use tensor_transport::{Node, Peer, Result};
#[cfg(not(any(test, fuzzing)))]
pub(crate) use tensor_transport::{
    Piece,
    communicator::{Communicator, Exposed, Task, Transfer, Window},
};

#[cfg(any(test, fuzzing))]
pub(crate) use crate::simulation::{Communicator, Exposed, Piece, Task, Transfer, Window};

pub(crate) fn open(node: &Node, id: u64, members: Vec<Peer>) -> Result<Communicator> {
    #[cfg(any(test, fuzzing))]
    return Communicator::new(node, id, members);
    #[cfg(not(any(test, fuzzing)))]
    node.communicator(id, members)
}
