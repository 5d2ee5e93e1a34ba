use std::net::IpAddr;
use std::time::{Duration, Instant};

use verbs_core::*;

use crate::simulation;

/// Makes two tests of each function: on a real device, and on the simulated NIC.
macro_rules! on_both_devices {
    ($($name:ident),* $(,)?) => {$(
        mod $name {
            #[test]
            fn simulated() {
                crate::simulation::on_two_devices(|_| super::$name());
            }

            #[test]
            #[ignore = "needs an RDMA device"]
            fn rdma() {
                super::$name();
            }
        }
    )*};
}

pub fn deadline() -> Instant {
    Instant::now() + Duration::from_secs(20)
}

pub fn pattern(len: usize) -> Vec<u8> {
    (0..len).map(|index| (index % 251) as u8).collect()
}

pub fn host() -> IpAddr {
    let host = std::env::var("TENSORVERBS_TEST_HOST");
    let host = host.expect("set TENSORVERBS_TEST_HOST to an IP address on an RDMA device");
    host.parse().unwrap()
}

/// A fresh context on the port under test.
pub struct Nic {
    pub context: Context,
    pub domain: ProtectionDomain,
    pub port: u8,
    pub gid: GidEntry,
}

impl Nic {
    pub fn open() -> Self {
        let mut candidates = Vec::new();
        for device in devices().unwrap() {
            let context = device.open().unwrap();
            for port in 1..=context.attributes().unwrap().port_count {
                if context.port(port).unwrap().state == PortState::Active {
                    let gids = context.gid_table(port).unwrap();
                    candidates.extend(gids.into_iter().map(|gid| (context.clone(), port, gid)));
                }
            }
        }
        // InfiniBand GIDs are not IP addresses, so any active port will do there.
        let (context, port, gid) = candidates
            .into_iter()
            .filter(|(.., gid)| {
                gid.gid.to_ip() == host()
                    || gid.gid_type == GidType::InfiniBand
                    || simulation::is_on()
            })
            .max_by_key(|(.., gid)| gid.gid_type == GidType::RoceV2)
            .expect("no active port has the address in TENSORVERBS_TEST_HOST");
        let domain = context.create_protection_domain().unwrap();
        Self {
            context,
            domain,
            port,
            gid,
        }
    }

    pub fn address(&self, queue_pair: &QueuePair) -> QueuePairAddress {
        queue_pair
            .new_address(self.port, self.gid.index as u8)
            .unwrap()
    }

    pub fn params(&self, local: QueuePairAddress, remote: QueuePairAddress) -> ConnectParams {
        ConnectParams::new(self.port, Some(self.gid.index as u8), local, remote)
    }

    pub fn connect(&self, left: &QueuePair, right: &QueuePair) {
        self.connect_with(
            left,
            right,
            AccessFlags::REMOTE_READ | AccessFlags::REMOTE_WRITE,
            |_| {},
        );
    }

    /// `adjust` has the parameters of the left and the right end.
    pub fn connect_with(
        &self,
        left: &QueuePair,
        right: &QueuePair,
        access: AccessFlags,
        adjust: impl FnOnce(&mut [ConnectParams; 2]),
    ) {
        let (left_address, right_address) = (self.address(left), self.address(right));
        let mut params = [
            self.params(left_address, right_address),
            self.params(right_address, left_address),
        ];
        adjust(&mut params);
        for (queue_pair, params) in [left, right].into_iter().zip(params) {
            queue_pair.move_to_init(self.port, 0, access).unwrap();
            queue_pair.connect(&params).unwrap();
        }
    }

    /// Two connected queue pairs, with four slots in each queue.
    pub fn buffered_pair(&self) -> (BufferedQueuePair, BufferedQueuePair) {
        self.buffered_pair_with(AccessFlags::REMOTE_READ | AccessFlags::REMOTE_WRITE, |_| {})
    }

    pub fn buffered_pair_with(
        &self,
        access: AccessFlags,
        adjust: impl FnOnce(&mut [ConnectParams; 2]),
    ) -> (BufferedQueuePair, BufferedQueuePair) {
        let new = || BufferedQueuePair::new(&self.domain, Capacity::new(4, 4)).unwrap();
        let (left, right) = (new(), new());
        self.connect_with(left.queue_pair(), right.queue_pair(), access, adjust);
        (left, right)
    }

    pub fn zeros(&self, len: usize) -> RegisteredBuffer {
        self.domain.register(vec![0; len]).unwrap()
    }

    pub fn patterned(&self, len: usize) -> RegisteredBuffer {
        self.domain.register(pattern(len)).unwrap()
    }
}

pub fn finish(queue_pair: &mut BufferedQueuePair) -> Finished {
    queue_pair
        .wait(deadline())
        .unwrap()
        .expect("no completion in time")
}

pub fn failure(queue_pair: &mut BufferedQueuePair) -> CompletionStatus {
    finish(queue_pair).result.unwrap_err().status()
}
