//! Packet counters: the proof that traffic crossed an RDMA device, and not some other link.

use std::collections::BTreeMap;
use std::path::Path;
use std::thread;
use std::time::Duration;

use anyhow::{Result, ensure};

use super::{DEVICES, Port};

/// The files that count packets sent and received. The first pair that a port has is used.
const SOURCES: [[&str; 2]; 3] = [
    // Soft-RoCE.
    ["hw_counters/sent_pkts", "hw_counters/rcvd_pkts"],
    // The standard port counters, as on mlx5.
    ["counters/port_xmit_packets", "counters/port_rcv_packets"],
    // bnxt_re.
    ["hw_counters/tx_pkts", "hw_counters/rx_pkts"],
];

/// The kernel serves `hw_counters` from a cache that lives for about 10 ms.
const CACHE_EXPIRY: Duration = Duration::from_millis(30);

/// The packets that each port had sent and received at one moment.
pub struct Counters(BTreeMap<String, [u64; 2]>);

impl Counters {
    /// Reads every port that has counters.
    pub fn read() -> Self {
        thread::sleep(CACHE_EXPIRY);
        Self::read_from(Path::new(DEVICES))
    }

    fn read_from(devices: &Path) -> Self {
        let of_port = |port: Port| {
            let number = |file| port.read(file)?.parse().ok();
            let pair =
                |[sent, received]: [&'static str; 2]| Some([number(sent)?, number(received)?]);
            Some((port.name(), SOURCES.into_iter().find_map(pair)?))
        };
        Self(Port::all(devices).filter_map(of_port).collect())
    }

    /// Describes the traffic since `earlier`. It is an error if no port both sent and received.
    pub fn require_rise_since(&self, earlier: &Self) -> Result<String> {
        ensure!(!self.0.is_empty(), "no RDMA port has packet counters");
        let busy = Vec::from_iter(self.0.iter().filter_map(|(port, now)| {
            let before = earlier.0.get(port)?;
            let [sent, received] = [0, 1].map(|side| now[side].saturating_sub(before[side]));
            (sent > 0 && received > 0)
                .then(|| format!("{port} sent {sent} packets and received {received}"))
        }));
        ensure!(!busy.is_empty(), "the RDMA packet counters did not rise");
        Ok(busy.join(", "))
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::{Counters, SOURCES};

    #[test]
    fn a_port_must_both_send_and_receive() {
        for files in SOURCES {
            let devices = tempfile::tempdir().unwrap();
            let absent = Counters::read_from(devices.path());
            assert!(absent.require_rise_since(&absent).is_err());

            let set = |values: [u64; 2]| {
                for (file, value) in files.iter().zip(values) {
                    let path = devices.path().join("nic0/ports/1").join(file);
                    fs::create_dir_all(path.parent().unwrap()).unwrap();
                    fs::write(path, format!("{value}\n")).unwrap();
                }
                Counters::read_from(devices.path())
            };
            let before = set([100, 200]);
            assert!(set([100, 200]).require_rise_since(&before).is_err());
            assert!(set([105, 200]).require_rise_since(&before).is_err());
            assert_eq!(
                set([105, 207]).require_rise_since(&before).unwrap(),
                "nic0/1 sent 5 packets and received 7"
            );
        }
    }
}
