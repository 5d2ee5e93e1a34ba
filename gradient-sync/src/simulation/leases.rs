//! Memory lent between simulated ranks. A transfer copies at once, and ends later.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use parking_lot::Mutex;
use tensor_transport::communicator::{Access, Mapping, Span, copy};
use tensor_transport::{ErrorKind, Result};

use super::channel::{Communicator, until};
use super::clock::Tick;

pub(crate) struct Piece {
    local: usize,
    remote: usize,
    len: usize,
}

impl Piece {
    pub fn new(local: usize, remote: usize, len: usize) -> Self {
        Self { local, remote, len }
    }
}

pub(crate) struct Lease {
    span: Span,
    is_writable: bool,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    is_revoked: bool,
    last_transfer_ends: Tick,
    is_success: bool,
    /// When the owner hears that the holder has let go.
    released: Option<Tick>,
}

impl Lease {
    pub fn len(&self) -> usize {
        self.span.len()
    }

    pub fn is_writable(&self) -> bool {
        self.is_writable
    }
}

fn verdict(is_success: bool) -> Result<()> {
    (is_success.then_some(())).ok_or_else(|| ErrorKind::LeaseEnded.into())
}

impl Communicator {
    /// # Safety
    /// `span` is valid until the loan is dropped.
    pub async unsafe fn expose(
        &self,
        to: usize,
        lane: u64,
        span: Span,
        grant: Access,
    ) -> Result<Exposed> {
        let lease = Arc::new(Lease {
            span,
            is_writable: matches!(grant, Access::Write(_)),
            state: Mutex::default(),
        });
        let (network, path) = (&self.network, self.path(self.rank(), to, lane));
        network.traffic_with(path.from, path.to).leases += 1;
        network.leases.send(&network.clock, path, lease.clone());
        Ok(Exposed {
            communicator: self.clone(),
            lease,
        })
    }

    pub async fn attach(&self, from: usize, lane: u64) -> Result<Window> {
        let (network, path) = (&self.network, self.path(from, self.rank(), lane));
        Ok(Window {
            lease: until(|| network.leases.receive(&network.clock, path)).await,
            communicator: self.clone(),
            owner: path.from,
        })
    }

    fn poll_until(&self, at: Option<Tick>, is_success: bool) -> Poll<Result<()>> {
        match at {
            Some(at) if at <= self.network.clock.now() => Poll::Ready(verdict(is_success)),
            _ => Poll::Pending,
        }
    }
}

pub(crate) struct Exposed {
    communicator: Communicator,
    lease: Arc<Lease>,
}

impl Exposed {
    pub fn is_writable(&self) -> bool {
        self.lease.is_writable
    }

    pub fn is_direct(&self) -> bool {
        true
    }
}

impl Future for Exposed {
    type Output = Result<()>;

    fn poll(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<Result<()>> {
        let state = self.lease.state.lock();
        self.communicator
            .poll_until(state.released, state.is_success)
    }
}

impl Drop for Exposed {
    fn drop(&mut self) {
        self.lease.state.lock().is_revoked = true;
    }
}

pub(crate) struct Transfer {
    communicator: Communicator,
    ends: Tick,
    is_success: bool,
}

impl Future for Transfer {
    type Output = Result<()>;

    fn poll(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<Result<()>> {
        self.communicator
            .poll_until(Some(self.ends), self.is_success)
    }
}

pub(crate) struct Window {
    communicator: Communicator,
    owner: usize,
    lease: Arc<Lease>,
}

impl Window {
    pub fn lease(&self) -> &Lease {
        &self.lease
    }

    pub fn mapping(&self) -> Option<&Mapping> {
        None
    }

    /// # Safety
    /// `local` is valid and writable.
    pub unsafe fn read(&self, local: Span, pieces: &[Piece]) -> Transfer {
        // SAFETY: passed on to the caller.
        unsafe { self.transfer(&local, pieces, false) }
    }

    /// # Safety
    /// `local` is valid.
    pub unsafe fn write(&self, local: Span, pieces: &[Piece]) -> Transfer {
        assert!(self.lease.is_writable);
        // SAFETY: passed on to the caller.
        unsafe { self.transfer(&local, pieces, true) }
    }

    unsafe fn transfer(&self, local: &Span, pieces: &[Piece], writes: bool) -> Transfer {
        let Communicator { network, own, .. } = &self.communicator;
        let mut traffic = network.traffic_with(*own, self.owner);
        let mut state = self.lease.state.lock();
        traffic.transfers += 1;
        for piece in pieces.iter().filter(|_| !state.is_revoked) {
            let here = local.part(piece.local, piece.len).unwrap();
            let there = self.lease.span.part(piece.remote, piece.len).unwrap();
            let (from, to, count) = match writes {
                true => (here, there, &mut traffic.bytes_written),
                false => (there, here, &mut traffic.bytes_read),
            };
            *count += piece.len as u64;
            // SAFETY: the caller vouches for one end and the loan for the other, and no other rank
            // is running.
            unsafe { copy(&from, &to) }.unwrap();
        }
        let ends = network.clock.arrival(0, *own);
        state.last_transfer_ends = state.last_transfer_ends.max(ends);
        Transfer {
            communicator: self.communicator.clone(),
            ends,
            is_success: !state.is_revoked,
        }
    }

    pub fn check(&self) -> Result<()> {
        verdict(!self.lease.state.lock().is_revoked)
    }

    pub fn release(self) -> Result<()> {
        self.check()?;
        self.lease.state.lock().is_success = true;
        Ok(())
    }
}

impl Drop for Window {
    fn drop(&mut self) {
        let (mut state, clock) = (self.lease.state.lock(), &self.communicator.network.clock);
        state.released = Some(clock.arrival(state.last_transfer_ends, self.owner));
    }
}
