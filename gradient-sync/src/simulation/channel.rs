//! The calls of [`tensor_transport::communicator::Communicator`], over the simulated network.

use std::fmt::Display;
use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use tensor_transport::communicator::Watchdog;
use tensor_transport::{DType, Error, ErrorKind, Layout, Node, Peer, Pool, Result, Tensor};

use super::network::{Network, Path};

#[derive(Clone)]
pub(crate) struct Communicator {
    pub(super) network: Arc<Network>,
    /// This rank's number in the whole simulation.
    pub(super) own: usize,
    node: Node,
    id: u64,
    members: Vec<Peer>,
    rank: usize,
}

/// Waits until `attempt` gives a value.
pub(super) async fn until<T>(mut attempt: impl FnMut() -> Option<T>) -> T {
    poll_fn(|_| attempt().map_or(Poll::Pending, Poll::Ready)).await
}

impl Communicator {
    pub const MESSAGE_LIMIT: usize = tensor_transport::communicator::Communicator::MESSAGE_LIMIT;

    pub fn new(node: &Node, id: u64, members: Vec<Peer>) -> Result<Self> {
        let (network, own) = super::seat();
        let peer = super::peer(own);
        let rank = members.iter().position(|&it| it == peer);
        Ok(Self {
            rank: rank.ok_or_else(|| ErrorKind::Refused("this rank is no member".into()))?,
            node: node.clone(),
            network,
            own,
            id,
            members,
        })
    }

    pub fn rank(&self) -> usize {
        self.rank
    }

    pub fn size(&self) -> usize {
        self.members.len()
    }

    pub fn node(&self) -> &Node {
        &self.node
    }

    pub fn member(&self, rank: usize) -> Peer {
        self.members[rank]
    }

    pub fn message_limit(&self, _rank: usize) -> usize {
        Self::MESSAGE_LIMIT
    }

    /// Real time means nothing here.
    pub fn deadline(&self) -> Option<Watchdog> {
        None
    }

    pub fn progress(&self) {}

    pub fn set_timeout(&self, _timeout: std::time::Duration) {}

    pub fn leave(&self) {
        self.seal("this rank has left it");
    }

    pub async fn allocate(&self, pool: &Pool, len: usize) -> Result<Tensor> {
        Tensor::from_buffer(pool.alloc(len)?, Layout::new(DType::U8, [len])?)
    }

    pub fn start_numbering(&self) {}

    /// Nobody knows when a simulated rank has let go.
    pub fn await_release(&self) -> bool {
        false
    }

    pub async fn released(&self) -> bool {
        false
    }

    /// Every rank is within reach from the start.
    pub fn connect(&self, _rank: usize) {}

    /// No lease needs its owner to serve it.
    pub async fn yield_now(&self) {}

    pub fn wake_later(&self, waker: Waker) {
        waker.wake();
    }

    pub(super) fn path(&self, from: usize, to: usize, lane: u64) -> Path {
        let [from, to] = [from, to].map(|rank| self.network.numbers[&self.members[rank]]);
        Path {
            communicator: self.id,
            lane,
            from,
            to,
        }
    }

    pub async fn send(&self, to: usize, lane: u64, head: &[u8], payload: &[u8]) -> Result<()> {
        let (path, letter) = (self.path(self.rank, to, lane), [head, payload].concat());
        assert!(letter.len() <= Self::MESSAGE_LIMIT);
        let mut traffic = self.network.traffic_with(path.from, path.to);
        traffic.letters += 1;
        traffic.letter_bytes += letter.len() as u64;
        for letter in self.network.forger.lock()(letter) {
            self.network.letters.send(&self.network.clock, path, letter);
        }
        Ok(())
    }

    fn next_letter(&self, from: usize, lane: u64) -> Option<Vec<u8>> {
        let path = self.path(from, self.rank, lane);
        self.network.letters.receive(&self.network.clock, path)
    }

    pub async fn recv<T>(
        &self,
        from: usize,
        lane: u64,
        read: impl FnOnce(&[u8]) -> T,
    ) -> Result<T> {
        Ok(read(&until(|| self.next_letter(from, lane)).await))
    }

    pub fn try_recv<T>(
        &self,
        from: usize,
        lane: u64,
        read: impl Fn(&[u8]) -> T,
    ) -> Result<Option<T>> {
        Ok(self.next_letter(from, lane).map(|letter| read(&letter)))
    }

    pub fn run<T>(
        &self,
        operation: &'static str,
        call: &(dyn Display + Sync),
        work: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        let mut work = pin!(self.supervise(operation, call, None, work));
        self.wait(
            || match work.as_mut().poll(&mut Context::from_waker(Waker::noop())) {
                Poll::Ready(result) => Some(result),
                Poll::Pending => None,
            },
        )
    }

    /// Advances this rank's tasks and the clock until `check` gives a value.
    pub(super) fn wait<T>(&self, mut check: impl FnMut() -> Option<T>) -> T {
        loop {
            self.network.tasks[self.own].poll();
            if let Some(value) = check() {
                return value;
            }
            self.network.clock.sleep(self.own);
        }
    }

    pub async fn supervise<T>(
        &self,
        operation: &'static str,
        _call: &(dyn Display + Sync),
        _watchdog: Option<Watchdog>,
        work: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        self.poison().map_or(Ok(()), Err)?;
        let mut work = pin!(work);
        let outcome = poll_fn(|context| match work.as_mut().poll(context) {
            Poll::Pending => (self.poison().or_else(|| self.timeout()))
                .map_or(Poll::Pending, |error| Poll::Ready(Err(error))),
            ready => ready,
        });
        (outcome.await).inspect_err(|error| drop(self.abort(operation, &error.to_string())))
    }

    pub(super) fn timeout(&self) -> Option<Error> {
        let has_stalled = self.network.clock.has_stalled();
        has_stalled.then(|| ErrorKind::Timeout(self.node.timeout()).into())
    }

    fn poison(&self) -> Option<Error> {
        let (at, reason) = self
            .network
            .poison
            .lock()
            .get(&(self.id, self.own))?
            .clone();
        (at <= self.network.clock.now()).then(|| ErrorKind::Poisoned(reason).into())
    }

    pub fn has_failed(&self) -> bool {
        self.poison().is_some()
    }

    pub fn seal(&self, reason: &str) {
        let mut poison = self.network.poison.lock();
        poison.insert((self.id, self.own), (0, reason.into()));
    }

    pub fn abort(&self, _operation: &'static str, reason: &str) -> Error {
        self.seal(reason);
        let Network {
            clock,
            numbers,
            poison,
            ..
        } = &*self.network;
        for rank in self.members.iter().map(|member| numbers[member]) {
            let news = || (clock.arrival(0, rank), reason.into());
            poison.lock().entry((self.id, rank)).or_insert_with(news);
        }
        ErrorKind::Aborted(reason.into()).into()
    }
}
