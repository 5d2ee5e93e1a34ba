//! A group, and its collectives.

use std::sync::Arc;

use pyo3::prelude::*;
use smallvec::SmallVec;
use tensorverbs::{Key, Parts, ReduceOp, Request, Tensor};

use crate::array::{Array, Arrays, Shape};
use crate::blocking::{Seconds, blocking};
use crate::door::Door;
use crate::error::{Error, Result};
use crate::exit;
use crate::node::{Node, Peer};
use crate::operation::{Operation, nothing};
use crate::point_to_point;
use crate::retrying;
use crate::short;
use crate::status::Status;
use crate::stream_group::StreamGroup;

/// A fixed set of processes, which make the same collective calls in the same order.
///
/// Each collective works in place on the arrays that it is given. A list of arrays stands for them
/// laid end to end. With `async_op=True` it returns an `Operation` at once, and the arrays must be
/// left alone until that has ended. `timeout` is the seconds for which it may go without progress.
#[pyclass(frozen, weakref, module = "tensorverbs")]
pub struct Group {
    pub group: Arc<tensorverbs::Group>,
    node: Arc<tensorverbs::Node>,
    pub door: Option<Arc<Door>>,
}

pub struct Op(pub ReduceOp);

impl FromPyObject<'_, '_> for Op {
    type Error = PyErr;

    fn extract(name: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        use ReduceOp::*;
        Ok(Self(match name.extract::<&str>()? {
            "sum" => Sum,
            "avg" => Avg,
            "product" => Product,
            "min" => Min,
            "max" => Max,
            "and" => And,
            "or" => Or,
            "xor" => Xor,
            other => Err(Error::argument(format!(
                "the op is {other:?}, but must be sum, avg, product, min, max, and, or or xor"
            )))?,
        }))
    }
}

pub const SUM: Op = Op(ReduceOp::Sum);

type Object<'a, 'py> = &'a Bound<'py, PyAny>;
type Counts = Option<Vec<usize>>;
type Started = Result<Option<Operation>>;

fn parts_of(counts: &Counts) -> Parts<'_> {
    counts.as_deref().map_or(Parts::Even, Parts::Of)
}

impl Group {
    pub fn new(
        py: Python<'_>,
        group: tensorverbs::Group,
        node: Arc<tensorverbs::Node>,
        door: Option<Arc<Door>>,
    ) -> Self {
        let group = exit::watched(py, group.with_queueing());
        Self { group, node, door }
    }

    /// For another handle to this group, or one that follows it.
    pub fn related(&self, py: Python<'_>, group: tensorverbs::Group) -> Self {
        Self::new(py, group, self.node.clone(), self.door.clone())
    }

    /// The arrays of a whole, and its parts: those given, or the arrays' own if each rank has one.
    fn whole(&self, all: Object<'_, '_>, counts: Counts) -> Result<(Arrays, Counts)> {
        let all = Array::each_of(all)?;
        let lengths = || all.iter().map(|it| it.layout.element_count()).collect();
        let counts = counts.or_else(|| (all.len() == self.group.size()).then(lengths));
        Ok((all, counts))
    }

    /// Whether `own` is this rank's part of `all`, where it lies.
    fn is_in_place(&self, own: &Arrays, all: &Arrays, counts: &Counts) -> bool {
        let ([own], [all], rank) = (&own[..], &all[..], self.group.rank()) else {
            return false;
        };
        let (count, element) = (own.layout.element_count(), own.layout.dtype().size());
        let before = match counts {
            None if count * self.group.size() == all.layout.element_count() => count * rank,
            Some(counts) if counts.get(rank) == Some(&count) => counts[..rank]
                .iter()
                .fold(0, |sum: usize, &it| sum.saturating_add(it)),
            _ => return false,
        };
        let offset = own.addresses().start.checked_sub(all.addresses().start);
        own.layout.dtype() == all.layout.dtype()
            && own.overlaps(all)
            && offset == before.checked_mul(element)
    }

    #[inline]
    fn call(
        &self,
        py: Python<'_>,
        request: Request<'_>,
        (inputs, mut outputs): (Arrays, Arrays),
        (async_op, timeout): (bool, Option<Seconds>),
    ) -> Started {
        type List = SmallVec<[Tensor; 1]>;
        let is_written = match request {
            Request::Broadcast { root } => root != self.group.rank(),
            Request::Reduce { root, .. } | Request::Gather { root, .. } => {
                root == self.group.rank()
            }
            _ => true,
        };
        if is_written && !outputs.iter().all(|it| it.is_writable) {
            return Err(Error::argument("the array for the result is read-only"));
        }
        let timed = timeout.map(|it| self.group.with_timeout(it.0));
        let group = timed.as_ref().unwrap_or(&*self.group);
        if !async_op && short::call(py, group, request, (&inputs, &mut outputs))? {
            return Ok(None);
        }
        let inputs = inputs
            .into_iter()
            .map(Array::into_input)
            .collect::<Result<List>>()?;
        let outputs = outputs
            .into_iter()
            .map(Array::into_tensor)
            .collect::<Result<List>>()?;
        // The tensors come back, since dropping their owners costs less with the GIL.
        let (_ended, started) = blocking(py, || -> Result<_> {
            Ok(match async_op {
                true => (Vec::new(), Some(group.start_call(request, inputs, outputs))),
                false => (group.call(request, inputs, outputs)?, None),
            })
        })?;
        Ok(started.map(|started| Operation::new(started, nothing)))
    }

    fn sender(&self, timeout: Option<Seconds>) -> tensorverbs::Node {
        self.node
            .with_idle_timeout(timeout.map_or(self.group.timeout(), |it| it.0))
    }

    /// The step of the group's own transfers, so that an abort ends those and no others. An id may
    /// be as small as a program's steps are.
    fn step(&self) -> u64 {
        !self.group.id()
    }

    fn key(&self, tag: i64) -> Key {
        (self.step(), format!("tag {tag}")).into()
    }
}

#[pymethods]
impl Group {
    /// This process's number, from 0.
    #[getter]
    fn rank(&self) -> usize {
        self.group.rank()
    }

    /// The number of ranks.
    #[getter]
    fn size(&self) -> usize {
        self.group.size()
    }

    /// The seconds for which a call may go without progress.
    #[getter]
    fn timeout(&self) -> f64 {
        self.group.timeout().as_secs_f64()
    }

    /// The node under the group.
    #[getter]
    fn node(&self) -> Node {
        Node(self.node.clone())
    }

    /// The handle by which the node knows `rank`.
    fn peer(&self, rank: usize) -> Result<Peer> {
        Ok(Peer(self.group.peer(rank)?))
    }

    /// The ranks that this one has connected to, each with its link: `"shm"`, `"rdma"` or `"tcp"`.
    fn links(&self) -> std::collections::BTreeMap<usize, String> {
        self.group
            .links()
            .map(|(rank, link)| (rank, link.to_string()))
            .collect()
    }

    fn __repr__(&self) -> String {
        format!("Group(rank={}, size={})", self.rank(), self.size())
    }

    /// The same group, whose calls may go without progress for so many seconds.
    fn with_timeout(&self, py: Python<'_>, timeout: Seconds) -> Self {
        self.related(py, self.group.with_timeout(timeout.0))
    }

    /// A new group of `ranks`, in that order. Only they call it, with the same list.
    fn subgroup(&self, py: Python<'_>, ranks: Vec<usize>) -> Result<Self> {
        let group = blocking(py, || self.group.subgroup(&ranks))?;
        Ok(Self::new(py, group, self.node.clone(), None))
    }

    /// A new group of the ranks that give the same `color`. Every rank calls it; `None` joins no group.
    fn split(&self, py: Python<'_>, color: Option<u32>) -> Result<Option<Self>> {
        let group = blocking(py, || self.group.split(color))?;
        Ok(group.map(|group| Self::new(py, group, self.node.clone(), None)))
    }

    /// Ends this group, and returns one of the ranks that are left, in their present order.
    ///
    /// Call it when a call has failed. Nobody needs to know who is lost. It raises `ExcludedError` if
    /// the others have gone on without this rank, and `NoQuorumError` if too few are in touch.
    fn shrink(&self, py: Python<'_>) -> Result<Self> {
        let group = blocking(py, || self.group.shrink())?;
        Ok(self.related(py, group))
    }

    /// Admits the processes that wait to join an elastic job, as its last ranks. Every rank calls it.
    ///
    /// It returns the next group, or `None` if nobody waits. The newcomers' `join` returns that group.
    fn grow(&self, py: Python<'_>) -> Result<Option<Self>> {
        let group = blocking(py, || self.group.grow())?;
        Ok(group.map(|group| self.related(py, group)))
    }

    /// The last group that `shrink`, `grow` and `retrying` have made from this one, or else this one.
    fn latest(&self, py: Python<'_>) -> Self {
        self.related(py, py.detach(|| self.group.latest()))
    }

    /// Returns `function(group)` for the latest group. Every rank calls it, and it costs a barrier.
    ///
    /// If a rank is lost, the others shrink the group and call `function` again, so that must start
    /// from its inputs each time. All the ranks that are left return the results of the same run.
    fn retrying(&self, py: Python<'_>, function: Py<PyAny>) -> Result<Py<PyAny>> {
        retrying::call(py, self, &function)
    }

    /// Sets up collectives that run in the order of the streams of GPU `gpu`. Every rank calls it.
    ///
    /// It takes `buffer_bytes` of the device, 64 MiB by default. A longer call goes in chunks.
    #[pyo3(signature = (gpu, buffer_bytes=None))]
    fn on_streams(
        &self,
        py: Python<'_>,
        gpu: usize,
        buffer_bytes: Option<usize>,
    ) -> Result<StreamGroup> {
        let len = buffer_bytes.unwrap_or(tensorverbs::StreamGroup::BUFFER_LEN);
        let group = blocking(py, || -> Result<_> {
            Ok(self
                .group
                .on_streams_with(&tensorverbs::Gpu::new(gpu)?, len)?)
        })?;
        Ok(StreamGroup::new(py, group))
    }

    /// Asks every rank what it is doing. It is no collective, and any thread may call it at any time.
    fn status(&self, py: Python<'_>) -> Result<Status> {
        blocking(py, || self.group.status()).map(Status)
    }

    /// Ends the group on every rank. Its calls, sends and receives fail with `reason`.
    #[pyo3(signature = (reason="it was aborted"))]
    fn abort(&self, py: Python<'_>, reason: &str) {
        py.detach(|| {
            self.group.abort(reason);
            self.node.abort_step(self.step(), reason);
        });
    }

    /// Leaves the group. Collectives that have started may finish first, for as long as they advance.
    fn leave(&self, py: Python<'_>) -> Result<()> {
        blocking(py, || -> Result<()> {
            self.group.leave();
            Ok(())
        })
    }

    /// Waits until every rank has called it.
    #[pyo3(signature = (async_op=false, timeout=None))]
    fn barrier(&self, py: Python<'_>, async_op: bool, timeout: Option<Seconds>) -> Started {
        self.call(
            py,
            Request::Barrier,
            Default::default(),
            (async_op, timeout),
        )
    }

    /// Copies the array of `root` over those of the other ranks.
    #[pyo3(signature = (array, root=0, async_op=false, timeout=None))]
    fn broadcast(
        &self,
        array: Object<'_, '_>,
        root: usize,
        async_op: bool,
        timeout: Option<Seconds>,
    ) -> Started {
        let arrays = (Arrays::new(), Array::each_of(array)?);
        self.call(
            array.py(),
            Request::Broadcast { root },
            arrays,
            (async_op, timeout),
        )
    }

    /// Combines the ranks' arrays element by element, and gives every rank the result.
    #[pyo3(signature = (array, op=SUM, async_op=false, timeout=None))]
    fn all_reduce(
        &self,
        array: Object<'_, '_>,
        op: Op,
        async_op: bool,
        timeout: Option<Seconds>,
    ) -> Started {
        let arrays = (Arrays::new(), Array::each_of(array)?);
        self.call(
            array.py(),
            Request::AllReduce { op: op.0 },
            arrays,
            (async_op, timeout),
        )
    }

    /// Like `all_reduce`, but only `root` gets the result.
    #[pyo3(signature = (array, root=0, op=SUM, async_op=false, timeout=None))]
    fn reduce(
        &self,
        array: Object<'_, '_>,
        root: usize,
        op: Op,
        async_op: bool,
        timeout: Option<Seconds>,
    ) -> Started {
        let arrays = (Arrays::new(), Array::each_of(array)?);
        self.call(
            array.py(),
            Request::Reduce { op: op.0, root },
            arrays,
            (async_op, timeout),
        )
    }

    /// Combines the ranks' `all`, and gives each rank its part in `own`, which may be a view of that part.
    ///
    /// `parts` has each rank's number of elements. By default they are even, or are those of the
    /// arrays in `all`, if that is a list with one for each rank.
    #[pyo3(signature = (all, own, op=SUM, parts=None, async_op=false, timeout=None))]
    fn reduce_scatter(
        &self,
        all: Object<'_, '_>,
        own: Object<'_, '_>,
        op: Op,
        parts: Counts,
        async_op: bool,
        timeout: Option<Seconds>,
    ) -> Started {
        let (py, (all, counts), own) = (all.py(), self.whole(all, parts)?, Array::each_of(own)?);
        let (parts, op) = (parts_of(&counts), op.0);
        let (request, arrays) = match self.is_in_place(&own, &all, &counts) {
            true => (
                Request::ReduceScatterInPlace { parts, op },
                (Arrays::new(), all),
            ),
            false => (Request::ReduceScatter { parts, op }, (all, own)),
        };
        self.call(py, request, arrays, (async_op, timeout))
    }

    /// Puts every rank's `own` into its part of every rank's `all`. The rest is as in `reduce_scatter`.
    #[pyo3(signature = (own, all, parts=None, async_op=false, timeout=None))]
    fn all_gather(
        &self,
        own: Object<'_, '_>,
        all: Object<'_, '_>,
        parts: Counts,
        async_op: bool,
        timeout: Option<Seconds>,
    ) -> Started {
        let (py, (all, counts), own) = (all.py(), self.whole(all, parts)?, Array::each_of(own)?);
        let parts = parts_of(&counts);
        let (request, arrays) = match self.is_in_place(&own, &all, &counts) {
            true => (Request::AllGatherInPlace { parts }, (Arrays::new(), all)),
            false => (Request::AllGather { parts }, (own, all)),
        };
        self.call(py, request, arrays, (async_op, timeout))
    }

    /// Like `all_gather`, to `root` alone. The others' `all` may be `None`. Uneven `parts` must be given.
    #[pyo3(signature = (own, all, root=0, parts=None, async_op=false, timeout=None))]
    fn gather(
        &self,
        own: Object<'_, '_>,
        all: Object<'_, '_>,
        root: usize,
        parts: Counts,
        async_op: bool,
        timeout: Option<Seconds>,
    ) -> Started {
        let (py, (all, counts), own) = (all.py(), self.whole(all, parts)?, Array::each_of(own)?);
        let parts = parts_of(&counts);
        self.call(
            py,
            Request::Gather { parts, root },
            (own, all),
            (async_op, timeout),
        )
    }

    /// Gives each rank its part of the `all` of `root`, in `own`. The rest is as in `gather`.
    #[pyo3(signature = (all, own, root=0, parts=None, async_op=false, timeout=None))]
    fn scatter(
        &self,
        all: Object<'_, '_>,
        own: Object<'_, '_>,
        root: usize,
        parts: Counts,
        async_op: bool,
        timeout: Option<Seconds>,
    ) -> Started {
        let (py, (all, counts), own) = (all.py(), self.whole(all, parts)?, Array::each_of(own)?);
        let parts = parts_of(&counts);
        self.call(
            py,
            Request::Scatter { parts, root },
            (all, own),
            (async_op, timeout),
        )
    }

    /// Gives each rank its part of `send`, and fills each rank's part of `receive` with what it has for this one.
    #[pyo3(signature = (send, receive, send_parts=None, receive_parts=None, async_op=false, timeout=None))]
    fn all_to_all(
        &self,
        send: Object<'_, '_>,
        receive: Object<'_, '_>,
        send_parts: Counts,
        receive_parts: Counts,
        async_op: bool,
        timeout: Option<Seconds>,
    ) -> Started {
        let ((inputs, sent), (outputs, expected)) = (
            self.whole(send, send_parts)?,
            self.whole(receive, receive_parts)?,
        );
        let request = Request::AllToAll {
            send_parts: parts_of(&sent),
            receive_parts: parts_of(&expected),
        };
        self.call(send.py(), request, (inputs, outputs), (async_op, timeout))
    }

    /// Starts to send an array to `rank`. The operation ends when that has received it under the same tag.
    #[pyo3(signature = (array, rank, tag=0, timeout=None))]
    fn send(
        &self,
        array: Object<'_, '_>,
        rank: usize,
        tag: i64,
        timeout: Option<Seconds>,
    ) -> Result<Operation> {
        let (peer, tensor) = (
            self.group.peer(rank)?,
            Array::of(array, Shape::Flat)?.into_input()?,
        );
        blocking(array.py(), || {
            point_to_point::send(&self.sender(timeout), peer, self.key(tag), tensor)
        })
    }

    /// Starts to receive into an array, from `rank` or with `None` from any. The operation's result is the sender's rank.
    #[pyo3(signature = (array, rank=None, tag=0, timeout=None))]
    fn recv(
        &self,
        array: Object<'_, '_>,
        rank: Option<usize>,
        tag: i64,
        timeout: Option<Seconds>,
    ) -> Result<Operation> {
        let peer = rank.map(|rank| self.group.peer(rank)).transpose()?;
        let tensor = Array::of(array, Shape::Flat)?.into_tensor()?;
        let ranks = (0..self.size()).filter(|_| rank.is_none());
        let members = Vec::from_iter(ranks.flat_map(|rank| self.group.peer(rank)));
        let name = move |sender| rank.or_else(|| members.iter().position(|&it| it == sender));
        blocking(array.py(), || {
            point_to_point::recv_into(&self.sender(timeout), peer, self.key(tag), tensor, name)
        })
    }
}
