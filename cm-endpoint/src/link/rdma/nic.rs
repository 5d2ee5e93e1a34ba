//! The RDMA ports that an endpoint may use.

use std::fmt;
use std::time::Duration;

use verbs_core::{
    AccessFlags, ConnectParams, Context, Device, DeviceAttributes, Gid, LinkLayer, PortState,
    ProtectionDomain, QueuePair, QueuePairAddress, TransportType,
};

use super::Address;
use super::pairing::{PortInfo, best_gid};
use super::window::SPARE_RECEIVES;
use crate::RdmaConfig;

const WINDOW: u32 = 32;
/// Half of these hold what 400 Gb/s carries in 10 µs, in pieces of 2 KiB.
const SEND_DEPTH: u32 = 512;

/// Why a port or a rail cannot be used. It ends up in a log line or a link's reason.
pub(crate) type RailError = Box<dyn std::error::Error + Send + Sync>;

/// Every allowed port, up or not: one that is down now may come back.
pub(crate) struct Nics(pub(super) Vec<NicPort>);

impl Nics {
    pub fn open(config: &RdmaConfig) -> Result<Self, String> {
        check_spare_descriptors()?;
        let devices = verbs_core::devices().map_err(|error| error.to_string())?;
        let (mut nics, mut problems) = (Vec::new(), Vec::new());
        for wanted in &config.nics {
            if !devices.iter().any(|device| is_about(wanted, device.name())) {
                let names: Vec<_> = devices.iter().map(Device::name).collect();
                let why = format!("TENSORVERBS_NICS names {wanted:?}, but this host has {names:?}");
                return Err(why);
            }
        }
        for device in &devices {
            match NicPort::open_ports(device, config) {
                Ok(ports) => nics.extend(ports),
                Err(error) => problems.push(format!("{}: {error}", device.name())),
            }
        }
        match (nics.is_empty(), problems.is_empty()) {
            (true, true) => Err("no port matches TENSORVERBS_NICS and TENSORVERBS_NIC_PORT".into()),
            (true, false) => Err(problems.join(", ")),
            (false, _) => {
                for problem in problems {
                    tracing::warn!(problem, "not using a NIC");
                }
                Ok(Self(nics))
            }
        }
    }

    /// The ports that work now, of which there is at least one.
    pub(super) fn active_ports(&self) -> Result<Vec<(NicPort, PortInfo)>, String> {
        let (mut ports, mut problems) = (Vec::new(), Vec::new());
        for nic in &self.0 {
            match nic.describe() {
                Ok(info) => ports.push((nic.clone(), info)),
                Err(error) => problems.push(format!("{nic}: {error}")),
            }
        }
        match ports.is_empty() {
            true => Err(problems.join(", ")),
            false => Ok(ports),
        }
    }

    /// As [`Config::first_nic_of`](crate::Config::first_nic_of).
    pub fn first_of(mut self, ranking: &[String]) -> Self {
        let is_on = |nic: &NicPort, name: &str| nic.context().device().name() == name;
        let is_eligible = |nic: &NicPort| nic.config.nics.is_empty() && nic.gid().is_ok();
        let works = |name: &&String| self.0.iter().any(|it| is_on(it, name) && is_eligible(it));
        if let Some(name) = ranking.iter().find(works) {
            tracing::debug!(name, "using only the first working NIC of {ranking:?}");
            self.0.retain(|nic| is_on(nic, name));
        }
        self
    }

    pub fn gid_index_on(&self, device: &str, port: u8) -> Option<Result<u8, String>> {
        let is_it = |nic: &&NicPort| nic.context().device().name() == device && nic.port == port;
        let gid = self.0.iter().find(is_it)?.gid();
        Some(gid.map(|(index, _)| index).map_err(|it| it.to_string()))
    }

    /// The node of the first port that is up, or else of the first.
    pub fn numa_node(&self) -> Option<u32> {
        let active = self.0.iter().find(|nic| nic.gid().is_ok());
        active.or(self.0.first())?.context().device().numa_node()
    }
}

/// A process remembers a failure to load libibverbs or its providers, so a shortage must not cause one.
fn check_spare_descriptors() -> Result<(), String> {
    const NEEDED: usize = 8;
    let open = |_| rustix::event::eventfd(0, rustix::event::EventfdFlags::CLOEXEC);
    match (0..NEEDED).map(open).collect::<Result<Vec<_>, _>>() {
        Err(errno @ rustix::io::Errno::MFILE) => Err(errno.to_string()),
        _ => Ok(()),
    }
}

/// Whether an entry such as `mlx5_0` or `MLX5_0:2` names this device.
fn is_about(entry: &str, device: &str) -> bool {
    let name = entry.split_once(':').map_or(entry, |(name, _)| name);
    name.eq_ignore_ascii_case(device)
}

/// This end of a queue pair that is being connected by hand.
#[derive(Clone, Copy)]
pub(super) struct LocalEnd {
    address: QueuePairAddress,
    gid_index: u8,
}

impl LocalEnd {
    pub fn address(&self) -> Address {
        self.address.into()
    }
}

/// The parameters that both ends of a connection have negotiated, for all its rails.
#[derive(Clone, Copy, Debug)]
pub(super) struct RailParams {
    pub window: u32,
    pub reads: u8,
    pub max_message: u32,
    pub ack_timeout: u8,
}

impl RailParams {
    /// Seven: a frozen peer is for the heartbeat to judge, not the NIC.
    pub const RNR_RETRIES: u8 = 7;
    /// Not seven, which Soft-RoCE takes as for ever.
    pub const RETRIES: u8 = 6;

    /// For a first message that is sent again until the peer timeout, as the peer may connect late.
    pub fn for_bootstrap(peer_timeout: Duration) -> Self {
        let one_try = peer_timeout / u32::from(Self::RETRIES);
        Self {
            window: 1,
            reads: 1,
            max_message: 0,
            ack_timeout: ((one_try.as_nanos() / 4096).max(1).ilog2() + 1).clamp(14, 31) as u8,
        }
    }

    pub fn agree<'a>(ports: impl Iterator<Item = &'a PortInfo>, peer_timeout: Duration) -> Self {
        // A dead rail is given up in at most an eighth of the time that a dead peer is.
        let one_try = peer_timeout / 8 / (u32::from(Self::RETRIES) + 1);
        let ack_timeout = (one_try.as_nanos() / 4096).max(1).ilog2().clamp(14, 20) as u8;
        let best = Self {
            window: WINDOW,
            reads: u8::MAX,
            max_message: 1 << 30,
            ack_timeout,
        };
        ports.fold(best, |params, port| Self {
            window: params.window.min(port.window).max(1),
            reads: params.reads.min(port.reads).max(1),
            max_message: params.max_message.min(port.max_message).max(1),
            ..params
        })
    }
}

/// One port of a device.
#[derive(Clone)]
pub(super) struct NicPort {
    pub domain: ProtectionDomain,
    pub port: u8,
    pub config: RdmaConfig,
    pub limits: DeviceAttributes,
}

impl NicPort {
    fn open_ports(device: &Device, config: &RdmaConfig) -> Result<Vec<Self>, RailError> {
        let name = device.name();
        let entries = Vec::from_iter(config.nics.iter().filter(|entry| is_about(entry, name)));
        if entries.is_empty() && !config.nics.is_empty() {
            return Ok(Vec::new());
        }
        if device.transport() != TransportType::InfiniBand {
            return Err("it is not InfiniBand or RoCE, and so lacks immediate data".into());
        }
        let context = device.open()?;
        let (domain, limits) = (context.create_protection_domain()?, context.attributes()?);
        let allowed = |&port: &u8| {
            let covers = |entry: &&String| {
                (entry.split_once(':')).is_none_or(|(_, only)| only.parse() == Ok(port))
            };
            config.port.is_none_or(|only| only == port)
                && (entries.is_empty() || entries.iter().any(covers))
        };
        let nic = |port| Self {
            domain: domain.clone(),
            port,
            config: config.clone(),
            limits: limits.clone(),
        };
        Ok((1..=limits.port_count).filter(allowed).map(nic).collect())
    }

    pub fn context(&self) -> &Context {
        self.domain.context()
    }

    /// The deepest queue for which one completion queue can cover a pair.
    fn deepest(&self) -> u32 {
        (self.limits.max_queue_depth).min(self.limits.max_completions / 2)
    }

    pub fn send_depth(&self) -> u32 {
        SEND_DEPTH.min(self.deepest())
    }

    /// Asked afresh each time, since a GID can move when its port comes back.
    fn gid(&self) -> Result<(u8, Gid), RailError> {
        if self.context().port(self.port)?.state != PortState::Active {
            return Err("the port is not active".into());
        }
        let table = self.context().gid_table(self.port)?;
        let index = match self.config.gid_index {
            Some(index) => Some(index.into()),
            None => best_gid(table.iter().map(|it| (it.index, it.gid, it.gid_type))),
        };
        match table.iter().find(|entry| Some(entry.index) == index) {
            Some(entry) => Ok((entry.index.try_into()?, entry.gid)),
            None => Err(
                "it has no such GID; see TENSORVERBS_GID_INDEX, or give it an IP address".into(),
            ),
        }
    }

    pub fn describe(&self) -> Result<PortInfo, RailError> {
        let port = self.context().port(self.port)?;
        Ok(PortInfo {
            ethernet: port.link_layer == LinkLayer::Ethernet,
            gid: self.gid()?.1.to_bytes(),
            max_message: port.max_message_size,
            window: self.deepest().saturating_sub(SPARE_RECEIVES),
            reads: (self.limits.max_outgoing_reads).min(self.limits.max_incoming_reads),
        })
    }

    /// Takes a new queue pair to `Init`.
    pub fn prepare(&self, queue_pair: &QueuePair) -> Result<LocalEnd, RailError> {
        let (gid_index, _) = self.gid()?;
        let pkey_index = match self.config.pkey {
            None => 0,
            Some(wanted) => {
                let table = self.context().pkey_table(self.port)?;
                let found = table.iter().position(|key| (key ^ wanted) & 0x7fff == 0);
                found.ok_or_else(|| format!("the port is not in partition {wanted:#x}"))? as u16
            }
        };
        let access = AccessFlags::REMOTE_READ | AccessFlags::REMOTE_WRITE;
        queue_pair.move_to_init(self.port, pkey_index, access)?;
        let address = queue_pair.new_address(self.port, gid_index)?;
        Ok(LocalEnd { address, gid_index })
    }

    pub fn connect(
        &self,
        queue_pair: &QueuePair,
        local: LocalEnd,
        remote: Address,
        params: RailParams,
    ) -> Result<(), RailError> {
        let connect = parameters(&self.config, self.port, local, remote.try_into()?, params);
        Ok(queue_pair.connect(&connect)?)
    }
}

fn parameters(
    config: &RdmaConfig,
    port: u8,
    local: LocalEnd,
    remote: QueuePairAddress,
    params: RailParams,
) -> ConnectParams {
    // Within one InfiniBand subnet a LID is enough.
    let by_lid = remote.lid != 0
        && config.gid_index.is_none()
        && remote.gid.to_bytes()[..8] == local.address.gid.to_bytes()[..8];
    let gid_index = (!by_lid).then_some(local.gid_index);
    let mut connect = ConnectParams::new(port, gid_index, local.address, remote);
    connect.service_level = config.service_level;
    connect.traffic_class = config.traffic_class;
    (connect.outgoing_reads, connect.incoming_reads) = (params.reads, params.reads);
    (connect.retry_count, connect.rnr_retry_count) = (RailParams::RETRIES, RailParams::RNR_RETRIES);
    connect.ack_timeout = params.ack_timeout;
    connect
}

impl fmt::Display for NicPort {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.context().device().name(), self.port)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn address(lid: u16, gid: &str) -> QueuePairAddress {
        let text = format!("lid={lid},gid={gid},qpn=1,psn=2,mtu=4096");
        Address::parse(&text).unwrap().try_into().unwrap()
    }

    /// Soft-RoCE has neither LIDs nor service levels, so no test on it can see these.
    #[test]
    fn an_infiniband_path_takes_its_settings() {
        let local = LocalEnd {
            address: address(1, "fe80::1"),
            gid_index: 3,
        };
        let params = RailParams::agree([].into_iter(), Duration::from_secs(30));
        let to = |config: &RdmaConfig, gid| parameters(config, 2, local, address(2, gid), params);
        let config = RdmaConfig::default().service_level(5).traffic_class(106);
        let near = to(&config, "fe80::2");
        assert_eq!((near.port, near.gid_index), (2, None));
        assert_eq!((near.service_level, near.traffic_class), (5, 106));
        assert_eq!(to(&config, "fec0::2").gid_index, Some(3));
        assert!(!config.allows_rdma_cm());
        assert_eq!(to(&config.gid_index(3), "fe80::2").gid_index, Some(3));
    }
}
