//! Checked traffic of every kind. A wrong byte panics, and a failed call is the caller's to judge.

use fastrand::Rng;
use tensorverbs::tensor_transport::{Batch, Descriptor, ExportOptions, Piece, Publication};
use tensorverbs::{Group, Link, Node, ParameterServer, Parts, Peer, ReduceOp, Result, Sgd, Tensor};

const PERIOD: usize = 251;

/// What all who take part in a round must agree on.
#[derive(Clone, Copy)]
pub struct Round {
    pub seed: u64,
    /// The first tensor of the sends and of the collectives has this many bytes, and the rest any
    /// number up to it.
    pub largest: usize,
}

/// Byte `i` is `(i + seed) mod 251`.
pub fn pattern(len: usize, seed: usize) -> Vec<u8> {
    let period = Vec::from_iter((0..PERIOD).map(|at| ((at + seed) % PERIOD) as u8));
    let mut bytes = period.repeat(len.div_ceil(PERIOD));
    bytes.truncate(len);
    bytes
}

/// Whole numbers, so that sums are exact in any order.
fn values(count: usize, seed: usize, ranks: impl Iterator<Item = usize> + Clone) -> Vec<f32> {
    let of = |at: usize, rank: usize| ((at * (rank + 1) + seed + rank) % PERIOD) as f32 - 125.0;
    let period = Vec::from_iter((0..PERIOD).map(|at| ranks.clone().map(|it| of(at, it)).sum()));
    let mut values: Vec<f32> = period.repeat(count.div_ceil(PERIOD));
    values.truncate(count);
    values
}

/// Every order of magnitude is as likely as any other.
fn any_len(random: &mut Rng, largest: usize) -> usize {
    let bound = largest >> random.u32(..=largest.ilog2());
    random.usize(..=bound)
}

impl Round {
    /// The collectives, and then all that two nodes can do, between each two ranks.
    pub fn everything(self, group: &Group) -> Result<()> {
        self.collectives(group)?;
        for other in (0..group.size()).filter(|&other| other != group.rank()) {
            self.with_peer(group.transport(), group.peer(other)?)?;
        }
        Ok(())
    }

    pub fn collectives(self, group: &Group) -> Result<()> {
        let (rank, size, node) = (group.rank(), group.size(), group.transport());
        let mut random = Rng::with_seed(self.seed);
        let seed = random.usize(..PERIOD);
        let of = |count, rank: usize| values(count, seed, rank..rank + 1);
        let sums = |count| values(count, seed, 0..size);
        let root = random.usize(..size);
        let mut any_count = || any_len(&mut random, self.largest / 4);

        let count = self.largest / 4;
        let tensor = node.tensor_from(&of(count, rank), [count])?;
        let tensor = group.all_reduce_tensor(tensor, ReduceOp::Sum)?;
        assert!(
            tensor.as_slice::<f32>()? == sums(count),
            "all_reduce_tensor"
        );

        let mut own = of(any_count(), rank);
        group.all_reduce(&mut own, ReduceOp::Sum)?;
        assert!(own == sums(own.len()), "all_reduce");

        let mut own = of(any_count(), rank);
        group.broadcast(&mut own, root)?;
        assert!(own == of(own.len(), root), "broadcast");

        let count = any_count() / size;
        let (mut part, mut all) = (vec![0.0; count], of(size * count, rank));
        group.reduce_scatter(&all, &mut part, Parts::Even, ReduceOp::Sum)?;
        group.all_gather(&part, &mut all, Parts::Even)?;
        assert!(all == sums(all.len()), "reduce_scatter and all_gather");

        let subgroup = group.split(Some(0))?.expect("it gave a color");
        let mut pending = Vec::new();
        for count in [any_count(), any_count()] {
            let tensor = node.tensor_from(&of(count, rank), [count])?;
            pending.push((count, subgroup.start_all_reduce(tensor, ReduceOp::Sum)));
        }
        for (count, sum) in pending {
            assert!(
                sum.wait()?.as_slice::<f32>()? == sums(count),
                "start_all_reduce"
            );
        }
        Ok(())
    }

    /// Sends, exports, publications and pairs, each way. `peer` makes the same call.
    pub fn with_peer(self, node: &Node, peer: Peer) -> Result<()> {
        let mut random = Rng::with_seed(self.seed);
        let first = random.usize(..PERIOD);
        let side = usize::from(node.peer().incarnation() < peer.incarnation());
        let mut exchange = Exchange {
            node,
            peer,
            seeds: [first + side, first + 1 - side],
            largest: self.largest,
            random,
        };
        exchange.sends()?;
        exchange.export()?;
        exchange.batch()?;
        exchange.publication()?;
        exchange.pair()
    }
}

/// Gives `peer` these bytes, and so waits for its own.
pub fn swap(node: &Node, peer: Peer, bytes: &[u8]) -> Result<Vec<u8>> {
    let sending = node.send(peer, "swap", node.tensor_from(bytes, [bytes.len()])?);
    let received = node.recv(peer, "swap").wait()?;
    sending.wait()?;
    Ok(received.as_bytes()?.to_vec())
}

struct Exchange<'a> {
    node: &'a Node,
    peer: Peer,
    /// Of this end's bytes, and of the peer's.
    seeds: [usize; 2],
    largest: usize,
    random: Rng,
}

impl Exchange<'_> {
    /// Changes the bytes too, so that stale ones do not pass.
    fn next_len(&mut self) -> usize {
        self.seeds = self.seeds.map(|seed| seed + 2);
        any_len(&mut self.random, self.largest)
    }

    fn own(&self, len: usize) -> Result<Tensor> {
        Ok(self.node.tensor_from(&pattern(len, self.seeds[0]), [len])?)
    }

    #[track_caller]
    fn check(&self, bytes: &[u8], len: usize) {
        assert!(bytes == pattern(len, self.seeds[1]), "{len} bytes differ");
    }

    fn meet(&self) -> Result<()> {
        swap(self.node, self.peer, &[]).map(drop)
    }

    fn sends(&mut self) -> Result<()> {
        let (node, peer) = (self.node, self.peer);
        let lens = [
            self.largest,
            self.next_len(),
            self.next_len(),
            self.next_len(),
        ];
        let mut sends = Vec::new();
        for (step, len) in (0..4).zip(lens) {
            sends.push(node.send(peer, (step, "pool"), self.own(len)?));
        }
        for (step, len) in (0..4).zip(lens).collect::<Vec<_>>().into_iter().rev() {
            self.check(node.recv(peer, (step, "pool")).wait()?.as_bytes()?, len);
        }
        for send in sends {
            send.wait()?;
        }
        node.recv(peer, "never sent").cancel().unwrap_err();

        let len = self.next_len();
        let is_first = self.seeds[0] < self.seeds[1];
        for is_sending in [is_first, !is_first] {
            let mut heap = pattern(len, self.seeds[0]);
            if is_sending {
                node.send_from(peer, "heap", &heap)?;
            } else {
                node.recv_slice(peer, "heap", &mut heap)?;
                self.check(&heap, len);
            }
        }
        Ok(())
    }

    fn swap_descriptors(&self, own: Descriptor) -> Result<Descriptor> {
        let bytes = swap(self.node, self.peer, &own.to_bytes())?;
        Ok(Descriptor::from_bytes(&bytes)?)
    }

    fn export(&mut self) -> Result<()> {
        let len = self.next_len();
        let export = self.node.export(self.own(len)?)?;
        let peers = self.swap_descriptors(export.descriptor())?;
        self.check(self.node.fetch(&peers).wait()?.as_bytes()?, len);
        // An export does not know its holder until then, and so cannot tell that it has died.
        self.meet()?;
        export.released().wait()?;
        Ok(())
    }

    fn batch(&mut self) -> Result<()> {
        let (node, len) = (self.node, self.next_len());
        let options = ExportOptions::new().writable().shared();
        let export = node.export_with(node.zeros::<u8>([len])?, options)?;
        let remote = node.open(&self.swap_descriptors(export.descriptor())?);
        let pieces = [(len / 3, len - len / 3), (0, len / 3)];
        let batch = Batch::new(pieces.map(|(at, len)| Piece::new(at, at, len))).notify(b"written");
        remote.wait()?.write(batch, self.own(len)?).wait()?;
        self.meet()?;
        // A peer that has died may have left one.
        while node.next_notice().wait()?.peer() != self.peer {}
        self.check(export.withdraw().wait()?.as_bytes()?, len);
        Ok(())
    }

    fn publication(&mut self) -> Result<()> {
        let (node, len, is_mappable) = (self.node, self.next_len(), self.random.bool());
        let link = node.report(self.peer).map(|report| report.link);
        let mut publication = Publication::new().tensor("w", self.own(len)?);
        // Only there can it be mapped.
        let is_mappable = is_mappable && link == Some(Link::Shm);
        if is_mappable {
            publication = publication.mappable();
        }
        node.publish("model", publication)?;
        self.meet()?;
        let version = node.latest(self.peer, "model").wait()?;
        self.check(version.fetch("w").wait()?.as_bytes()?, len);
        if is_mappable && len > 0 {
            self.check(version.map("w").wait()?.as_bytes()?, len);
        }
        self.meet()
    }

    fn pair(&mut self) -> Result<()> {
        let (node, peer, len) = (self.node, self.peer, self.next_len());
        let buffer = node.pair(peer, "pair", node.zeros::<u8>([len])?)?;
        for _ in 0..2 {
            self.next_len();
            let writing = node.write_paired(&[peer], "pair", self.own(len)?);
            let arrival = loop {
                match node.next_arrival().wait() {
                    // The pair of a peer that has died.
                    Err(failure) if failure.error().peer().is_some_and(|it| it != peer) => {}
                    other => break other?,
                }
            };
            self.check(arrival.tensor().as_bytes()?, len);
            drop(arrival);
            writing.wait()?;
        }
        self.meet()?;
        buffer.close().wait()?;
        Ok(())
    }
}

/// A parameter server, and the weights that it must have.
pub struct Training {
    server: ParameterServer<f32>,
    expected: Vec<f32>,
    rank: usize,
    size: usize,
}

impl Training {
    const NAMES: [&str; 2] = ["first", "second"];

    /// Each of two parameters has this many elements.
    pub fn new(group: &Group, count: usize) -> Result<Self> {
        let expected = values(count, 0, 0..1);
        let server = ParameterServer::builder(group)
            .parameter(Self::NAMES[0], expected.clone())
            .parameter(Self::NAMES[1], expected.clone())
            .optimizer(Sgd::new(1.0))
            .reduce_op(ReduceOp::Sum)
            .bucket_bytes(4 * count)
            .always_overlap(true)
            .build()?;
        Ok(Self {
            server,
            expected,
            rank: group.rank(),
            size: group.size(),
        })
    }

    /// Every other step sends its gradients early.
    pub fn step(&mut self) -> Result<()> {
        let (count, seed) = (self.expected.len(), self.server.steps() as usize);
        let (_, mut gradients) = self.server.split()?;
        for name in Self::NAMES {
            gradients.set(name, &values(count, seed, self.rank..self.rank + 1))?;
            if seed % 2 == 1 {
                gradients.mark_ready(name)?;
            }
        }
        self.server.step()?;
        for (weight, sum) in (self.expected.iter_mut()).zip(values(count, seed, 0..self.size)) {
            *weight -= sum;
        }
        for name in Self::NAMES {
            assert!(self.server.weights()?.get(name)? == self.expected, "{name}");
        }
        Ok(())
    }
}
