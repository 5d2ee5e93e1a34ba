//! Work that nobody has waited for, when the interpreter exits. It may never drop the handles.

use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use pyo3::prelude::*;
use tensorverbs::{Group, Node};

use crate::array::owner;
use crate::blocking::blocking;
use crate::error::{Error, Result};

pub trait Linger: Send + Sync + 'static {
    fn linger(&self);

    /// Comes first if the program ends with an exception, for work that would wait long in vain.
    fn give_up(&self) {}
}

impl Linger for Group {
    fn linger(&self) {
        self.linger();
    }
}

impl Linger for Node {
    fn linger(&self) {
        self.linger();
    }
}

/// Only a thread with the GIL locks it, so a fork never finds it locked.
static LIVE: Mutex<Vec<Weak<dyn Linger>>> = Mutex::new(Vec::new());

/// Has the exit wait for the work of `handle`, if that still exists then.
pub fn watched<T: Linger>(_: Python<'_>, handle: T) -> Arc<T> {
    let (handle, mut live) = (Arc::new(handle), LIVE.lock());
    live.retain(|it| it.strong_count() > 0);
    live.push(Arc::downgrade(&handle) as Weak<dyn Linger>);
    handle
}

#[pyfunction]
fn linger(py: Python<'_>) -> Result<()> {
    owner::stop(py);
    let live = std::mem::take(&mut *LIVE.lock());
    let has_crashed = py.import("sys")?.hasattr("last_value")?;
    blocking(py, || {
        (live
            .iter()
            .filter(|_| has_crashed)
            .filter_map(Weak::upgrade))
        .for_each(|it| it.give_up());
        (live.iter().filter_map(Weak::upgrade)).for_each(|it| it.linger());
        Ok::<_, Error>(())
    })
}

#[pyfunction]
fn forget() {
    LIVE.lock().clear();
    owner::forget();
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    let py = module.py();
    (py.import("atexit")?).call_method1("register", (wrap_pyfunction!(linger, py)?,))?;
    let hooks = pyo3::types::PyDict::new(py);
    hooks.set_item("after_in_child", wrap_pyfunction!(forget, py)?)?;
    (py.import("os")?).call_method("register_at_fork", (), Some(&hooks))?;
    Ok(())
}
