//! Joining a job, with one node for all the groups of a process.

use std::io;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use pyo3::prelude::*;
use pyo3::types::PyBytes;
use tensorverbs::{GroupBuilder, Node};

use crate::blocking::{Seconds, blocking};
use crate::door::{Door, Gate};
use crate::error::{Error, Result};
use crate::group::Group;

/// With the id of the process that made it. It lasts as long as a group does.
static NODE: Mutex<(u32, Weak<Node>)> = Mutex::new((0, Weak::new()));

/// A job knows its ranks by their nodes, so a process that joins it again needs a new one.
static HAS_JOINED_AS_ELASTIC: AtomicBool = AtomicBool::new(false);

pub fn node_of_process() -> Option<Arc<Node>> {
    let (process, node) = NODE.lock().clone();
    (process == std::process::id()).then(|| node.upgrade())?
}

/// Any object with `set(key, value)`, and with `get(key)`, which gives `None` for a missing key.
struct Store(Py<PyAny>, Arc<Gate>);

impl Store {
    fn ask<T>(&self, ask: impl FnOnce(&Bound<'_, PyAny>) -> PyResult<T>) -> io::Result<T> {
        let attached = |py: Python<'_>| {
            ask(self.0.bind(py)).map_err(|error| {
                let cause = io::Error::other(error.to_string());
                crate::blocking::raise_if_signalled(py, error);
                cause
            })
        };
        self.1.pass(|| Python::attach(attached))
    }
}

impl tensorverbs::Store for Store {
    fn set(&self, key: &str, value: &[u8]) -> io::Result<()> {
        self.ask(|store| {
            store
                .call_method1("set", (key, PyBytes::new(store.py(), value)))
                .map(drop)
        })
    }

    fn get(&self, key: &str) -> io::Result<Option<Vec<u8>>> {
        self.ask(|store| store.call_method1("get", (key,))?.extract())
    }
}

/// Joins a job, and returns this process's `Group` once every rank has come.
///
/// Torch's default group, or else the launcher's variables, give the rank, the size and the way to
/// rank 0. Without either, give
/// `rank` and `size`, and either `master`, a host and a port, or a `store` with `set` and `get`.
/// `timeout` is in seconds, and stands in for `TENSORVERBS_TIMEOUT`.
///
/// With `elastic=True` on every rank, processes may join while the job runs. The call then returns
/// once the ranks `grow` their group.
#[pyfunction]
#[pyo3(signature = (*, rank=None, size=None, master=None, store=None, timeout=None, elastic=false))]
pub fn join(
    py: Python<'_>,
    rank: Option<usize>,
    size: Option<usize>,
    master: Option<(String, u16)>,
    store: Option<Py<PyAny>>,
    timeout: Option<Seconds>,
    elastic: bool,
) -> Result<Group> {
    let is_unplaced = rank.is_none() && size.is_none() && master.is_none() && store.is_none();
    let ask_torch = || {
        py.import("tensorverbs._autoload")?
            .call_method0("torchs_job")?
            .extract()
    };
    let (rank, size, store) = match is_unplaced.then(ask_torch).transpose()?.flatten() {
        Some((rank, size, store)) => (Some(rank), Some(size), Some(store)),
        None => (rank, size, store),
    };
    crate::log::start(py)?;
    let mut builder = match (rank, size) {
        (Some(rank), Some(size)) => tensorverbs::Group::builder(rank, size),
        (None, None) => GroupBuilder::from_env()?,
        _ => {
            return Err(Error::argument(
                "give both the rank and the size, or neither",
            ));
        }
    };
    if let Some((host, port)) = master {
        builder = builder.master(host, port);
    }
    let gate = Arc::<Gate>::default();
    if let Some(store) = store {
        builder = builder.store(Store(store, gate.clone()));
    }
    let may_be_known = elastic && HAS_JOINED_AS_ELASTIC.swap(true, Relaxed);
    let node = node_of_process().filter(|_| !may_be_known);
    if let Some(node) = &node {
        builder = builder.over(node);
    }
    if let Some(Seconds(timeout)) = timeout {
        builder = builder.timeout(timeout);
    }
    // A signal may fail the call after the join, and the door must then be shut too.
    let (door, group) = blocking(py, || -> Result<_> {
        let group = builder.elastic(elastic).join()?;
        let door = elastic.then(|| Python::attach(|py| Door::new(py, &group, gate)));
        Ok((door, group))
    })?;
    let node = node.unwrap_or_else(|| crate::exit::watched(py, group.transport().clone()));
    *NODE.lock() = (std::process::id(), Arc::downgrade(&node));
    Ok(Group::new(py, group, node, door))
}
