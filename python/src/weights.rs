//! Weights between jobs. `_weights.py` finds the ranks, and turns state dicts into boxes.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};
use pyo3::prelude::*;
use tensorverbs::weights::{
    Selection, Shard, Targets, WeightPublisher, WeightSet, WeightSubscriber,
};

use crate::array::{Array, Shape};
use crate::blocking::{Seconds, blocking};
use crate::error::{Error, Result};
use crate::exit::{self, Linger};
use crate::node::{Address, Node, Peer};

type Indices = Vec<usize>;
/// The shape of a whole tensor, or of a box, and the box's offset.
type Place = Option<(Indices, Indices)>;
type Metadata = BTreeMap<String, String>;

/// Holds a publisher or a subscriber until it is closed. Dropping either one waits for its peers.
struct Slot<T>(Mutex<Option<T>>);

impl<T> Slot<T> {
    /// It never waits, since the holder may be a call that a signal handler has interrupted.
    fn lock(&self) -> Result<MutexGuard<'_, Option<T>>> {
        (self.0.try_lock()).ok_or_else(|| Error::argument("another call on it has not returned"))
    }

    fn open(&self) -> Result<MappedMutexGuard<'_, T>> {
        MutexGuard::try_map(self.lock()?, Option::as_mut)
            .map_err(|_| Error::Own("AbortedError", "it has been closed".into()))
    }

    fn close(&self) -> Result<()> {
        self.lock().map(|mut it| *it = None)
    }
}

impl<T: Send + 'static> Linger for Slot<T> {
    /// One that a daemon thread is blocked in ends with the process.
    fn linger(&self) {
        drop(self.close());
    }
}

/// The array's own error does not say which of hundreds it is.
fn array_of(name: &str, object: &Bound<'_, PyAny>) -> Result<Array> {
    Array::of(object, Shape::Kept).map_err(|error| match error {
        Error::Own(class, message) => Error::Own(class, format!("{name:?}: {message}")),
        other => {
            let (error, note) = (PyErr::from(other), format!("The tensor is {name:?}."));
            let noted = error.value(object.py()).call_method1("add_note", (note,));
            noted.err().unwrap_or(error).into()
        }
    })
}

#[pyclass(frozen, module = "tensorverbs")]
pub struct Publisher(Arc<Slot<WeightPublisher>>);

#[pymethods]
impl Publisher {
    #[new]
    fn new(
        py: Python<'_>,
        node: &Node,
        name: &str,
        leader: Peer,
        rank: usize,
        size: usize,
    ) -> Result<Self> {
        let make = || WeightPublisher::of_rank(&node.0, name, leader.0, rank, size);
        let slot = Slot(Mutex::new(Some(blocking(py, make)?)));
        Ok(Self(exit::watched(py, slot)))
    }

    fn publish(
        &self,
        py: Python<'_>,
        shards: Vec<(String, Bound<'_, PyAny>, Place)>,
        metadata: Metadata,
    ) -> Result<u64> {
        let mut tensors = Vec::new();
        for (name, array, whole) in shards {
            tensors.push((array_of(&name, &array)?.into_input()?, name, whole));
        }
        blocking(py, || -> Result<_> {
            let shards = tensors.iter().map(|(tensor, name, whole)| match whole {
                Some((whole, offset)) => Shard::new(name, tensor).of_whole(whole, offset),
                None => Shard::new(name, tensor),
            });
            let add = |set, (name, value)| WeightSet::metadata(set, name, value);
            let weights = metadata.into_iter().fold(shards.collect(), add);
            Ok(self.0.open()?.publish(&weights)?)
        })
    }

    fn wait_for_readers(&self, py: Python<'_>, count: usize, timeout: Seconds) -> Result<usize> {
        blocking(py, || -> Result<_> {
            Ok(self.0.open()?.wait_for_readers(count, timeout.0)?)
        })
    }

    fn close(&self, py: Python<'_>) -> Result<()> {
        blocking(py, || self.0.close())
    }
}

/// A published name, the box to take from it, and the box of an array that gets it.
struct Wanted {
    name: String,
    source: Place,
    target: Place,
}

impl Wanted {
    fn into_selection(self) -> Selection {
        let mut selection = Selection::new(self.name);
        if let Some((whole, offset)) = self.source {
            selection = selection.of_whole(whole, offset);
        }
        match self.target {
            Some((shape, offset)) => selection.into_box(shape, offset),
            None => selection,
        }
    }
}

/// Makes one target of arrays that are the same memory, so that no two targets alias. Of tied names
/// it keeps the first.
fn merged(each: Vec<(Array, Wanted)>) -> Result<Vec<(Array, Vec<Wanted>)>> {
    let (mut targets, mut by_start) = (Vec::<(Array, Vec<Wanted>)>::new(), BTreeMap::new());
    for (array, wanted) in each {
        let addresses = array.addresses();
        let before = by_start.range(..addresses.end).next_back();
        let known = before.map(|(_, &index)| index);
        let Some(index) = known.filter(|&it: &usize| targets[it].0.overlaps(&array)) else {
            by_start.extend((!addresses.is_empty()).then_some((addresses.start, targets.len())));
            targets.push((array, vec![wanted]));
            continue;
        };
        let (first, others) = &mut targets[index];
        if first.addresses() != addresses || first.layout != array.layout {
            return Err(Error::layout(format!(
                "the targets of {:?} and {:?} share memory, but are not boxes of one array",
                others[0].name, wanted.name
            )));
        }
        let is_tied = |it: &Wanted| (&it.source, &it.target) == (&wanted.source, &wanted.target);
        if !others.iter().any(is_tied) {
            others.push(wanted);
        }
    }
    Ok(targets)
}

#[pyclass(frozen, module = "tensorverbs")]
pub struct Subscriber {
    slot: Arc<Slot<WeightSubscriber>>,
    /// A copy of the subscriber's, for other threads to read during an update.
    number: Mutex<Option<u64>>,
}

#[pymethods]
impl Subscriber {
    #[new]
    fn new(
        py: Python<'_>,
        node: &Node,
        name: &str,
        address: Address,
        job: Option<(String, usize, usize)>,
        relay: Option<bool>,
    ) -> Result<Self> {
        let mut subscriber = blocking(py, || WeightSubscriber::new(&node.0, address.text(), name))?;
        if let Some((job, rank, size)) = job {
            subscriber = subscriber.in_job(job, rank, size)?;
        }
        if let Some(relays) = relay {
            subscriber = subscriber.relay(relays);
        }
        Ok(Self {
            slot: exit::watched(py, Slot(Mutex::new(Some(subscriber)))),
            number: Mutex::new(None),
        })
    }

    #[getter]
    fn number(&self) -> Option<u64> {
        *self.number.lock()
    }

    /// The result is the new version's metadata, if one has come.
    fn update(
        &self,
        py: Python<'_>,
        wanted: Vec<(String, Bound<'_, PyAny>, Place, Place)>,
        timeout: Seconds,
    ) -> Result<Option<Metadata>> {
        let mut each = Vec::new();
        for (name, array, source, target) in wanted {
            let array = array_of(&name, &array)?;
            let wanted = Wanted {
                name,
                source,
                target,
            };
            each.push((array, wanted));
        }
        let mut tensors = Vec::new();
        for (array, wanted) in merged(each)? {
            tensors.push((array.into_tensor()?, wanted));
        }
        blocking(py, || -> Result<_> {
            let mut targets = Targets::new();
            for (tensor, wanted) in &mut tensors {
                targets = targets.fill(tensor, wanted.drain(..).map(Wanted::into_selection));
            }
            let mut subscriber = self.slot.open()?;
            let outcome = subscriber.update_within(&mut targets, timeout.0);
            *self.number.lock() = subscriber.version();
            Ok(outcome?.map(|update| update.metadata))
        })
    }

    fn close(&self, py: Python<'_>) -> Result<()> {
        blocking(py, || self.slot.close())
    }
}
