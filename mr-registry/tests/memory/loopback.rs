//! Two queue pairs on one device, to see what keys really allow.

use std::env;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use mr_registry::Subregion;
use verbs_core::{
    AccessFlags, Capacity, CompletionStatus, ConnectParams, GidType, ProtectionDomain,
    RemoteAddress, Segment, SendRequest, WorkCompletion,
};

pub struct Loopback {
    pub pd: ProtectionDomain,
    port: u8,
    gid_index: u8,
}

impl Loopback {
    /// Opens the device that has the address in `TENSORVERBS_TEST_HOST`, or else the first one.
    pub fn open() -> Self {
        let host: Option<IpAddr> = env::var("TENSORVERBS_TEST_HOST")
            .ok()
            .and_then(|host| host.parse().ok());
        let port = 1;
        let mut entries = Vec::new();
        for device in verbs_core::devices().unwrap() {
            let context = device.open().unwrap();
            entries.extend(
                context
                    .gid_table(port)
                    .unwrap()
                    .into_iter()
                    .map(|entry| (context.clone(), entry)),
            );
        }
        let (context, entry) = entries
            .into_iter()
            .min_by_key(|(_, entry)| {
                let ip = entry.gid.to_ip();
                (
                    Some(ip) != host,
                    !ip.is_ipv4(),
                    entry.gid_type != GidType::RoceV2,
                )
            })
            .expect("no device has a GID");
        let gid_index = entry.index.try_into().unwrap();
        Self {
            pd: context.create_protection_domain().unwrap(),
            port,
            gid_index,
        }
    }

    pub fn read(
        &self,
        into: impl Into<Subregion>,
        from: impl Into<Subregion>,
    ) -> Result<(), CompletionStatus> {
        let (into, from) = (into.into(), from.into());
        self.run(SendRequest::read(1, self.local(&into), self.remote(&from)))
    }

    pub fn write(
        &self,
        from: impl Into<Subregion>,
        into: impl Into<Subregion>,
    ) -> Result<(), CompletionStatus> {
        let (into, from) = (into.into(), from.into());
        self.run(SendRequest::write(1, self.local(&from), self.remote(&into)))
    }

    fn local(&self, span: &Subregion) -> Segment {
        let lkey = span.region().keys(&self.pd).unwrap().lkey();
        Segment::new(span.as_ptr() as u64, span.len().try_into().unwrap(), lkey)
    }

    fn remote(&self, span: &Subregion) -> RemoteAddress {
        let rkey = span.region().keys(&self.pd).unwrap().rkey();
        RemoteAddress {
            address: span.as_ptr() as u64,
            rkey,
        }
    }

    /// A refused request ruins its queue pair, so each gets new ones.
    fn run(&self, request: SendRequest<'_>) -> Result<(), CompletionStatus> {
        let queue = self.pd.context().create_completion_queue(16, None).unwrap();
        let ends = [(); 2].map(|()| {
            self.pd
                .create_queue_pair(&queue, &queue, Capacity::new(2, 2))
                .unwrap()
        });
        let addresses = ends
            .each_ref()
            .map(|end| end.new_address(self.port, self.gid_index).unwrap());
        for (side, end) in ends.iter().enumerate() {
            end.move_to_init(
                self.port,
                0,
                AccessFlags::REMOTE_READ | AccessFlags::REMOTE_WRITE,
            )
            .unwrap();
            let (local, remote) = (addresses[side], addresses[1 - side]);
            let mut params = ConnectParams::new(self.port, Some(self.gid_index), local, remote);
            // An emulated device can be slow to answer.
            params.ack_timeout = 18;
            end.connect(&params).unwrap();
        }
        // SAFETY: the callers hold both spans, and no slice of either, until the request has ended.
        unsafe { ends[0].post_send(&mut [request.signalled(true)]) }.unwrap();
        let deadline = Instant::now() + Duration::from_secs(120);
        loop {
            if let [completion] = queue.poll(&mut [WorkCompletion::default()]).unwrap() {
                return completion
                    .result()
                    .map(drop)
                    .map_err(|error| error.status());
            }
            assert!(Instant::now() < deadline, "the request never completed");
            std::thread::yield_now();
        }
    }
}
