//! Looking at a guest's networks, and breaking them.

use std::process::Command;
use std::time::Duration;
use std::{fs, thread};

use verbs_core::Context;

use crate::host::Host;

pub const FIRST_RAIL: &str = "192.0.2";
/// It has no RDMA device.
pub const PLAIN: &str = "203.0.113";

/// A change to this guest's network, which is undone when dropped.
pub struct Change {
    undo: String,
}

impl Host {
    pub fn change(&self, script: &str, undo: &str) -> Change {
        assert!(shell(script), "{script}");
        Change { undo: undo.into() }
    }

    /// Loses all that this host sends on a rail, while the port stays up.
    pub fn mute(&self, rail: usize) -> Change {
        self.change(
            &format!("tc qdisc add dev eth{rail} root netem loss 100%"),
            &format!("tc qdisc del dev eth{rail} root"),
        )
    }

    /// Takes the first rail's port down. It comes back with another address in its GID's place.
    pub fn unplug(&self) -> Change {
        let (own, index) = (self.number, self.gid_index(self.number));
        self.change(
            "ip link set eth0 down; ip address flush dev eth0",
            &format!(
                "ip link set eth0 up; for n in $(seq {index}); do \
                 ip address add 169.254.{own}.$n/16 dev eth0; done; sleep 0.2; \
                 ip address add {FIRST_RAIL}.{own}/24 dev eth0"
            ),
        )
    }

    /// Where the first rail's address that ends in `last` is, once the kernel has listed it.
    pub fn gid_index(&self, last: u8) -> u8 {
        let (context, wanted) = (
            Context::open("rxe0").unwrap(),
            format!("{FIRST_RAIL}.{last}"),
        );
        let found = (0..1000).find_map(|_| {
            thread::sleep(Duration::from_millis(10));
            let table = context.gid_table(1).unwrap();
            (table.into_iter()).find(|entry| entry.gid.to_ip().to_string() == wanted)
        });
        found.unwrap().index as u8
    }
}

impl Drop for Change {
    fn drop(&mut self) {
        assert!(shell(&self.undo) || thread::panicking(), "{}", self.undo);
    }
}

fn shell(script: &str) -> bool {
    let status = Command::new("sh").args(["-ec", script]).status();
    status.unwrap().success()
}

/// The packets that each rail's device has sent and received.
pub fn packets() -> [u64; 2] {
    // The kernel serves the counters from a cache.
    thread::sleep(Duration::from_millis(30));
    [0, 1].map(|rail| {
        let count = |name| {
            let path = format!("/sys/class/infiniband/rxe{rail}/ports/1/hw_counters/{name}");
            fs::read_to_string(path)
                .unwrap()
                .trim()
                .parse::<u64>()
                .unwrap()
        };
        count("sent_pkts") + count("rcvd_pkts")
    })
}
