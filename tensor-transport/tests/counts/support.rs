//! Two peers on the simulated NIC, at either level of the API, that one thread drives.

use std::net::Ipv4Addr;
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicU32, Ordering};
use std::thread;

use cm_endpoint::{
    Channel, Config, Connection, Endpoint, Event, Lease, Link, Outcome, Piece, RdmaConfig, Rights,
    Secret,
};
use mr_registry::{Buffer, Pool};
use tensor_transport::{Export, ExportOptions, Node, Remote, Tensor};
use verbs_core::simulated::{DeviceOptions, Fabric, Pace, SimulatedDevice};

/// A device on a fabric of its own, which carries out each request as it is posted.
pub fn instant_nic() -> SimulatedDevice {
    // Tests run at once, and share the list of names.
    static MADE: AtomicU32 = AtomicU32::new(0);
    let name = format!("sim{}", MADE.fetch_add(1, Ordering::Relaxed));
    let fabric = Fabric::install(Pace::Instant, 0).unwrap();
    fabric.add_device(&name, DeviceOptions::default()).unwrap()
}

fn config(nic: &SimulatedDevice) -> Config {
    Config::new(Secret::new("the tests' key"))
        .link(Link::Rdma)
        .rdma(RdmaConfig::default().nics([nic.name()]).rdma_cm(false))
}

/// Bytes in which a piece that lands in the wrong place shows.
pub fn pattern(len: usize) -> Vec<u8> {
    Vec::from_iter((0..len).map(|index| (index % 251 + 1) as u8))
}

/// `count` pieces that lie side by side here, and in the reverse order at the peer.
pub fn scattered(count: usize, len: usize) -> Vec<Piece> {
    Vec::from_iter((0..count).map(|index| Piece::new(index * len, (count - 1 - index) * len, len)))
}

/// What reading the [`scattered`] pieces of a [`pattern`] gives.
pub fn gathered(count: usize, len: usize) -> Vec<u8> {
    Vec::from_iter(pattern(count * len).rchunks(len)).concat()
}

/// Nothing services them, so they send no heartbeats and the counts are exact.
pub fn connections(nic: &SimulatedDevice) -> [Connection; 2] {
    let [here, there] = [(); 2].map(|()| Endpoint::new(config(nic)).unwrap());
    let (near, far) = UnixStream::pair().unwrap();
    let accepting = there.accept_over(Channel::given(far).unwrap()).unwrap();
    let accepting = thread::spawn(|| accepting.wait().unwrap());
    let dialling = here.dial_over(Channel::given(near).unwrap()).unwrap();
    let mut ends = [dialling.wait().unwrap(), accepting.join().unwrap()];
    while ends.iter_mut().any(|end| end.progress(|_| {}).unwrap()) {}
    ends
}

/// A connection that holds a lease on a [`pattern`] in its peer's pool.
pub struct Holder {
    pub connection: Connection,
    pub lease: Lease,
    _owner: Connection,
}

impl Holder {
    /// Also gives a pool buffer of the lease's length.
    pub fn new(nic: &SimulatedDevice, len: usize) -> (Self, Buffer) {
        let [mut owner, mut connection] = connections(nic);
        let [mut lent, local] = [(); 2].map(|()| Pool::new().alloc(len).unwrap());
        lent.as_mut_slice().unwrap().copy_from_slice(&pattern(len));
        owner.lend_buffer(0, lent, Rights::ReadWrite, b"").unwrap();
        let mut lent = None;
        let note = |event: Event<'_>| match event {
            Event::Lent { lease, .. } => lent = Some(lease),
            other => panic!("{other:?}"),
        };
        connection.progress(note).unwrap();
        let holder = Self {
            connection,
            lease: lent.unwrap(),
            _owner: owner,
        };
        (holder, local)
    }

    pub fn start_read(&mut self, into: Buffer, pieces: &[Piece]) {
        (self.connection.read_into(0, &self.lease, into, pieces)).unwrap();
    }

    pub fn start_write(&mut self, from: Buffer, pieces: &[Piece]) {
        (self.connection.write_from(0, &self.lease, from, pieces)).unwrap();
    }

    /// Makes progress once, and gives the buffer if that has ended the transfer.
    pub fn step(&mut self) -> Option<Buffer> {
        let mut ended = None;
        let note = |event: Event<'_>| match event {
            Event::Transferred {
                outcome: Outcome::Done,
                buffer,
                ..
            } => ended = Some(buffer),
            other => panic!("{other:?}"),
        };
        assert!(self.connection.progress(note).unwrap(), "it is stuck");
        ended
    }

    pub fn finish(&mut self) -> Buffer {
        loop {
            if let Some(buffer) = self.step() {
                return buffer;
            }
        }
    }
}

pub fn node(nic: &SimulatedDevice) -> Node {
    let builder = Node::builder(config(nic)).bind(Ipv4Addr::LOCALHOST.into());
    builder.build().unwrap()
}

pub fn nodes(nic: &SimulatedDevice) -> [Node; 2] {
    let nodes = [node(nic), node(nic)];
    let address = nodes[1].peer().address().unwrap();
    nodes[0].connect(address).wait().unwrap();
    nodes[1].accept().wait().unwrap();
    nodes
}

/// The holder's handle on a [`pattern`] that the owner exports, and a tensor of the same length.
pub fn opened([holder, owner]: &[Node; 2], len: usize) -> (Export, Remote, Tensor) {
    let tensor = owner.tensor_from(&pattern(len), [len]).unwrap();
    let options = ExportOptions::new().writable();
    let export = owner.export_with(tensor, options).unwrap();
    let remote = holder.open(&export.descriptor()).wait().unwrap();
    (export, remote, holder.zeros::<u8>([len]).unwrap())
}
