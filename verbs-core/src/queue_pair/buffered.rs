//! The safe way to post: the queue pair holds each buffer while the device does.

use std::fmt;
use std::ops::Range;
use std::time::Instant;

use slab::Slab;

use super::{Capacity, PostError, QueuePair, ReceiveRequest, Segment, SendRequest};
use crate::{
    Completed, CompletionChannel, CompletionError, CompletionQueue, Error, ProtectionDomain,
    RegisteredBuffer, RemoteAddress, Result, WorkCompletion,
};

/// Tells the requests of one [`BufferedQueuePair`] apart. It is never reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RequestId(u64);

/// A request that has ended, with its buffer.
#[derive(Debug)]
#[non_exhaustive]
pub struct Finished<B = Vec<u8>> {
    /// What posting the request returned.
    pub id: RequestId,
    /// How it ended.
    pub result: Result<Completed, CompletionError>,
    /// The buffer, which the device no longer uses.
    pub buffer: RegisteredBuffer<B>,
}

/// A request that could not be posted.
#[derive(thiserror::Error)]
#[error("{error}")]
#[non_exhaustive]
pub struct Refused<B = Vec<u8>> {
    /// Why.
    pub error: Error,
    /// The buffer, unless the request was queued in spite of the error. Then the queue pair keeps
    /// it until the request completes.
    pub buffer: Option<Box<RegisteredBuffer<B>>>,
}

impl<B> fmt::Debug for Refused<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Refused").field(&self.error).finish()
    }
}

#[derive(Clone, Copy)]
enum Side {
    Send,
    Receive,
}

struct InFlight<B> {
    id: RequestId,
    side: Side,
    buffer: RegisteredBuffer<B>,
}

/// A queue pair that takes buffers by value and gives them back with their completions.
///
/// It has a completion queue of its own, which cannot overrun. Dropping it stops the device before
/// it frees the buffers in flight; forgetting it leaks them.
pub struct BufferedQueuePair<B = Vec<u8>> {
    // Declared first, so that it is destroyed before the buffers are.
    queue_pair: QueuePair,
    in_flight: Slab<InFlight<B>>,
    completions: CompletionQueue,
    channel: CompletionChannel,
    /// Indexed by `Side`.
    free_slots: [u32; 2],
    next_id: u64,
}

impl<B> BufferedQueuePair<B> {
    /// Makes a queue pair in the reset state. Connect it through [`queue_pair`](Self::queue_pair).
    ///
    /// # Errors
    /// As [`ProtectionDomain::create_queue_pair`], or if its completion queue cannot be made.
    pub fn new(domain: &ProtectionDomain, capacity: Capacity) -> Result<Self> {
        let context = domain.context();
        let slots = capacity.send_depth.saturating_add(capacity.receive_depth);
        let channel = context.create_completion_channel()?;
        let completions = context.create_completion_queue(slots, Some(&channel))?;
        Ok(Self {
            queue_pair: domain.create_queue_pair(&completions, &completions, capacity)?,
            in_flight: Slab::with_capacity(slots as usize),
            completions,
            channel,
            free_slots: [capacity.send_depth, capacity.receive_depth],
            next_id: 0,
        })
    }

    /// The queue pair itself, to connect, query or close.
    pub fn queue_pair(&self) -> &QueuePair {
        &self.queue_pair
    }

    /// How many requests have not been given back yet.
    pub fn in_flight(&self) -> usize {
        self.in_flight.len()
    }

    /// Takes the peer's next message into `buffer[range]`.
    ///
    /// # Errors
    /// Gives the buffer back with [`Error::QueueFull`], with [`Error::InvalidArgument`] if `range`
    /// is outside it or it is of another domain, or with [`Error::Post`] if the device refuses.
    pub fn receive(
        &mut self,
        buffer: RegisteredBuffer<B>,
        range: Range<usize>,
    ) -> Result<RequestId, Refused<B>> {
        self.submit(Side::Receive, buffer, range, |queue_pair, key, segment| {
            // SAFETY: `submit` holds the buffer until this request completes.
            unsafe { queue_pair.post_receive(&mut [ReceiveRequest::new(key, segment)]) }
        })
    }

    /// Sends `buffer[range]`, and perhaps an immediate value, into the peer's next receive.
    ///
    /// # Errors
    /// As [`receive`](Self::receive).
    pub fn send(
        &mut self,
        buffer: RegisteredBuffer<B>,
        range: Range<usize>,
        immediate: Option<u32>,
    ) -> Result<RequestId, Refused<B>> {
        self.submit_send(buffer, range, |key, segment| match immediate {
            Some(value) => SendRequest::send_with_immediate(key, segment, value),
            None => SendRequest::send(key, segment),
        })
    }

    /// Fills `buffer[range]` from the peer's memory.
    ///
    /// # Errors
    /// As [`receive`](Self::receive).
    pub fn read(
        &mut self,
        buffer: RegisteredBuffer<B>,
        range: Range<usize>,
        source: RemoteAddress,
    ) -> Result<RequestId, Refused<B>> {
        self.submit_send(buffer, range, |key, segment| {
            SendRequest::read(key, segment, source)
        })
    }

    /// Copies `buffer[range]` into the peer's memory. An immediate value uses up one of the peer's
    /// receives, and so tells it that the bytes have arrived.
    ///
    /// # Errors
    /// As [`receive`](Self::receive).
    pub fn write(
        &mut self,
        buffer: RegisteredBuffer<B>,
        range: Range<usize>,
        destination: RemoteAddress,
        immediate: Option<u32>,
    ) -> Result<RequestId, Refused<B>> {
        self.submit_send(buffer, range, |key, segment| match immediate {
            Some(value) => SendRequest::write_with_immediate(key, segment, destination, value),
            None => SendRequest::write(key, segment, destination),
        })
    }

    /// Gives back one request that has ended, if there is any.
    ///
    /// # Errors
    /// If the completion queue has failed, or holds a request that was not posted through this
    /// value. A request's own failure is in [`Finished::result`].
    pub fn poll(&mut self) -> Result<Option<Finished<B>>> {
        let mut entries = [WorkCompletion::default()];
        let Some(completion) = self.completions.poll(&mut entries)?.first() else {
            return Ok(None);
        };
        let InFlight { id, side, buffer } = self
            .in_flight
            .try_remove(completion.id() as usize)
            .ok_or(Error::InvalidArgument(
                "a request was posted behind a BufferedQueuePair's back",
            ))?;
        self.free_slots[side as usize] += 1;
        Ok(Some(Finished {
            id,
            result: completion.result(),
            buffer,
        }))
    }

    /// Like [`poll`](Self::poll), but sleeps. `None` means that the deadline passed; the requests
    /// are then still in flight.
    ///
    /// # Errors
    /// As [`poll`](Self::poll), or if the completion channel fails.
    pub fn wait(&mut self, deadline: Instant) -> Result<Option<Finished<B>>> {
        let mut armed = false;
        loop {
            if let Some(finished) = self.poll()? {
                return Ok(Some(finished));
            }
            if !armed {
                self.completions.arm()?;
            } else if self.channel.next_event(deadline)?.is_none() {
                return Ok(None);
            }
            armed = !armed;
        }
    }

    fn submit_send(
        &mut self,
        buffer: RegisteredBuffer<B>,
        range: Range<usize>,
        build: impl FnOnce(u64, Segment) -> SendRequest<'static>,
    ) -> Result<RequestId, Refused<B>> {
        self.submit(Side::Send, buffer, range, |queue_pair, key, segment| {
            // SAFETY: `submit` holds the buffer until this request completes.
            unsafe { queue_pair.post_send(&mut [build(key, segment).signalled(true)]) }
        })
    }

    fn submit(
        &mut self,
        side: Side,
        buffer: RegisteredBuffer<B>,
        range: Range<usize>,
        post: impl FnOnce(&QueuePair, u64, Segment) -> Result<(), PostError>,
    ) -> Result<RequestId, Refused<B>> {
        let refuse = |error, buffer| {
            Err(Refused {
                error,
                buffer: Some(Box::new(buffer)),
            })
        };
        let segment = match self.admit(side, &buffer, range) {
            Ok(segment) => segment,
            Err(error) => return refuse(error, buffer),
        };
        let id = RequestId(self.next_id);
        self.next_id += 1;
        let key = self.in_flight.insert(InFlight { id, side, buffer });
        match post(&self.queue_pair, key as u64, segment) {
            Err(error) if error.posted() == 0 => {
                refuse(error.into(), self.in_flight.remove(key).buffer)
            }
            result => {
                self.free_slots[side as usize] -= 1;
                result.map(|()| id).map_err(|error| Refused {
                    error: error.into(),
                    buffer: None,
                })
            }
        }
    }

    fn admit(
        &self,
        side: Side,
        buffer: &RegisteredBuffer<B>,
        range: Range<usize>,
    ) -> Result<Segment> {
        let region = buffer.region();
        // In another domain the same key could name somebody else's memory.
        if region.protection_domain() != self.queue_pair.protection_domain() {
            return Err(Error::InvalidArgument(
                "the buffer is registered in another protection domain",
            ));
        }
        if range.start > range.end || range.end > region.byte_len() {
            return Err(Error::InvalidArgument("the range is outside the buffer"));
        }
        let len = u32::try_from(range.len())
            .map_err(|_| Error::InvalidArgument("one request cannot move 4 GiB or more"))?;
        if self.free_slots[side as usize] == 0 {
            return Err(Error::QueueFull);
        }
        Ok(Segment::new(
            region.address() + range.start as u64,
            len,
            region.lkey(),
        ))
    }
}

impl<B> fmt::Debug for BufferedQueuePair<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("BufferedQueuePair")
            .field("number", &self.queue_pair.number())
            .field("in_flight", &self.in_flight())
            .finish_non_exhaustive()
    }
}
