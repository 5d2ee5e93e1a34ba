//! Running futures on the calling thread, while the node's own thread moves the bytes.

use std::future::poll_fn;
use std::pin::pin;
use std::task::{Context, Poll};
use std::thread;
use std::time::{Duration, Instant};

use cm_endpoint::suspension::overslept;

use crate::{Result, interrupt};

/// A future is polled at least this often, so it needs no timer of its own.
pub(super) const TICK: Duration = Duration::from_millis(50);

pub(super) fn block_on<T>(future: impl Future<Output = Result<T>>) -> Result<T> {
    let (mut future, waker) = (pin!(future), interrupt::unparker());
    loop {
        if let Poll::Ready(outcome) = future.as_mut().poll(&mut Context::from_waker(&waker)) {
            return outcome;
        }
        interrupt::poll()?;
        thread::park_timeout(TICK);
    }
}

/// What `future` gives, unless `time` passes first. Time for which the process is stopped does not count.
pub(super) async fn within<T>(time: Duration, future: impl Future<Output = T>) -> Option<T> {
    let (mut future, mut last_poll, mut passed) = (pin!(future), Instant::now(), Duration::ZERO);
    poll_fn(|context| {
        let now = Instant::now();
        passed += (now - last_poll) - overslept(last_poll + 10 * TICK, now);
        last_poll = now;
        match future.as_mut().poll(context) {
            Poll::Pending if passed >= time => Poll::Ready(None),
            poll => poll.map(Some),
        }
    })
    .await
}

/// For a condition that a future beside this one makes true.
pub(super) async fn until(condition: impl Fn() -> bool) {
    poll_fn(|_| {
        if condition() {
            Poll::Ready(())
        } else {
            Poll::Pending
        }
    })
    .await;
}
