//! Where rank 0 waits, and what that means for the addresses on which ranks listen.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs, UdpSocket};
use std::sync::Arc;
use std::{fmt, io};

use tensor_transport::{Config, Node, NodeBuilder};

use super::store::Store;
use crate::{Error, JoinError, Result};

const ADDRESS_KEY: &str = "tensorverbs/rank-0";

/// Rank 0's host, by name or by address.
#[derive(Clone, Debug)]
pub(super) struct Host {
    name: String,
    literal: Option<IpAddr>,
}

impl Host {
    pub fn new(name: &str) -> Result<Self> {
        let bare = name
            .strip_prefix('[')
            .and_then(|rest| rest.strip_suffix(']'));
        let literal = match bare.unwrap_or(name) {
            name if name.eq_ignore_ascii_case("localhost") => Some(Ipv4Addr::LOCALHOST.into()),
            address => address.parse().ok().map(|ip: IpAddr| ip.to_canonical()),
        };
        let is_name = |c: char| c.is_alphanumeric() || "-_.".contains(c);
        if literal.is_none() && (name.is_empty() || !name.chars().all(is_name)) {
            return Err(Error::Setting {
                name: "MASTER_ADDR",
                value: name.into(),
                expected: "a host name or an IP address, without a port".into(),
            });
        }
        Ok(Self {
            name: name.into(),
            literal,
        })
    }

    /// A name is not resolved for this: on rank 0's host it may stand for 127.0.1.1, or for
    /// nothing, while other hosts resolve it well.
    fn bind_ip(&self) -> IpAddr {
        match self.literal {
            Some(ip) if ip.is_loopback() => ip,
            Some(IpAddr::V4(_)) => Ipv4Addr::UNSPECIFIED.into(),
            _ if has_ipv6() => Ipv6Addr::UNSPECIFIED.into(),
            _ => Ipv4Addr::UNSPECIFIED.into(),
        }
    }

    /// Where rank 0 waits, if its node is bound to `chosen`. Ranks that come by this host's name or
    /// address must find it too, as when that is on Ethernet and the node on InfiniBand.
    fn listener_ips(&self, chosen: Option<IpAddr>) -> Vec<IpAddr> {
        let default = self.bind_ip();
        let stands_for = |ip| (self.resolve(0)).is_ok_and(|all| all.contains(&(ip, 0).into()));
        match chosen {
            Some(ip) if ip.is_unspecified() && default.is_loopback() => match ip {
                IpAddr::V4(_) if default.is_ipv6() => vec![ip, default],
                _ => vec![ip],
            },
            Some(ip) if stands_for(ip) => vec![ip],
            Some(ip) if default.is_loopback() => vec![ip, default],
            _ => vec![default],
        }
    }

    pub fn resolve(&self, port: u16) -> io::Result<Vec<SocketAddr>> {
        if let Some(ip) = self.literal {
            return Ok(vec![(ip, port).into()]);
        }
        match (self.name.as_str(), port).to_socket_addrs() {
            Ok(addresses) => Ok(addresses.collect()),
            Err(_) if rustix::system::uname().nodename().to_bytes() == self.name.as_bytes() => {
                Ok(vec![(Ipv4Addr::LOCALHOST, port).into()])
            }
            Err(error) => Err(error),
        }
    }
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.literal {
            Some(IpAddr::V6(ip)) => write!(f, "[{ip}]"),
            Some(ip) => ip.fmt(f),
            None => f.write_str(&self.name),
        }
    }
}

/// How the other ranks find rank 0's listener.
#[derive(Clone, Debug)]
pub(super) enum Master {
    Known(Host, u16),
    /// Rank 0 takes a free port, and posts its address in the store.
    Posted(Option<Host>, Arc<dyn Store>),
}

impl Master {
    pub fn known(host: &str, port: u16) -> Result<Self> {
        let host = Host::new(host)?;
        if port == 0 {
            return Err(Error::Setting {
                name: "MASTER_PORT",
                value: port.to_string(),
                expected: "a number from 1 to 65535".into(),
            });
        }
        Ok(Self::Known(host, port))
    }

    /// Where ranks on rank 0's host listen.
    pub fn bind_ip(&self) -> IpAddr {
        match self {
            Self::Known(host, _) | Self::Posted(Some(host), _) => host.bind_ip(),
            Self::Posted(None, _) => Ipv4Addr::UNSPECIFIED.into(),
        }
    }

    /// Starts the nodes at which rank 0 takes the others' greetings, one for each address.
    pub fn open_listeners(&self, builder: &NodeBuilder) -> Result<Vec<Node>> {
        if let Self::Known(host, port) = self {
            let open = |ip| Ok(builder.clone().listen((ip, *port).into()).build()?);
            let ips = host.listener_ips(chosen_ip(builder)?);
            return ips.into_iter().map(open).collect();
        }
        let listener = builder.clone().default_bind(self.bind_ip()).build()?;
        self.post(&listener, builder.clone().config_mut())?;
        Ok(vec![listener])
    }

    /// Puts a listener's address in the store, if there is one.
    pub fn post(&self, listener: &Node, config: &Config) -> Result<()> {
        let (Self::Posted(host, store), Some(mut address)) = (self, listener.peer().address())
        else {
            return Ok(());
        };
        // The launcher's name for this host is better than the node's guess at its address.
        if host.is_some() && !listener.is_address_chosen() {
            address.set_ip(Ipv4Addr::UNSPECIFIED.into());
        }
        let posted = store.set(ADDRESS_KEY, config.sign(&address.to_string()).as_bytes());
        posted.map_err(|error| {
            let cause = error.to_string();
            JoinError::Store { cause }.into()
        })
    }

    /// The same for a door, whose host is not rank 0's once that has gone.
    pub fn on_another_host(&self) -> Self {
        match self {
            Self::Posted(Some(host), store) if !host.bind_ip().is_loopback() => {
                Self::Posted(None, store.clone())
            }
            other => other.clone(),
        }
    }

    /// A rank that has the roster may leave and join anew, and must not find these listeners.
    pub fn close_listeners(&self, listeners: &[Node]) {
        listeners.iter().for_each(Node::stop_listening);
        if let Self::Posted(_, store) = self
            && let Err(error) = store.set(ADDRESS_KEY, &[])
        {
            tracing::debug!(%error, "rank 0's old address stays in the store");
        }
    }

    /// The addresses to dial, and whether they come from the user or a member. Ask again before each
    /// try: a name may come up late, and a store may still hold the address of a rank 0 that was killed.
    pub fn resolve(&self, config: &Config) -> io::Result<(Vec<SocketAddr>, bool)> {
        let (host, store) = match self {
            Self::Known(host, port) => return Ok((host.resolve(*port)?, true)),
            Self::Posted(host, store) => (host, store),
        };
        let posted = store.get(ADDRESS_KEY)?.unwrap_or_default();
        let (address, is_signed) = read_posted(&posted, config)
            .ok_or_else(|| io::Error::other("it has posted no address"))?;
        let addresses = match host {
            Some(host) if address.ip().is_unspecified() => host.resolve(address.port())?,
            _ => vec![address],
        };
        Ok((addresses, is_signed))
    }
}

/// The address that the node's settings bind it to, by itself or as an interface's.
fn chosen_ip(builder: &NodeBuilder) -> Result<Option<IpAddr>> {
    let everywhere = IpAddr::from(Ipv4Addr::UNSPECIFIED);
    // A node that advertises no address of its own shows where it listens.
    let trial = builder.clone().advertise((everywhere, 0).into());
    let trial = trial.default_bind(Ipv4Addr::LOCALHOST.into());
    let trial = trial.ports(0..=0).build()?;
    Ok(match trial.peer().address().map(|address| address.ip()) {
        ip if trial.is_address_chosen() => ip,
        Some(IpAddr::V4(ip)) if !ip.is_loopback() => Some(everywhere),
        Some(IpAddr::V6(_)) => Some(Ipv6Addr::UNSPECIFIED.into()),
        _ => None,
    })
}

pub(super) fn read_posted(value: &[u8], config: &Config) -> Option<(SocketAddr, bool)> {
    let text = str::from_utf8(value).ok()?;
    let address = text.split(' ').next()?.parse().ok()?;
    Some((address, config.has_signed(text)))
}

/// Whether a socket on the IPv6 wildcard would take callers of both families.
fn has_ipv6() -> bool {
    UdpSocket::bind((Ipv6Addr::UNSPECIFIED, 0))
        .is_ok_and(|socket| rustix::net::sockopt::ipv6_v6only(&socket) == Ok(false))
}

impl fmt::Display for Master {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Known(host, port) => write!(f, "{host}:{port}"),
            Self::Posted(..) => f.write_str("the address in the store"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_literal_loopback_address_keeps_rank_0_off_the_network() {
        let bind_ip = |host| Master::known(host, 29500).unwrap().bind_ip().to_string();
        assert_eq!(bind_ip("localhost"), "127.0.0.1");
        assert_eq!(bind_ip("127.0.1.1"), "127.0.1.1");
        assert_eq!(bind_ip("[::1]"), "::1");
        assert_eq!(bind_ip("192.0.2.1"), "0.0.0.0");
    }

    #[test]
    fn rank_0_waits_at_the_bind_address_and_wherever_the_others_come() {
        for (host, bind, expected) in [
            ("localhost", "192.0.2.1", "[192.0.2.1, 127.0.0.1]"),
            ("localhost", "127.0.0.1", "[127.0.0.1]"),
            ("localhost", "0.0.0.0", "[0.0.0.0]"),
            ("::1", "0.0.0.0", "[0.0.0.0, ::1]"),
            ("192.0.2.1", "192.0.2.1", "[192.0.2.1]"),
            ("192.0.2.1", "198.51.100.1", "[0.0.0.0]"),
        ] {
            let ips = Host::new(host).unwrap().listener_ips(bind.parse().ok());
            assert_eq!(format!("{ips:?}"), expected);
        }
    }

    #[test]
    fn a_port_in_the_host_is_refused() {
        for host in ["head:29500", "127.0.0.1:1", "tcp://head", "", "two words"] {
            let message = Master::known(host, 29500).unwrap_err().to_string();
            assert!(message.starts_with("MASTER_ADDR is"), "{message}");
        }
    }
}
