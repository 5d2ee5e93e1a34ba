//! Reading settings from environment variables, as people type them.
//!
//! The first read warns, through `tracing`, of each [misspelt](unknown) `TENSORVERBS_` variable.

mod job;
mod lineage;
mod names;

use std::io;
use std::net::{IpAddr, SocketAddr, ToSocketAddrs};
use std::time::Duration;

pub use self::job::launchers_job_id;
pub use self::lineage::{age, youngest_first};
pub use self::names::{NAMES, Unknown, unknown};
use crate::{Error, Result};

/// The variable's value without surrounding space. An empty variable counts as unset.
pub fn variable(name: &str) -> Option<String> {
    names::warn_once();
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

/// The address of a host, given by name or by number, with port 0 unless the text has one. Of a
/// name's addresses, it is the first of IPv4.
///
/// # Errors
/// If the name cannot be resolved.
pub fn address_in(text: &str) -> io::Result<SocketAddr> {
    let bare = text.strip_prefix('[').and_then(|it| it.strip_suffix(']'));
    let addresses = match bare.unwrap_or(text).parse::<IpAddr>() {
        Ok(ip) => return Ok((ip, 0).into()),
        Err(_) if text.contains(':') => text.to_socket_addrs()?,
        Err(_) => (text, 0).to_socket_addrs()?,
    };
    (addresses.min_by_key(SocketAddr::is_ipv6)).ok_or_else(|| io::Error::other("it has no address"))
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_host_is_a_name_or_a_number_with_or_without_a_port() {
        for (text, address) in [
            ("192.0.2.7", "192.0.2.7:0"),
            ("192.0.2.7:9", "192.0.2.7:9"),
            ("2001:db8::7", "[2001:db8::7]:0"),
            ("[2001:DB8::7]", "[2001:db8::7]:0"),
            ("[2001:db8::7]:9", "[2001:db8::7]:9"),
            ("localhost", "127.0.0.1:0"),
            ("LocalHost:9", "127.0.0.1:9"),
        ] {
            assert_eq!(address_in(text).unwrap().to_string(), address);
        }
        assert!(address_in("localhost:http").is_err());
    }
}
