//! The fast path: handing chains of requests to the device.

use std::ffi::c_int;
use std::{io, ptr};

use super::request::Chainable;
use super::{QueuePair, ReceiveRequest, SendRequest};
use crate::raw;

pub(super) type PostFunction<Raw> =
    unsafe extern "C" fn(*mut raw::ibv_qp, *mut Raw, *mut *mut Raw) -> c_int;

/// A chain of requests that was not posted whole.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error(
    "posting failed after {posted} requests: {}; check the queue pair's state, its free slots, \
     and its segment and inline limits",
    self.cause()
)]
pub struct PostError {
    posted: usize,
    errno: c_int,
}

impl PostError {
    /// How many requests at the front of the chain are live, and so still own their memory. It is
    /// the whole chain if they were queued but the device could not be told.
    pub fn posted(&self) -> usize {
        self.posted
    }

    /// The provider's error. `ENOMEM` can mean a full queue or too many segments.
    pub fn cause(&self) -> io::Error {
        io::Error::from_raw_os_error(self.errno)
    }
}

impl QueuePair {
    /// Posts sends, READs and WRITEs, in order, with one doorbell. It allocates nothing.
    ///
    /// ```compile_fail,E0133
    /// # use verbs_core::*;
    /// fn post(queue_pair: &QueuePair, anywhere: Segment) {
    ///     let _ = queue_pair.post_send(&mut [SendRequest::send(1, anywhere)]);
    /// }
    /// ```
    ///
    /// # Errors
    /// If the device refuses a request, as when the queue is full. Those
    /// [before it](PostError::posted) are live, and the rest are not.
    ///
    /// # Safety
    ///
    /// Each segment belongs to the device until its request's completion, or a later one from the
    /// same queue, is polled, or until the queue pair is dropped. A timeout does not end that.
    /// Meanwhile the memory stays allocated and registered, nothing writes to it, and nothing reads
    /// the destination of a READ. Inline segments need only be readable during this call.
    ///
    /// The queue pair is not that of a [`BufferedQueuePair`](crate::BufferedQueuePair).
    #[inline]
    pub unsafe fn post_send(&self, requests: &mut [SendRequest<'_>]) -> Result<(), PostError> {
        // SAFETY: the function is this queue pair's own, and the caller vouches for the memory.
        unsafe { post_chain(self.post_send, self.as_raw(), requests) }
    }

    /// Posts receives, in order, with one doorbell. It allocates nothing.
    ///
    /// # Errors
    /// As [`post_send`](Self::post_send).
    ///
    /// # Safety
    ///
    /// Each segment stays allocated and registered, and is neither read nor written, until its
    /// request's completion is polled or the queue pair is dropped.
    ///
    /// The queue pair is not that of a [`BufferedQueuePair`](crate::BufferedQueuePair).
    #[inline]
    pub unsafe fn post_receive(
        &self,
        requests: &mut [ReceiveRequest<'_>],
    ) -> Result<(), PostError> {
        // SAFETY: the function is this queue pair's own, and the caller vouches for the memory.
        unsafe { post_chain(self.post_receive, self.as_raw(), requests) }
    }
}

/// # Safety
/// It is sound to call `post` with `queue_pair` and these requests.
#[inline]
unsafe fn post_chain<R: Chainable>(
    post: PostFunction<R::Raw>,
    queue_pair: *mut raw::ibv_qp,
    requests: &mut [R],
) -> Result<(), PostError> {
    let (first, len) = (requests.as_mut_ptr(), requests.len());
    if len == 0 {
        return Ok(());
    }
    let mut next = ptr::null_mut();
    for index in (0..len).rev() {
        // SAFETY: `index` is within the slice, which is borrowed uniquely.
        unsafe {
            R::link(first.add(index), next);
            next = first.add(index).cast();
        }
    }
    let mut refused = ptr::null_mut();
    // SAFETY: the chain is linked and ends in null; the rest is the caller's promise.
    let code = unsafe { post(queue_pair, first.cast(), &mut refused) };
    // Soft-iWARP can refuse a request and return 0; Soft-RoCE can fail without refusing any.
    if code == 0 && refused.is_null() {
        return Ok(());
    }
    Err(PostError {
        posted: match refused.addr().checked_sub(first.addr()) {
            Some(offset) => (offset / size_of::<R>()).min(len),
            None => len,
        },
        errno: if code == 0 {
            libc::EIO
        } else {
            code.saturating_abs()
        },
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Segment;

    /// A provider that refuses the request whose id is `REFUSED`, and returns `CODE`.
    unsafe extern "C" fn provider<const REFUSED: u64, const CODE: c_int>(
        _: *mut raw::ibv_qp,
        mut request: *mut raw::ibv_send_wr,
        refused: *mut *mut raw::ibv_send_wr,
    ) -> c_int {
        // SAFETY: `post_chain` passes a null-terminated list and a writable output.
        unsafe {
            while !request.is_null() && (*request).wr_id != REFUSED {
                request = (*request).next;
            }
            *refused = request;
        }
        CODE
    }

    fn post_four(provider: PostFunction<raw::ibv_send_wr>) -> Result<(), (usize, c_int)> {
        let mut chain = [0, 1, 2, 3].map(|id| SendRequest::send(id, Segment::EMPTY));
        // SAFETY: the providers here only walk the list.
        unsafe { post_chain(provider, ptr::null_mut(), &mut chain) }
            .map_err(|e| (e.posted(), e.errno))
    }

    #[test]
    fn a_refusal_says_how_many_requests_are_live() {
        assert_eq!(post_four(provider::<9, 0>), Ok(()));
        assert_eq!(
            post_four(provider::<0, { libc::EINVAL }>),
            Err((0, libc::EINVAL))
        );
        assert_eq!(
            post_four(provider::<3, { -libc::ENOMEM }>),
            Err((3, libc::ENOMEM))
        );
    }

    #[test]
    fn a_refusal_counts_even_if_the_provider_returns_success() {
        assert_eq!(post_four(provider::<2, 0>), Err((2, libc::EIO)));
    }

    #[test]
    fn a_failed_doorbell_leaves_the_whole_chain_live() {
        assert_eq!(
            post_four(provider::<9, { libc::EINVAL }>),
            Err((4, libc::EINVAL))
        );
    }

    #[test]
    fn an_empty_segment_is_left_out() {
        unsafe extern "C" fn count_segments(
            _: *mut raw::ibv_qp,
            request: *mut raw::ibv_send_wr,
            _: *mut *mut raw::ibv_send_wr,
        ) -> c_int {
            // SAFETY: `post_chain` passes at least one request.
            unsafe { (*request).num_sge }
        }
        let segments_in = |segment| {
            let mut chain = [SendRequest::send(0, segment)];
            // SAFETY: the provider follows no segment.
            let result = unsafe { post_chain(count_segments, ptr::null_mut(), &mut chain) };
            result.map_or_else(|error| error.errno, |()| 0)
        };
        assert_eq!(segments_in(Segment::new(4096, 0, 7)), 0);
        assert_eq!(segments_in(Segment::new(4096, 1, 7)), 1);
    }
}
