//! A Python function as the work of a retried call.

use pyo3::exceptions::PyException;
use pyo3::prelude::*;
use tensorverbs::{TransportError, TransportErrorKind};

use crate::blocking::blocking;
use crate::error::{Cause, Error, Result};
use crate::group::Group;

pub fn call(py: Python<'_>, first: &Group, function: &Py<PyAny>) -> Result<Py<PyAny>> {
    blocking(py, || {
        // What the last run raised, and the library's error behind it.
        let mut raised = None;
        let outcome = first.group.retrying(|group| {
            Python::attach(|py| {
                raised = None;
                let run = function.call1(py, (first.related(py, group.clone()),));
                run.map_err(|exception| {
                    let cause = Cause::of(py, &exception);
                    // The other ranks do not stop with this one, and it must not wait for them.
                    if !exception.is_instance_of::<PyException>(py) {
                        py.detach(|| group.abort("a rank was interrupted"));
                    }
                    raised = Some((exception, cause.clone()));
                    cause.unwrap_or_else(no_loss)
                })
            })
        });
        outcome.map_err(|error| match raised {
            Some((exception, None)) => Error::from(exception),
            Some((exception, Some(cause))) if cause.to_string() == error.to_string() => {
                exception.into()
            }
            _ => error.into(),
        })
    })
}

/// Stands for the program's own exception, which another run would not cure.
fn no_loss() -> tensorverbs::Error {
    TransportError::from(TransportErrorKind::Cancelled).into()
}
