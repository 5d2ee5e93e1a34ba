//! What groups talk through: the transport's channels, and in unit tests the simulation's.

use tensor_transport::{Node, Peer, Result};
#[cfg(not(test))]
pub(crate) use tensor_transport::{
    Piece,
    channel::{Borrowed, Channel, Loan, Moving, Task},
};

#[cfg(test)]
pub(crate) use crate::simulation::{Borrowed, Channel, Loan, Moving, Piece, Task};

pub(crate) fn open(node: &Node, id: u64, members: Vec<Peer>) -> Result<Channel> {
    #[cfg(test)]
    return Ok(Channel::new(node, id, members));
    #[cfg(not(test))]
    node.channel(id, members)
}
