//! What the ranks of a job are doing.

use std::path::PathBuf;

use pyo3::prelude::*;
use tensorverbs::status::{self as library, ANSWER_TIMEOUT};

use crate::blocking::blocking;
use crate::error::Result;

/// A report on one group. It prints as a table of the ranks, and then who is late, frozen or dead.
#[pyclass(frozen, module = "tensorverbs")]
pub struct Status(pub tensorverbs::Status);

#[pymethods]
impl Status {
    /// The report as plain data, with the fields of a group in `tensorverbs status --json`.
    pub fn to_dict<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        let text = serde_json::to_string(&self.0).expect("a report always serializes");
        py.import("json")?.call_method1("loads", (text,))
    }

    /// Writes each rank's latest calls to a file, as a trace that Perfetto opens.
    fn write_trace(&self, py: Python<'_>, path: PathBuf) -> PyResult<()> {
        let text = py.detach(|| library::trace(std::slice::from_ref(&self.0)));
        let path = py.import("pathlib")?.call_method1("Path", (path,))?;
        path.call_method1("write_text", (text, "utf-8")).map(drop)
    }

    fn __repr__(&self) -> String {
        self.0.to_string()
    }
}

/// A `Status` for each group that this process is in, oldest first, and with those behind PyTorch's
/// process groups and the sharded optimizers. Any thread may call it, also while another is stuck.
#[pyfunction]
pub fn status(py: Python<'_>) -> Result<Vec<Status>> {
    let Some(node) = crate::join::node_of_process() else {
        return Ok(Vec::new());
    };
    let groups = blocking(py, || node.status(ANSWER_TIMEOUT))?;
    Ok(groups.into_iter().map(Status).collect())
}
