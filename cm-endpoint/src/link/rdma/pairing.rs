//! Choosing a port's GID, and which of two hosts' ports to join into rails.

use std::cmp::Reverse;
use std::net::IpAddr;

use serde::{Deserialize, Serialize};
use verbs_core::{Gid, GidType};

use crate::lease::MAX_RAILS;

/// What one end tells the other about a port.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct PortInfo {
    pub ethernet: bool,
    pub gid: [u8; 16],
    pub max_message: u32,
    /// The most frames that its queues can take at once.
    pub window: u32,
    pub reads: u8,
}

impl PortInfo {
    pub fn ip(&self) -> IpAddr {
        Gid::from_bytes(self.gid).to_ip()
    }
}

/// The index of the best GID: one that routes, RoCE v2 before v1, IPv4 before IPv6.
pub(super) fn best_gid(table: impl IntoIterator<Item = (u32, Gid, GidType)>) -> Option<u32> {
    let rank = |&(index, gid, kind): &(u32, Gid, GidType)| {
        let link_local = match gid.to_ip() {
            _ if kind == GidType::InfiniBand => false,
            IpAddr::V4(ip) => ip.is_link_local(),
            IpAddr::V6(ip) => ip.is_unicast_link_local(),
        };
        let is_v1 = kind == GidType::RoceV1;
        (link_local, is_v1, gid.to_ip().is_ipv6(), index)
    };
    table.into_iter().min_by_key(rank).map(|(index, ..)| index)
}

/// Pairs of indices, likeliest to work first, using each port once. Ports pair by subnet, and
/// then by position, since like hosts are cabled alike.
pub(super) fn pair(dialers: &[PortInfo], acceptors: &[PortInfo]) -> Vec<(usize, usize)> {
    let mut candidates = Vec::new();
    for (i, a) in dialers.iter().enumerate() {
        for (j, b) in acceptors.iter().enumerate() {
            if a.ethernet == b.ethernet && a.ip().is_ipv4() == b.ip().is_ipv4() {
                // The rest of an InfiniBand GID is a serial number.
                let network = if a.ethernet { 16 } else { 8 };
                let shared = (0..network)
                    .take_while(|&byte| a.gid[byte] == b.gid[byte])
                    .count();
                candidates.push((a.ethernet, Reverse(shared), i.abs_diff(j), i, j));
            }
        }
    }
    candidates.sort_unstable();
    let mut pairs: Vec<(usize, usize)> = Vec::new();
    for (.., i, j) in candidates {
        if pairs.len() < MAX_RAILS && pairs.iter().all(|pair| pair.0 != i && pair.1 != j) {
            pairs.push((i, j));
        }
    }
    pairs
}

#[cfg(test)]
mod tests {
    use GidType::{InfiniBand, RoceV1, RoceV2};

    use super::*;

    fn gid(text: &str) -> Gid {
        text.parse::<IpAddr>().unwrap().into()
    }

    fn best(table: &[(u32, &str, GidType)]) -> Option<u32> {
        best_gid(
            table
                .iter()
                .map(|&(index, text, kind)| (index, gid(text), kind)),
        )
    }

    #[test]
    fn the_routable_v2_gid_wins() {
        let link_local = [(0, "fe80::1", RoceV1), (1, "fe80::1", RoceV2)];
        let with = |more: &[_]| best(&[&link_local, more].concat());
        assert_eq!(
            with(&[(6, "192.0.2.1", RoceV1), (7, "192.0.2.1", RoceV2)]),
            Some(7)
        );
        assert_eq!(
            with(&[(2, "2001:db8::1", RoceV1), (5, "2001:db8::1", RoceV2)]),
            Some(5)
        );
        assert_eq!(
            with(&[(3, "169.254.0.9", RoceV2), (4, "192.0.2.1", RoceV2)]),
            Some(4)
        );
        assert_eq!(with(&[]), Some(1));
        assert_eq!(
            best(&[
                (0, "fe80::2:c903:1:2", InfiniBand),
                (1, "fe80::9", InfiniBand)
            ]),
            Some(0)
        );
        assert_eq!(best(&[]), None);
    }

    fn ports(ethernet: bool, gids: &[&str]) -> Vec<PortInfo> {
        let port = |text: &&str| PortInfo {
            ethernet,
            gid: gid(text).to_bytes(),
            max_message: 1,
            window: 1,
            reads: 1,
        };
        gids.iter().map(port).collect()
    }

    #[test]
    fn ports_pair_by_subnet_and_then_by_position() {
        let here = ports(true, &["192.0.2.1", "198.51.100.1"]);
        assert_eq!(
            pair(&here, &ports(true, &["198.51.100.2", "192.0.2.2"])),
            [(0, 1), (1, 0)]
        );
        assert_eq!(pair(&here, &ports(true, &["198.51.100.2"])), [(1, 0)]);

        let fabric = ports(false, &["fe80::a:1", "fe80::b:1"]);
        assert_eq!(
            pair(&fabric, &ports(false, &["fe80::b:2", "fe80::a:2"])),
            [(0, 0), (1, 1)]
        );
        assert_eq!(pair(&fabric, &here), []);
    }
}
