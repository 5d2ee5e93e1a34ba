//! Running a collective under its communicator's watch, and what its failure does to the group.

use std::future::poll_fn;
use std::pin::Pin;
use std::time::Duration;

use tensor_transport::ErrorKind;
use tensor_transport::communicator::Communicator;

use crate::collective::Call;
use crate::{Error, Result};

/// Numbers the calls from here on, and has `tensorverbs status` show them.
pub(super) fn show(communicator: &Communicator, name: impl Into<String>) {
    communicator.start_numbering();
    communicator.show_as(name, |label| Call::from_words(label).to_string());
}

/// The work comes pinned, because each layer that took it by value would copy its kilobytes.
pub(crate) fn supervise<T>(
    communicator: &Communicator,
    call: Call,
    work: Pin<&mut impl Future<Output = Result<T>>>,
) -> impl Future<Output = Result<T>> {
    supervise_until(communicator, call, Some(communicator.timeout()), work)
}

pub(crate) async fn supervise_until<T>(
    communicator: &Communicator,
    call: Call,
    timeout: Option<Duration>,
    mut work: Pin<&mut impl Future<Output = Result<T>>>,
) -> Result<T> {
    let sorted = poll_fn(|context| work.as_mut().poll(context).map(sort));
    communicator.label_next_call(call.to_words(false));
    let outcome = communicator
        .supervise(call.name(), &call, timeout, sorted)
        .await?;
    outcome.inspect_err(|error| communicator.seal(&error.to_string()))
}

/// The outer error is one that the other ranks must be told of.
fn sort<T>(outcome: Result<T>) -> tensor_transport::Result<Result<T>> {
    match outcome {
        Err(Error::Transport(error)) => Err(error),
        Err(error @ Error::Garbled { .. }) => {
            Err(ErrorKind::Aborted(error.to_string().into()).into())
        }
        // Every rank reaches this outcome by itself, and must not be interrupted before.
        outcome => Ok(outcome),
    }
}
