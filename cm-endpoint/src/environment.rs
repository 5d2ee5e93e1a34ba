//! Reading settings from environment variables, as people type them.

use std::time::Duration;

use crate::{Error, Result};

/// The variable's value without surrounding space. An empty variable counts as unset.
pub fn variable(name: &str) -> Option<String> {
    let value = std::env::var_os(name)?;
    Some(value.to_string_lossy().trim().to_owned()).filter(|value| !value.is_empty())
}

/// The variable's value as `parse` reads it, or `None` if it is unset.
///
/// # Errors
/// [`Error::Setting`], which says what was `expected`, if `parse` refuses the value.
pub fn parsed<T>(
    name: &'static str,
    expected: &str,
    parse: impl FnOnce(&str) -> Option<T>,
) -> Result<Option<T>> {
    let Some(value) = variable(name) else {
        return Ok(None);
    };
    match parse(&value) {
        None => Err(Error::Setting {
            name,
            value,
            expected: expected.into(),
        }),
        some => Ok(some),
    }
}

/// A variable that holds a positive number of seconds.
///
/// # Errors
/// [`Error::Setting`] if it holds anything else.
pub fn seconds(name: &'static str) -> Result<Option<Duration>> {
    parsed(name, "a positive number of seconds", seconds_in)
}

pub(crate) fn seconds_in(text: &str) -> Option<Duration> {
    Duration::try_from_secs_f64(text.parse().ok()?)
        .ok()
        .filter(|time| !time.is_zero())
}

/// A variable that is on or off, in any of the usual spellings.
///
/// # Errors
/// [`Error::Setting`] if it holds anything else.
pub fn switch(name: &'static str) -> Result<Option<bool>> {
    parsed(name, "on or off", |text| {
        match text.to_ascii_lowercase().as_str() {
            "1" | "on" | "true" | "yes" => Some(true),
            "0" | "off" | "false" | "no" => Some(false),
            _ => None,
        }
    })
}

/// A variable that holds a whole number, in decimal or with `0x`.
pub(crate) fn number<T: TryFrom<u64>>(name: &'static str, max: u64) -> Result<Option<T>> {
    parsed(name, &format!("a number from 0 to {max}"), |text| {
        number_in(text, max)
    })
}

pub(crate) fn number_in<T: TryFrom<u64>>(text: &str, max: u64) -> Option<T> {
    let number = match text.to_ascii_lowercase().strip_prefix("0x") {
        Some(hex) => u64::from_str_radix(hex, 16).ok()?,
        None => text.parse().ok()?,
    };
    T::try_from(number).ok().filter(|_| number <= max)
}
