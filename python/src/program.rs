//! The `tensorverbs` program.

use std::ffi::OsString;
use std::io::{self, Write};

use pyo3::prelude::*;

/// Runs the program, and returns its exit status. `itself` is the command that starts it again.
#[pyfunction]
pub fn _run_program(py: Python<'_>, arguments: Vec<OsString>, itself: Vec<OsString>) -> u8 {
    py.detach(|| {
        let status = tensorverbs::cli::run(arguments, Some(&itself));
        // Only a Rust `main` has this done for it. If it fails there is nobody to tell.
        let _ = io::stdout().flush();
        status
    })
}
