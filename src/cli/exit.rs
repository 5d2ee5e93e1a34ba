//! The exit status: 0, 1 for a failure, and 2 for wrong usage.

use std::io::{self, Write};

use crate::Error;
use crate::cm_endpoint::Error as ConnectionError;
use crate::tensor_transport::{self, ErrorKind};

/// Arguments that parse, but make no sense together.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Usage(pub String);

/// Prints a command's error, if it has one.
pub fn report(outcome: anyhow::Result<()>) -> u8 {
    let Err(error) = outcome else {
        return 0;
    };
    say(format!("{error:#}"));
    if let Some(status) = error.downcast_ref().and_then(Error::status) {
        status.to_string().lines().for_each(say);
    }
    if is_wrong_usage(&error) { 2 } else { 1 }
}

/// Prints one line on the standard error.
pub fn say(message: impl AsRef<str>) {
    // Parsers quote what they could not read in a file.
    let message = message.as_ref().replace(char::is_control, " ");
    // One write, so that ranks do not mix their lines. If it fails there is nobody to tell.
    let _ = io::stderr().write_all(format!("tensorverbs: {message}\n").as_bytes());
}

fn is_wrong_usage(error: &anyhow::Error) -> bool {
    let is_setting = |error: &tensor_transport::Error| {
        matches!(
            error.kind(),
            ErrorKind::Connection(ConnectionError::Setting { .. })
        )
    };
    match error.downcast_ref() {
        Some(Error::Unset { .. } | Error::Setting { .. }) => true,
        Some(Error::Transport(error)) => is_setting(error),
        _ => error.is::<Usage>() || error.downcast_ref().is_some_and(is_setting),
    }
}
