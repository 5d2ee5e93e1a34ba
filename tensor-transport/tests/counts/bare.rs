//! A queue pair on the simulated NIC with no link above it.

use mr_registry::{Access, Region};
use verbs_core::simulated::SimulatedDevice;
use verbs_core::{
    Capacity, CompletionQueue, ConnectParams, Context, PostError, QueuePair, RemoteAddress,
    Segment, SendRequest, WorkCompletion,
};

/// It is connected to itself, and READs one half of a region into the other.
pub struct Bare {
    pair: QueuePair,
    completions: CompletionQueue,
    region: Region,
    pub lkey: u32,
    rkey: u32,
    chain: Vec<SendRequest<'static>>,
}

impl Bare {
    pub fn new(nic: &SimulatedDevice, depth: u32, half_len: usize) -> Self {
        let context = Context::open(nic.name()).unwrap();
        let domain = context.create_protection_domain().unwrap();
        let completions = context.create_completion_queue(depth, None).unwrap();
        let pair = domain.create_queue_pair(&completions, &completions, Capacity::new(depth, 0));
        let pair = pair.unwrap();
        (pair.move_to_init(1, 0, verbs_core::AccessFlags::REMOTE_READ)).unwrap();
        let address = pair.new_address(1, 0).unwrap();
        (pair.connect(&ConnectParams::new(1, Some(0), address, address))).unwrap();
        let region = Region::private(2 * half_len, Access::RemoteRead).unwrap();
        let keys = region.keys(&domain).unwrap();
        Self {
            lkey: keys.lkey(),
            rkey: keys.rkey(),
            pair,
            completions,
            region,
            chain: Vec::new(),
        }
    }

    /// Posts a chain of READs of `len` bytes each, and signals the last.
    pub fn read(&mut self, count: usize, len: usize) -> Result<(), PostError> {
        let (start, half_len) = (self.region.as_ptr() as u64, self.region.len() as u64 / 2);
        self.chain.clear();
        self.chain.extend((0..count).map(|index| {
            let local = start + (index * len) as u64;
            let source = RemoteAddress {
                address: local + half_len,
                rkey: self.rkey,
            };
            SendRequest::read(0, Segment::new(local, len as u32, self.lkey), source)
                .signalled(index == count - 1)
        }));
        // SAFETY: the region outlives the queue pair, and only the device touches it.
        unsafe { self.pair.post_send(&mut self.chain) }
    }

    pub fn poll(&self) -> WorkCompletion {
        self.completions.poll(&mut [Default::default()]).unwrap()[0]
    }
}
