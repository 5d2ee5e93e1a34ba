//! Sends and receives of a framework's arrays, which need no registration.

use tensorverbs::{Key, Link, Location, Node, Peer, Tensor};

use crate::error::Result;
use crate::operation::{Operation, nothing};
use crate::tensor::gpu_of;

/// A pool tensor with the place and the layout of `tensor`, which holds anything.
pub fn like(node: &Node, tensor: &Tensor) -> Result<Tensor> {
    let gpu = gpu_of(tensor)?;
    let pool = gpu.as_ref().map_or(node.pool(), |gpu| gpu.pool());
    Ok(Tensor::from_buffer(
        pool.alloc(tensor.byte_len())?,
        tensor.layout().clone(),
    )?)
}

pub fn copy_in_pool(node: &Node, tensor: &Tensor) -> Result<Tensor> {
    let mut copy = like(node, tensor)?;
    copy.copy_from(tensor)?;
    Ok(copy)
}

/// Whether the tensor would be registered or opened for this one transfer.
fn needs_stand_in(node: &Node, peer: Option<Peer>, tensor: &Tensor) -> bool {
    let is_rdma = |peer| node.link_to(peer) == Some(Link::Rdma);
    let over_rdma = || peer.map_or_else(|| node.peers().into_iter().any(is_rdma), is_rdma);
    tensor.is_transient() && (tensor.location() != Location::Host || over_rdma())
}

/// It may copy, so the GIL is released.
pub fn send(node: &Node, peer: Peer, key: Key, mut tensor: Tensor) -> Result<Operation> {
    if needs_stand_in(node, Some(peer), &tensor) {
        tensor = copy_in_pool(node, &tensor)?;
    }
    Ok(Operation::new(node.send(peer, key, tensor), nothing))
}

/// With no `peer`, any may send. The operation's result is what `name` makes of the sender.
pub fn recv_into<R>(
    node: &Node,
    peer: Option<Peer>,
    key: Key,
    tensor: Tensor,
    name: impl FnOnce(Peer) -> R + Send + 'static,
) -> Result<Operation>
where
    R: for<'py> pyo3::IntoPyObject<'py> + Send + 'static,
{
    let (target, own) = match needs_stand_in(node, peer, &tensor) && tensor.is_writable() {
        true => (like(node, &tensor)?, Some(tensor)),
        false => (tensor, None),
    };
    let finish = move |(sender, arrived): (Peer, Tensor)| {
        own.map(|mut own| own.copy_from(&arrived)).transpose()?;
        Ok(name(sender))
    };
    Ok(match peer {
        Some(peer) => Operation::new(node.recv_into(peer, key, target), move |it| {
            finish((peer, it))
        }),
        None => Operation::new(node.recv_any_into(key, target), finish),
    })
}
