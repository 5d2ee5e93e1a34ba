//! The same steps for callers without an event loop: each waits, up to a deadline.

use std::net::{IpAddr, SocketAddr};
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use verbs_core::QueuePair;

use super::error::{CmError, Result};
use super::{BoundDevice, CmEvent, CmId, CmListener, ConnectOptions, ConnectRequest};
use crate::handshake::sleep_until_readable;

impl CmListener {
    /// Waits for a request. `None` means that the deadline passed.
    ///
    /// # Errors
    /// As [`try_next_request`](Self::try_next_request).
    pub fn next_request(&mut self, deadline: Instant) -> Result<Option<ConnectRequest>> {
        wait(self, deadline, Self::try_next_request)
    }
}

impl CmId {
    /// Waits for an event. `None` means that the deadline passed.
    ///
    /// # Errors
    /// As [`try_next_event`](Self::try_next_event).
    pub fn next_event(&mut self, deadline: Instant) -> Result<Option<CmEvent>> {
        wait(self, deadline, Self::try_next_event)
    }

    /// Resolves the address and the route, and names the device to make the queue pair on.
    ///
    /// # Errors
    /// [`CmError::NoRoute`] if no RDMA device leads to `peer`, and [`CmError::TimedOut`] at the
    /// deadline.
    pub fn resolve(
        &mut self,
        source: Option<IpAddr>,
        peer: SocketAddr,
        deadline: Instant,
    ) -> Result<BoundDevice> {
        self.start_resolve_address(source, peer, remaining(deadline))?;
        self.wait_for(
            CmEvent::AddressResolved,
            "resolving the address of",
            deadline,
        )?;
        self.start_resolve_route(remaining(deadline))?;
        self.wait_for(CmEvent::RouteResolved, "finding a route to", deadline)?;
        self.resolved_device()
    }

    /// Connects a resolved id, and returns the listener's private data, padded with zeros.
    ///
    /// # Errors
    /// [`CmError::NotListening`], [`CmError::Rejected`] or [`CmError::Unreachable`] if the peer
    /// does not accept, and [`CmError::TimedOut`] at the deadline. Otherwise as
    /// [`start_connect`](Self::start_connect).
    pub fn connect(
        &mut self,
        queue_pair: &QueuePair,
        options: &ConnectOptions<'_>,
        deadline: Instant,
    ) -> Result<Vec<u8>> {
        self.start_connect(queue_pair, options)?;
        loop {
            if let CmEvent::Accepted { private_data } = self.next_step("connecting to", deadline)? {
                self.finish_connect(queue_pair)?;
                return Ok(private_data);
            }
        }
    }

    /// Accepts a request, and waits until the peer confirms.
    ///
    /// # Errors
    /// [`CmError::Rejected`], [`CmError::Unreachable`] or [`CmError::Disconnected`] if the peer
    /// does not confirm, and [`CmError::TimedOut`] at the deadline. Otherwise as
    /// [`start_accept`](Self::start_accept).
    pub fn accept(
        &mut self,
        queue_pair: &QueuePair,
        options: &ConnectOptions<'_>,
        deadline: Instant,
    ) -> Result<()> {
        self.start_accept(queue_pair, options)?;
        self.wait_for(CmEvent::Established, "accepting", deadline)
    }

    /// Flushes the queue pair, tells the peer, and waits until the peer has disconnected too.
    ///
    /// # Errors
    /// [`CmError::TimedOut`] at the deadline. Otherwise as
    /// [`start_disconnect`](Self::start_disconnect).
    pub fn disconnect(&mut self, queue_pair: &QueuePair, deadline: Instant) -> Result<()> {
        self.start_disconnect(queue_pair)?;
        while !self.disconnected {
            self.event_in_time("disconnecting from", deadline)?;
        }
        Ok(())
    }

    fn wait_for(&mut self, wanted: CmEvent, step: &'static str, deadline: Instant) -> Result<()> {
        while self.next_step(step, deadline)? != wanted {}
        Ok(())
    }

    fn next_step(&mut self, step: &'static str, deadline: Instant) -> Result<CmEvent> {
        match self.event_in_time(step, deadline)? {
            CmEvent::Disconnected => Err(CmError::Disconnected { peer: self.peer }),
            event => Ok(event),
        }
    }

    fn event_in_time(&mut self, step: &'static str, deadline: Instant) -> Result<CmEvent> {
        let peer = self.peer;
        self.next_event(deadline)?
            .ok_or(CmError::TimedOut { step, peer })
    }
}

fn wait<S: AsFd, T>(
    source: &mut S,
    deadline: Instant,
    try_next: fn(&mut S) -> Result<Option<T>>,
) -> Result<Option<T>> {
    loop {
        let next = try_next(source)?;
        if next.is_some() || remaining(deadline).is_zero() {
            return Ok(next);
        }
        sleep_until_readable(source.as_fd(), Some(deadline));
    }
}

fn remaining(deadline: Instant) -> Duration {
    deadline.saturating_duration_since(Instant::now())
}
