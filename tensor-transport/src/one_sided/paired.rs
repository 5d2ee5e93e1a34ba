//! Buffers that are paired once and then written again and again.

use std::fmt;

use crate::engine::{Id, Kind, LocalMemory, Op, Output, PairState, Topic};
use crate::node::its_peer;
use crate::operation::its_tensor;
use crate::{ErrorKind, Failure, Key, Node, Operation, Peer, Tensor};

/// The target of a persistent put with signal: the reader's end of a pair. Dropping it ends the pair.
#[doc(alias("persistent put", "put with signal"))]
#[derive(Debug)]
#[must_use = "dropping a paired buffer ends the pair"]
pub struct PairedBuffer(Operation<Tensor>);

impl PairedBuffer {
    /// Ends the pair, and gives the tensor back once the writer has let go of it and its last
    /// [`Arrival`] has been dropped. Writes that are waiting fail with [`ErrorKind::LeaseEnded`].
    pub fn close(self) -> Operation<Tensor> {
        self.0.conclude();
        self.0
    }
}

/// The signal of a persistent put: a paired buffer has just been written. It is not written again
/// until this is dropped.
#[doc(alias = "put with signal")]
pub struct Arrival {
    node: Node,
    pair: Id,
    peer: Peer,
    name: Key,
    tensor: Option<Tensor>,
}

impl Arrival {
    /// Who wrote it.
    pub fn peer(&self) -> Peer {
        self.peer
    }

    /// The name of the pair.
    pub fn name(&self) -> &str {
        self.name.name()
    }

    /// The buffer.
    pub fn tensor(&self) -> &Tensor {
        self.tensor
            .as_ref()
            .expect("only dropping takes the tensor")
    }
}

impl Drop for Arrival {
    fn drop(&mut self) {
        self.tensor = None;
        if let Ok(mut engine) = self.node.driver().lock() {
            engine.free_pair(self.pair);
        }
    }
}

impl fmt::Debug for Arrival {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Arrival({} from {})", self.name, self.peer)
    }
}

impl Node {
    /// Makes `tensor` the buffer that `writer` fills with [`write_paired`](Self::write_paired) under
    /// this name. It may be any [part](Tensor::split) of registered memory.
    ///
    /// # Errors
    /// If the tensor is read-only, or this writer has a buffer of this name here already.
    pub fn pair(&self, writer: Peer, name: &str, tensor: Tensor) -> Result<PairedBuffer, Failure> {
        let op = Op::new("pair", Kind::Pair(PairState::default()), None);
        let op = op.with(writer).keyed(name.into());
        Ok(PairedBuffer(self.start_on(op, Some(tensor)).admitted()?.1))
    }

    /// Writes `tensor` into the buffer of this name at each of `readers`, and gives it back when it
    /// has left for all of them. On RDMA each is one WRITE with immediate.
    ///
    /// A write waits until its reader has made the pair and has dropped the last arrival. Writes to
    /// one buffer keep their order. One that fails after it has begun ends the pair.
    pub fn write_paired(
        &self,
        readers: &[Peer],
        name: &str,
        mut tensor: Tensor,
    ) -> Operation<Tensor> {
        let op = |reader| {
            self.op("write_paired", Kind::PairWrite(None))
                .with(reader)
                .keyed(name.into())
        };
        if let &[reader] = readers {
            return self.start_on(op(reader), Some(tensor));
        }
        // SAFETY: the handle keeps the tensor out of reach until every part is done.
        let parts = readers
            .iter()
            .map(|&reader| op(reader).over(LocalMemory::Owned(unsafe { tensor.alias() })));
        Operation::start_all(self, parts, its_tensor).keeping(tensor)
    }

    /// The next write to any of this node's paired buffers. If a pair has broken, as when its writer
    /// dies, one call fails with an error that names the writer and the buffer.
    pub fn next_arrival(&self) -> Operation<Arrival> {
        let op = self.op("next_arrival", Kind::Take(Topic::Arrivals));
        Operation::start(self, op, |node, completions| {
            let (peer, completion) = (its_peer(node, completions)?, &mut completions[0]);
            let (&Output::Arrival(pair), Some(name)) = (&completion.output, completion.key.take())
            else {
                return Err(ErrorKind::LeaseEnded.into());
            };
            Ok(Arrival {
                node: node.clone(),
                pair,
                peer,
                name,
                tensor: completion.memory.take_tensor(),
            })
        })
    }
}
