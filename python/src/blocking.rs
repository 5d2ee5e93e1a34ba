//! Calls that block: they release the GIL, and Python's signal handlers can end them.

use std::cell::Cell;
use std::time::Duration;

use pyo3::exceptions::{PyException, PyValueError};
use pyo3::prelude::*;
use tensorverbs::tensor_transport::interrupt;

use crate::error::{self, Result};

thread_local! {
    /// What a signal handler raised inside the call that this thread is in.
    static RAISED: Cell<Option<PyErr>> = const { Cell::new(None) };
}

/// Python runs signal handlers on this thread alone.
pub fn is_main_thread() -> bool {
    rustix::thread::gettid() == rustix::process::getpid()
}

pub fn heed_signals() {
    interrupt::set_check(|| {
        let handle = || Python::try_attach(|py| py.check_signals().err()).flatten();
        let raised = RAISED
            .take()
            .or_else(|| is_main_thread().then(handle).flatten());
        raised.map(|raised| RAISED.set(Some(raised))).is_some()
    });
}

/// For an error from Python code that a blocking call has run, where a signal may have struck.
pub fn raise_if_signalled(py: Python<'_>, error: PyErr) {
    if !error.is_instance_of::<PyException>(py) {
        RAISED.set(Some(error));
    }
}

/// Runs `call` without the GIL.
#[inline]
pub fn blocking<T: Send, E: Into<error::Error> + Send>(
    py: Python<'_>,
    call: impl FnOnce() -> Result<T, E> + Send,
) -> Result<T> {
    let outcome = py.detach(call);
    match RAISED.take() {
        Some(raised) => Err(raised.into()),
        None => outcome.map_err(Into::into),
    }
}

/// A number of seconds, where infinity means never.
#[derive(Clone, Copy)]
pub struct Seconds(pub Duration);

impl FromPyObject<'_, '_> for Seconds {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        match object.extract::<f64>()? {
            seconds if seconds >= 0.0 => Ok(Self(
                Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX),
            )),
            other => Err(PyValueError::new_err(format!(
                "a timeout is 0 or more seconds, not {other}"
            ))),
        }
    }
}
