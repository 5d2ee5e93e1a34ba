//! A fixed set of processes, numbered from 0, and the calls that they make together.

mod spread;

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::Mutex;
use tensor_transport::channel::Channel;
use tensor_transport::{DType, Element, ErrorKind, Link, Node, Peer, Tensor};
use zerocopy::IntoBytes;

use crate::collective::{Call, Operand, Workspace, hash, letter_limit};
use crate::{Error, GroupBuilder, ReduceOp, Result};

/// One process's membership of a group. Clones share it, and the last to be dropped leaves.
///
/// Every rank must make the same collective calls in the same order. If they differ, all fail with
/// [`Error::Mismatch`]. A failed call leaves its buffer unspecified and ends the group: later calls
/// fail at once.
#[derive(Clone)]
pub struct Group(Arc<Membership>);

struct Membership {
    workspace: Mutex<Workspace>,
    channel: Channel,
    /// The channel's id, from which subgroups make theirs.
    id: u64,
    splits: AtomicU64,
    servers_built: AtomicU64,
}

impl Group {
    /// Prepares to be `rank` among `size` processes.
    pub fn builder(rank: usize, size: usize) -> GroupBuilder {
        GroupBuilder::new(rank, size)
    }

    /// Joins the job that the environment describes.
    ///
    /// # Errors
    /// As [`GroupBuilder::from_env`] and [`GroupBuilder::join`].
    pub fn from_env() -> Result<Self> {
        GroupBuilder::from_env()?.join()
    }

    /// Makes a group of `members`, and ends once all of them have.
    pub(crate) fn over(node: &Node, id: u64, members: Vec<Peer>) -> Result<Self> {
        let group = Self(Arc::new(Membership {
            workspace: Mutex::new(Workspace::new()),
            channel: node.channel(id, members)?,
            id,
            splits: AtomicU64::new(0),
            servers_built: AtomicU64::new(0),
        }));
        // This makes the connections, and only they can tell how long a letter may be.
        group.barrier()?;
        let mut limit = [letter_limit(&group.0.channel) as u32];
        group.all_reduce(&mut limit, ReduceOp::Min)?;
        group.0.workspace.lock().allow_letters_of(limit[0] as usize);
        Ok(group)
    }

    /// This process's number.
    pub fn rank(&self) -> usize {
        self.0.channel.rank()
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.0.channel.size()
    }

    /// The node under the group, for allocating tensors and for sending them to single ranks.
    pub fn transport(&self) -> &Node {
        self.0.channel.node()
    }

    /// The handle by which the [`transport`](Self::transport) knows `rank`.
    ///
    /// # Errors
    /// [`Error::NoSuchRank`].
    pub fn peer(&self, rank: usize) -> Result<Peer> {
        match self.size() {
            size if rank >= size => Err(Error::NoSuchRank { rank, size }),
            _ => Ok(self.0.channel.member(rank)),
        }
    }

    /// The ranks that this one has connected to, each with the link in use. Connections are made on
    /// first use, so a new group has only a few. [`Node::report`] says why a link was chosen.
    pub fn links(&self) -> impl Iterator<Item = (usize, Link)> {
        let others = (0..self.size()).filter(|&rank| rank != self.rank());
        others.filter_map(|rank| {
            let report = self.transport().report(self.0.channel.member(rank))?;
            Some((rank, report.link))
        })
    }

    /// Makes a new group of the ranks that give the same `color`, in their present order. Every rank
    /// must call it, and one that gives `None` joins no group.
    ///
    /// The new group shares this one's node and connections, and nothing else. The two can be used
    /// from different threads at once, and a disagreement in one does not end the other.
    ///
    /// # Errors
    /// As [`barrier`](Self::barrier).
    pub fn split(&self, color: Option<u32>) -> Result<Option<Self>> {
        let mut colors = vec![0u64; self.size()];
        let own = color.map_or(0, |color| u64::from(color) + 1);
        colors[self.rank()] = own;
        let (call, operand) = (Call::SPLIT, Operand::Borrowed(colors.as_mut_bytes()));
        self.perform(call, async |channel, space| {
            space
                .all_reduce(channel, call, operand, DType::U64, ReduceOp::Max)
                .await
        })?;

        let id = hash(
            [
                self.0.id,
                self.0.splits.fetch_add(1, Ordering::Relaxed),
                own,
            ]
            .map(|part| part as usize),
        );
        let members = (0..self.size())
            .filter(|&rank| colors[rank] == own)
            .map(|rank| self.0.channel.member(rank));
        color
            .map(|_| Self::over(self.transport(), id, members.collect()))
            .transpose()
    }

    /// Waits until every rank has called it.
    ///
    /// # Errors
    /// If the ranks disagree, or one of them dies, leaves or is not there by the timeout.
    pub fn barrier(&self) -> Result<()> {
        self.perform(Call::BARRIER, async |channel, space| {
            space.barrier(channel).await
        })
    }

    /// Copies `root`'s values over those of every other rank.
    ///
    /// # Errors
    /// As [`barrier`](Self::barrier), and [`Error::NoSuchRank`].
    pub fn broadcast<T: Element>(&self, values: &mut [T], root: usize) -> Result<()> {
        self.broadcast_operand(T::DTYPE, Operand::Borrowed(values.as_mut_bytes()), root)
    }

    /// Like [`broadcast`](Self::broadcast), for a tensor of any dtype. The root's may be read-only.
    ///
    /// # Errors
    /// As `broadcast`. The tensor is then lost, because a frozen peer might still write to it.
    pub fn broadcast_tensor(&self, mut tensor: Tensor, root: usize) -> Result<Tensor> {
        self.broadcast_operand(tensor.dtype(), Operand::all_of(&mut tensor), root)?;
        Ok(tensor)
    }

    /// Combines every rank's values, element by element, and gives each rank the result in place.
    ///
    /// The bits of the result depend only on the inputs and the number of ranks.
    ///
    /// # Errors
    /// As [`barrier`](Self::barrier), and [`Error::Unsupported`].
    pub fn all_reduce<T: Element>(&self, values: &mut [T], op: ReduceOp) -> Result<()> {
        self.all_reduce_operand(T::DTYPE, Operand::Borrowed(values.as_mut_bytes()), op)
    }

    /// Like [`all_reduce`](Self::all_reduce), for a tensor of any dtype. This is the faster call:
    /// it owns the tensor, so peers may write their results straight into it.
    ///
    /// # Errors
    /// As `all_reduce`. The tensor is then lost, because a frozen peer might still write to it.
    pub fn all_reduce_tensor(&self, mut tensor: Tensor, op: ReduceOp) -> Result<Tensor> {
        self.all_reduce_operand(tensor.dtype(), Operand::all_of(&mut tensor), op)?;
        Ok(tensor)
    }

    fn broadcast_operand(&self, dtype: DType, operand: Operand<'_>, root: usize) -> Result<()> {
        let call = Call::broadcast(dtype, operand.len() / dtype.size(), root);
        self.perform(call, async |channel, space| {
            space.broadcast(channel, call, operand, root).await
        })
    }

    fn all_reduce_operand(&self, dtype: DType, operand: Operand<'_>, op: ReduceOp) -> Result<()> {
        let call = Call::all_reduce(dtype, operand.len() / dtype.size(), op);
        self.perform(call, async |channel, space| {
            space.all_reduce(channel, call, operand, dtype, op).await
        })
    }

    /// Runs one collective to its end. Any failure but [`Error::Busy`] ends the group.
    pub(crate) fn perform(
        &self,
        call: Call,
        work: impl AsyncFnOnce(&Channel, &mut Workspace) -> Result<()>,
    ) -> Result<()> {
        let channel = &self.0.channel;
        let mut workspace = self.0.workspace.try_lock().ok_or(Error::Busy)?;
        let verdict = channel.run(call.name(), async {
            match work(channel, &mut workspace).await {
                Err(Error::Transport(error)) => Err(error),
                Err(error @ Error::Garbled { .. }) => {
                    Err(ErrorKind::Aborted(error.to_string().into()).into())
                }
                // Every rank reaches this verdict by itself, and must not be interrupted before.
                verdict => Ok(verdict),
            }
        })?;
        verdict.inspect_err(|error| channel.seal(&error.to_string()))
    }

    /// A number for a new parameter server, which is the same on every rank.
    pub(crate) fn number_a_server(&self) -> u64 {
        self.0.servers_built.fetch_add(1, Ordering::Relaxed)
    }
}

impl fmt::Debug for Group {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Group")
            .field("rank", &self.rank())
            .field("size", &self.size())
            .finish_non_exhaustive()
    }
}
