//! The proof that a test's traffic crossed an RDMA device.

use std::time::Duration;
use std::{fs, thread};

use super::Job;

/// Soft-RoCE's counter, the standard one, and bnxt_re's.
const COUNTERS: [&str; 3] = [
    "hw_counters/sent_pkts",
    "counters/port_xmit_packets",
    "hw_counters/tx_pkts",
];

/// Runs `test`, and fails unless some device sent packets meanwhile.
pub fn require(test: impl FnOnce()) {
    if Job::is_rank() {
        return test();
    }
    let before = sent();
    test();
    assert!(sent() > before, "no RDMA device sent a packet");
}

fn sent() -> u64 {
    // The kernel caches the counters for about 10 ms.
    thread::sleep(Duration::from_millis(30));
    let devices = fs::read_dir("/sys/class/infiniband").expect("there is no RDMA device");
    let ports =
        devices.flat_map(|device| fs::read_dir(device.unwrap().path().join("ports")).unwrap());
    let counts = ports.filter_map(|port| {
        let port = port.unwrap().path();
        let text = COUNTERS
            .iter()
            .find_map(|file| fs::read_to_string(port.join(file)).ok())?;
        text.trim().parse::<u64>().ok()
    });
    counts.sum()
}
