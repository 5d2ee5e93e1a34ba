//! Reliable-connection queue pairs.

mod buffered;
mod connect;
mod post;
mod request;
mod state;

use std::ptr::NonNull;

pub use buffered::{BufferedQueuePair, Finished, Refused, RequestId};
pub use connect::{ConnectParams, QueuePairAddress};
pub use post::PostError;
pub use request::{ReceiveRequest, Segment, SendRequest};
pub use state::QueuePairState;

use crate::error::{at_most, created};
use crate::fork::Creator;
use crate::{CompletionQueue, Error, ProtectionDomain, Result, raw};

/// The sizes of a queue pair. A device may grant more than was asked for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Capacity {
    /// The most sends, READs and WRITEs outstanding.
    pub send_depth: u32,
    /// The most receives outstanding.
    pub receive_depth: u32,
    /// The most segments in a send, READ or WRITE.
    pub send_segments: u32,
    /// The most segments in a receive.
    pub receive_segments: u32,
    /// The most bytes in an inline request.
    pub inline_bytes: u32,
}

impl Capacity {
    /// Queues of these depths, with one segment per request and no inline data.
    pub fn new(send_depth: u32, receive_depth: u32) -> Self {
        Self {
            send_depth,
            receive_depth,
            send_segments: 1,
            receive_segments: 1,
            inline_bytes: 0,
        }
    }

    /// Sets the most segments in a send-side request and in a receive.
    pub fn with_segments(self, send_segments: u32, receive_segments: u32) -> Self {
        Self {
            send_segments,
            receive_segments,
            ..self
        }
    }

    /// Sets the most bytes in an inline request. No query gives a device's limit: creation fails
    /// above it, so try again with less.
    pub fn with_inline_bytes(self, inline_bytes: u32) -> Self {
        Self {
            inline_bytes,
            ..self
        }
    }
}

/// A reliable-connection queue pair. Dropping it stops the device's work on its requests.
///
/// One that the driver cannot destroy is reset and leaked. If the driver refuses that too, and the
/// device is still there, the process aborts: the device could write memory that is no longer its own.
#[derive(Debug)]
pub struct QueuePair {
    raw: NonNull<raw::ibv_qp>,
    post_send: post::PostFunction<raw::ibv_send_wr>,
    post_receive: post::PostFunction<raw::ibv_recv_wr>,
    capacity: Capacity,
    completion_queues: [CompletionQueue; 2],
    domain: ProtectionDomain,
    creator: Creator,
}

// SAFETY: providers lock a queue while they post to it, and the kernel orders state changes.
unsafe impl Send for QueuePair {}
// SAFETY: as above.
unsafe impl Sync for QueuePair {}

impl ProtectionDomain {
    /// Makes a queue pair in the reset state. The two completion queues may be the same one.
    ///
    /// # Errors
    /// [`Error::OverLimit`] if `capacity` is more than the device allows,
    /// [`Error::InvalidArgument`] if a queue is of another context, and
    /// [`Error::LockedMemoryLimit`] or [`Error::Call`] if it cannot be made.
    pub fn create_queue_pair(
        &self,
        send_queue: &CompletionQueue,
        receive_queue: &CompletionQueue,
        capacity: Capacity,
    ) -> Result<QueuePair> {
        let context = self.context();
        if send_queue.context() != context || receive_queue.context() != context {
            return Err(Error::InvalidArgument(
                "the completion queue belongs to another context",
            ));
        }
        let limits = context.attributes()?;
        let depth = capacity.send_depth.max(capacity.receive_depth);
        at_most(
            "the queue depth",
            depth.into(),
            limits.max_queue_depth.into(),
        )?;
        let segments = capacity.send_segments.max(capacity.receive_segments);
        at_most(
            "the number of segments",
            segments.into(),
            limits.max_segments.into(),
        )?;

        let post_send = context
            .ops()
            .post_send
            .ok_or(Error::Unsupported("ibv_post_send"))?;
        let post_receive = context
            .ops()
            .post_recv
            .ok_or(Error::Unsupported("ibv_post_recv"))?;
        let mut attr = raw::ibv_qp_init_attr {
            send_cq: send_queue.as_raw(),
            recv_cq: receive_queue.as_raw(),
            qp_type: raw::IBV_QPT_RC,
            cap: raw::ibv_qp_cap {
                max_send_wr: capacity.send_depth,
                max_recv_wr: capacity.receive_depth,
                max_send_sge: capacity.send_segments,
                max_recv_sge: capacity.receive_segments,
                max_inline_data: capacity.inline_bytes,
            },
            ..Default::default()
        };
        // SAFETY: the domain and both queues are alive and share a context.
        let raw = created(unsafe { (context.functions().ibv_create_qp)(self.as_raw(), &mut attr) })
            .map_err(|cause| Error::creating_queue("ibv_create_qp", cause))?;
        Ok(QueuePair {
            raw,
            post_send,
            post_receive,
            capacity: Capacity::new(attr.cap.max_send_wr, attr.cap.max_recv_wr)
                .with_segments(attr.cap.max_send_sge, attr.cap.max_recv_sge)
                .with_inline_bytes(attr.cap.max_inline_data),
            completion_queues: [send_queue.clone(), receive_queue.clone()],
            domain: self.clone(),
            creator: Creator::current(),
        })
    }
}

impl QueuePair {
    /// The number that peers and completions know the queue pair by.
    #[inline]
    pub fn number(&self) -> u32 {
        // SAFETY: the queue pair is alive, and its number never changes.
        unsafe { (*self.as_raw()).qp_num }
    }

    /// The sizes that the device granted.
    #[inline]
    pub fn capacity(&self) -> Capacity {
        self.capacity
    }

    /// The domain that the queue pair belongs to.
    pub fn protection_domain(&self) -> &ProtectionDomain {
        &self.domain
    }

    /// The C object, which lives as long as `self`.
    #[inline]
    pub fn as_raw(&self) -> *mut raw::ibv_qp {
        self.raw.as_ptr()
    }

    /// Stops a queue pair that could not be destroyed. Leaking its buffers would not do, since
    /// some may be borrowed, and a peer can write to any memory that is registered in the domain.
    #[cold]
    fn stop_for_good(&self) {
        std::mem::forget((self.completion_queues.clone(), self.domain.clone()));
        let attr = raw::ibv_qp_attr {
            qp_state: raw::IBV_QPS_RESET,
            ..Default::default()
        };
        match self.modify(attr, raw::IBV_QP_STATE) {
            Ok(()) => {}
            // The device has been removed, and the kernel destroys its objects.
            Err(Error::Transition { cause, .. })
                if matches!(cause.raw_os_error(), Some(libc::EIO | libc::ENODEV)) => {}
            Err(error) => {
                let log = || tracing::error!(%error, "aborting, as a queue pair cannot be stopped");
                // A subscriber's panic must not unwind past the abort.
                let _logged = std::panic::catch_unwind(std::panic::AssertUnwindSafe(log));
                std::process::abort();
            }
        }
    }
}

impl Drop for QueuePair {
    fn drop(&mut self) {
        let destroy_qp = self.domain.context().functions().ibv_destroy_qp;
        self.creator.destroy("ibv_destroy_qp", || {
            // SAFETY: the queue pair is alive. Events were acknowledged when they were taken, so
            // the call does not wait.
            let code = unsafe { destroy_qp(self.as_raw()) };
            if code != 0 {
                self.stop_for_good();
            }
            code
        });
    }
}
