//! Two connected ends on a manual fabric of their own.

use std::iter;
use std::ops::Range;
use std::sync::atomic::{AtomicU32, Ordering};

use verbs_core::simulated::*;
use verbs_core::*;

pub const LEN: u32 = 4096;
pub const DEPTH: u32 = 8;

/// Tests run at once, and share the list of names.
pub fn add_device(fabric: &Fabric, options: DeviceOptions) -> SimulatedDevice {
    static MADE: AtomicU32 = AtomicU32::new(0);
    let name = format!("sim{}", MADE.fetch_add(1, Ordering::Relaxed));
    fabric.add_device(&name, options).unwrap()
}

pub struct End {
    pub pair: QueuePair,
    pub completions: CompletionQueue,
    pub region: Option<MemoryRegion>,
    pub domain: ProtectionDomain,
    pub device: SimulatedDevice,
    memory: Vec<u8>,
}

impl End {
    /// Its memory is full of `fill`.
    pub fn new(device: SimulatedDevice, fill: u8, access: AccessFlags) -> Self {
        let context = Context::open(device.name()).unwrap();
        let domain = context.create_protection_domain().unwrap();
        let channel = context.create_completion_channel().unwrap();
        let completions = context.create_completion_queue(2 * DEPTH, Some(&channel));
        let completions = completions.unwrap();
        let capacity = Capacity::new(DEPTH, DEPTH);
        let pair = domain.create_queue_pair(&completions, &completions, capacity);
        let (pair, mut memory) = (pair.unwrap(), vec![fill; LEN as usize]);
        let access = access | AccessFlags::REMOTE_READ | AccessFlags::REMOTE_WRITE;
        pair.move_to_init(1, 0, access).unwrap();
        // SAFETY: the memory is dropped last, and is looked at only between steps.
        let region = unsafe { domain.register_raw(memory.as_mut_ptr(), memory.len(), access) };
        Self {
            pair,
            completions,
            region: Some(region.unwrap()),
            domain,
            device,
            memory,
        }
    }

    pub fn gid_index(&self) -> u8 {
        let table = self.domain.context().gid_table(1).unwrap();
        table.last().unwrap().index as u8
    }

    pub fn bytes(&self) -> Vec<u8> {
        self.memory.clone()
    }

    pub fn segment(&self, range: Range<u32>) -> Segment {
        let region = self.region.as_ref().unwrap();
        let address = region.address() + u64::from(range.start);
        Segment::new(address, range.end - range.start, region.lkey())
    }

    pub fn remote(&self) -> RemoteAddress {
        self.region.as_ref().unwrap().remote_address()
    }

    pub fn try_post(&self, request: SendRequest<'_>) -> Result<(), PostError> {
        // SAFETY: the memory outlives the queue pair.
        unsafe { self.pair.post_send(&mut [request]) }
    }

    pub fn post(&self, request: SendRequest<'_>) {
        self.try_post(request.signalled(true)).unwrap();
    }

    pub fn receive(&self, id: u64, room: Range<u32>) {
        let request = ReceiveRequest::new(id, self.segment(room));
        // SAFETY: as above.
        unsafe { self.pair.post_receive(&mut [request]) }.unwrap();
    }

    /// The id of each waiting completion, and why it failed if it did.
    pub fn poll(&self) -> Vec<(u64, Option<CompletionStatus>)> {
        let mut entries = [WorkCompletion::default(); 2 * DEPTH as usize];
        let entries = self.completions.poll(&mut entries).unwrap().iter();
        Vec::from_iter(entries.map(|it| (it.id(), it.result().err().map(|it| it.status()))))
    }

    pub fn events(&self) -> Vec<AsyncEvent> {
        let events = self.domain.context().async_events();
        Vec::from_iter(iter::from_fn(|| events.try_next_event().unwrap()))
    }
}

/// `adjust` is told which end's parameters it has.
pub fn connect(ends: [&End; 2], adjust: impl Fn(usize, &mut ConnectParams)) {
    let addresses = ends.map(|end| end.pair.new_address(1, end.gid_index()).unwrap());
    for (side, end) in ends.into_iter().enumerate() {
        let (local, remote) = (addresses[side], addresses[1 - side]);
        let mut params = ConnectParams::new(1, Some(end.gid_index()), local, remote);
        (params.outgoing_reads, params.incoming_reads) = (4, 4);
        adjust(side, &mut params);
        end.pair.connect(&params).unwrap();
    }
}

/// The memory of `a` is full of ones, and that of `b` of twos.
pub struct Rig {
    pub fabric: Fabric,
    pub a: End,
    pub b: End,
}

impl Rig {
    pub fn unconnected(seed: u64, options: DeviceOptions, access: AccessFlags) -> Self {
        let fabric = Fabric::install(Pace::Manual, seed).unwrap();
        let end = |fill| End::new(add_device(&fabric, options.clone()), fill, access);
        let (a, b) = (end(1), end(2));
        Self { fabric, a, b }
    }

    pub fn with(seed: u64, options: DeviceOptions, access: AccessFlags) -> Self {
        let rig = Self::unconnected(seed, options, access);
        connect([&rig.a, &rig.b], |_, _| {});
        rig
    }

    pub fn new(seed: u64) -> Self {
        Self::with(seed, DeviceOptions::default(), AccessFlags::empty())
    }

    /// Posts a WRITE of all of `a` over `b`.
    pub fn write(&self, id: u64) {
        (self.a).post(SendRequest::write(
            id,
            self.a.segment(0..LEN),
            self.b.remote(),
        ));
    }

    /// Takes every step that needs no time to pass.
    pub fn settle(&self) {
        while self.fabric.has_work() {
            assert!(self.fabric.step());
        }
        assert!(!self.fabric.step());
    }

    /// Also lets every timer run out.
    pub fn exhaust(&self) {
        self.settle();
        while let Some(wait) = self.fabric.next_timer() {
            self.fabric.advance(wait);
            self.settle();
        }
    }

    pub fn misuses(&self) -> Vec<Misuse> {
        Vec::from_iter(self.fabric.violations().iter().map(|it| it.misuse))
    }
}
