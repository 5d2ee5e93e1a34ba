//! Reading the values of options as people type them.

use std::ffi::OsStr;
use std::net::SocketAddr;

use bytesize::ByteSize;
use clap::builder::{
    EnumValueParser, PossibleValue, PossibleValuesParser, RangedU64ValueParser, TypedValueParser,
};
use clap::{Arg, Command, ValueEnum};

use crate::LinkChoice;
use crate::cm_endpoint::environment::address_in;

/// A parser that is given the [`tidy`] form of a value.
#[derive(Clone)]
struct Tidied<P>(P);

impl<P: TypedValueParser> TypedValueParser for Tidied<P> {
    type Value = P::Value;

    fn parse_ref(
        &self,
        command: &Command,
        arg: Option<&Arg>,
        value: &OsStr,
    ) -> Result<P::Value, clap::Error> {
        self.0.parse_ref(command, arg, tidy(value).as_ref())
    }

    fn possible_values(&self) -> Option<Box<dyn Iterator<Item = PossibleValue> + '_>> {
        self.0.possible_values()
    }
}

/// A name or a number in lower case, with hyphens for underscores and no space around it.
pub fn tidy(word: &OsStr) -> String {
    word.to_string_lossy()
        .trim()
        .to_lowercase()
        .replace('_', "-")
}

pub fn name_of<T: ValueEnum + Send + Sync + 'static>() -> impl TypedValueParser<Value = T> {
    Tidied(EnumValueParser::new())
}

pub fn link() -> impl TypedValueParser<Value = LinkChoice> {
    Tidied(PossibleValuesParser::new(["auto", "rdma", "shm", "tcp"])).try_map(|text| text.parse())
}

pub fn count_up_to(most: u64) -> impl TypedValueParser<Value = usize> {
    Tidied(RangedU64ValueParser::from(1..=most))
}

/// As with memory everywhere, `1M`, `1 mb` and `1MiB` are all 2^20 bytes.
pub fn size(text: &str) -> Result<usize, &'static str> {
    let text = text.trim().to_ascii_lowercase();
    // A list splits 64,000 into sizes that are both valid.
    if let [b'0', b'0'..=b'9', ..] = text.as_bytes() {
        return Err("commas separate sizes, so write a number without them, such as 64000");
    }
    let stem = (text.strip_suffix('b')).unwrap_or(&text);
    let binary = match stem.ends_with(['k', 'm', 'g', 't', 'p', 'e']) {
        true => format!("{stem}ib"),
        false => text,
    };
    let bytes: ByteSize = (binary.parse())
        .map_err(|_| "write a number of bytes, or one with a unit, such as 64KiB or 16MiB")?;
    let bytes = isize::try_from(bytes.as_u64()).map_err(|_| "no memory is that large")?;
    Ok(bytes as usize)
}

/// An address to dial. The name is resolved later, since failing in that is not wrong usage.
pub fn host_and_port(text: &str) -> Result<String, &'static str> {
    let (host, port) = text.rsplit_once(':').unwrap_or_default();
    match (host.trim(), port.trim().parse::<u16>()) {
        (host, Ok(port)) if !host.is_empty() && !host.contains('/') => Ok(format!("{host}:{port}")),
        _ => Err("write a host and a port, such as node1:29700 or 0.0.0.0:29700"),
    }
}

pub fn address_to_listen_on(text: &str) -> Result<SocketAddr, String> {
    let text = host_and_port(text)?;
    // Without its brackets, an IPv6 address takes the port for its own last part.
    if text.parse::<std::net::Ipv6Addr>().is_ok() {
        return Err("put an IPv6 address in brackets before its port, as in [::]:29700".into());
    }
    address_in(&text).map_err(|error| error.to_string())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_unit_is_a_power_of_1024() {
        for text in [
            "1MiB",
            "1 mb",
            "1M",
            " 1mib\r",
            "1Mi",
            "1024 kB",
            "1048576",
            "1048576 B",
        ] {
            assert_eq!(size(text), Ok(1 << 20), "{text}");
        }
        assert_eq!((size("0.5G"), size("0")), (Ok(1 << 29), Ok(0)));
        for text in [
            "", "M", "-4", "1e6", "1Mbit", "1 000", "1MBB", "000", "096", "8EiB",
        ] {
            assert!(size(text).is_err(), "{text}");
        }
    }

    #[test]
    fn an_address_needs_a_host_and_a_port() {
        for (text, address) in [(" LocalHost : 7\r", "127.0.0.1:7"), ("[::1]:7", "[::1]:7")] {
            assert_eq!(address_to_listen_on(text).unwrap().to_string(), address);
        }
        for text in [
            "7",
            ":7",
            "localhost",
            "localhost:65536",
            "tcp://localhost:7",
            "::1:7",
        ] {
            assert!(
                address_to_listen_on(text).unwrap_err().contains("port"),
                "{text}"
            );
        }
    }
}
