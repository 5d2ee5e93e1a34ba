//! Where rank 0 waits, and what that means for the addresses on which ranks listen.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs, UdpSocket};
use std::{fmt, io};

use crate::{Error, Result};

/// Rank 0's host, by name or by address, and its port.
#[derive(Clone, Debug)]
pub(super) struct Master {
    host: String,
    literal: Option<IpAddr>,
    port: u16,
}

impl Master {
    pub fn new(host: &str, port: u16) -> Result<Self> {
        let bare = host
            .strip_prefix('[')
            .and_then(|rest| rest.strip_suffix(']'));
        let literal = match bare.unwrap_or(host) {
            name if name.eq_ignore_ascii_case("localhost") => Some(Ipv4Addr::LOCALHOST.into()),
            address => address.parse().ok().map(|ip: IpAddr| ip.to_canonical()),
        };
        let is_name = |c: char| c.is_alphanumeric() || "-_.".contains(c);
        if literal.is_none() && (host.is_empty() || !host.chars().all(is_name)) {
            return Err(Error::Setting {
                name: "MASTER_ADDR",
                value: host.into(),
                expected: "a host name or an IP address, without a port".into(),
            });
        }
        if port == 0 {
            return Err(Error::Setting {
                name: "MASTER_PORT",
                value: port.to_string(),
                expected: "a number from 1 to 65535".into(),
            });
        }
        Ok(Self {
            host: host.into(),
            literal,
            port,
        })
    }

    /// Where ranks on rank 0's host listen. A name is never resolved for this: there it may stand
    /// for 127.0.1.1, or for nothing, while other hosts resolve it well.
    pub fn bind_ip(&self) -> IpAddr {
        match self.literal {
            Some(ip) if ip.is_loopback() => ip,
            Some(IpAddr::V4(_)) => Ipv4Addr::UNSPECIFIED.into(),
            _ if has_ipv6() => Ipv6Addr::UNSPECIFIED.into(),
            _ => Ipv4Addr::UNSPECIFIED.into(),
        }
    }

    pub fn bind_address(&self) -> SocketAddr {
        (self.bind_ip(), self.port).into()
    }

    /// The addresses to dial. Ask again before each try: a name may come up late.
    pub fn resolve(&self) -> io::Result<Vec<SocketAddr>> {
        if let Some(ip) = self.literal {
            return Ok(vec![(ip, self.port).into()]);
        }
        match (self.host.as_str(), self.port).to_socket_addrs() {
            Ok(addresses) => Ok(addresses.collect()),
            Err(_) if rustix::system::uname().nodename().to_bytes() == self.host.as_bytes() => {
                Ok(vec![(Ipv4Addr::LOCALHOST, self.port).into()])
            }
            Err(error) => Err(error),
        }
    }
}

/// Whether a socket on the IPv6 wildcard would take callers of both families.
fn has_ipv6() -> bool {
    UdpSocket::bind((Ipv6Addr::UNSPECIFIED, 0))
        .is_ok_and(|socket| rustix::net::sockopt::ipv6_v6only(&socket) == Ok(false))
}

impl fmt::Display for Master {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.literal {
            Some(ip) => SocketAddr::new(ip, self.port).fmt(f),
            None => write!(f, "{}:{}", self.host, self.port),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_literal_loopback_address_keeps_rank_0_off_the_network() {
        let bind_ip = |host| Master::new(host, 29500).unwrap().bind_ip().to_string();
        assert_eq!(bind_ip("localhost"), "127.0.0.1");
        assert_eq!(bind_ip("127.0.1.1"), "127.0.1.1");
        assert_eq!(bind_ip("[::1]"), "::1");
        assert_eq!(bind_ip("192.0.2.1"), "0.0.0.0");
    }

    #[test]
    fn a_port_in_the_host_is_refused() {
        for host in ["head:29500", "127.0.0.1:1", "tcp://head", "", "two words"] {
            let message = Master::new(host, 29500).unwrap_err().to_string();
            assert!(message.starts_with("MASTER_ADDR is"), "{message}");
        }
    }
}
