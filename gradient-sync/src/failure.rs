//! An error that gives the caller's tensors back.

use std::fmt;
use std::ops::Deref;

use tensor_transport::Tensor;

use crate::Error;

/// An [`Error`] from a call that took tensors by value, with those tensors. `?` turns it into the
/// error.
///
/// The tensors are missing only if a peer may still write to them. The node frees them once that
/// peer lets go.
pub struct Failure {
    error: Error,
    tensors: Vec<Tensor>,
}

impl Failure {
    pub(crate) fn new(error: Error, tensors: impl IntoIterator<Item = Tensor>) -> Self {
        Self {
            error,
            tensors: tensors.into_iter().collect(),
        }
    }

    /// What went wrong.
    pub fn error(&self) -> &Error {
        &self.error
    }

    /// The tensor that the call was given.
    pub fn into_tensor(self) -> Option<Tensor> {
        self.tensors.into_iter().next()
    }

    /// The tensors of a call that was given several, in the order of its arguments.
    pub fn into_tensors(self) -> Vec<Tensor> {
        self.tensors
    }
}

impl Deref for Failure {
    type Target = Error;

    fn deref(&self) -> &Error {
        &self.error
    }
}

impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        failure.error
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.error, f)
    }
}

impl fmt::Debug for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&self.error, f)
    }
}

impl std::error::Error for Failure {}
