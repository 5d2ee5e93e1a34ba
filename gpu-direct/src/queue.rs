//! The streams that carry this crate's copies, with an event after each.

use std::collections::VecDeque;
use std::ops::Index;
use std::ptr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use mr_registry::device::{Way, late, poll, timeout};
use parking_lot::Mutex;

use crate::driver::{Context, Handle, address, check_not_forked, cuda, sys};
use crate::stream::{NON_BLOCKING, RawEvent, is_idle};
use crate::{Error, Result};

/// Above the default of 0, for copies within a device, which may run as kernels. The driver clamps it.
const PRIORITY: i32 = -1;

pub(crate) struct Queues([Queue; 3]);

impl Queues {
    pub fn new(context: Context) -> Result<Self> {
        Ok(Self([
            Queue::new(context)?,
            Queue::new(context)?,
            Queue::new(context)?,
        ]))
    }
}

impl Index<Way> for Queues {
    type Output = Queue;

    fn index(&self, way: Way) -> &Queue {
        &self.0[way as usize]
    }
}

/// Its jobs are numbered from 1. When a call fails, the stream has stopped touching memory, or
/// has been reported as [late].
pub(crate) struct Queue {
    context: Context,
    stream: Handle<sys::CUstream_st>,
    jobs: Mutex<Jobs>,
    is_late: AtomicBool,
}

#[derive(Default)]
struct Jobs {
    done: u64,
    /// The jobs after `done`, in order.
    running: VecDeque<Job>,
    spare: Vec<RawEvent>,
}

#[derive(Clone, Copy)]
struct Job {
    end: RawEvent,
    started: Instant,
}

impl Job {
    fn is_done(self) -> Result<bool> {
        let is_due = self.started.elapsed() >= timeout();
        match self.end.is_passed()? {
            false if is_due => Err(mr_registry::Error::Late(timeout()).into()),
            is_done => Ok(is_done),
        }
    }
}

impl Jobs {
    /// A job that is not known to be done.
    fn get(&self, number: u64) -> Option<Job> {
        let index = number.checked_sub(self.done + 1)?;
        self.running.get(index as usize).copied()
    }

    fn finish_through(&mut self, number: u64) {
        let count = number.saturating_sub(self.done);
        (self.spare).extend(self.running.drain(..count as usize).map(|job| job.end));
        self.done += count;
    }

    fn take_event(&mut self) -> Result<RawEvent> {
        // Nobody need ask about a job, so its event must come back without that.
        if self.spare.is_empty()
            && let Some(oldest) = self.running.front()
            && oldest.end.is_passed()?
        {
            self.finish_through(self.done + 1);
        }
        self.spare.pop().map_or_else(RawEvent::new, Ok)
    }
}

impl Queue {
    fn new(context: Context) -> Result<Self> {
        let mut stream = ptr::null_mut();
        // SAFETY: the call only stores its answer.
        context.run(|| unsafe {
            cuda!(cuStreamCreateWithPriority(
                &mut stream,
                NON_BLOCKING,
                PRIORITY
            ))
        })?;
        Ok(Self {
            context,
            stream: Handle(stream),
            jobs: Mutex::default(),
            is_late: AtomicBool::new(false),
        })
    }

    /// Lets `enqueue` add one job to the stream, and returns its number.
    pub fn start(&'static self, enqueue: impl FnOnce(sys::CUstream) -> Result<()>) -> Result<u64> {
        self.run(|| {
            late::check()?;
            let mut jobs = self.jobs.lock();
            let event = jobs.take_event()?;
            // SAFETY: the stream is never destroyed.
            let recorded =
                enqueue(self.stream.0).and_then(|()| unsafe { event.record(self.stream.0) });
            recorded.inspect_err(|_| jobs.spare.push(event))?;
            jobs.running.push_back(Job {
                end: event,
                started: Instant::now(),
            });
            Ok(jobs.done + jobs.running.len() as u64)
        })
    }

    pub fn is_done(&'static self, number: u64) -> Result<bool> {
        self.ask(number, Job::is_done)
    }

    pub fn wait(&'static self, number: u64) -> Result<()> {
        // The job has its own deadline.
        let wait = |job: Job| poll(Duration::MAX, || job.is_done());
        self.ask(number, wait).map(drop)
    }

    fn ask(&'static self, number: u64, is_done: impl FnOnce(Job) -> Result<bool>) -> Result<bool> {
        check_not_forked()?;
        let Some(job) = self.jobs.lock().get(number) else {
            return Ok(true);
        };
        // If another thread recycles the event meanwhile, it marks a later job of the same stream.
        let is_done = self.run(|| is_done(job))?;
        if is_done {
            self.jobs.lock().finish_through(number);
        }
        Ok(is_done)
    }

    fn run<T>(&'static self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        check_not_forked()?;
        self.context.run(work).inspect_err(|error| {
            let patience = match error {
                Error::Memory(mr_registry::Error::Late(_)) => Duration::ZERO,
                _ => timeout(),
            };
            if !self.drain(patience) && !self.is_late.swap(true, Ordering::AcqRel) {
                late::report(|| {
                    let is_over = self.drain(Duration::ZERO);
                    self.is_late.store(!is_over, Ordering::Release);
                    is_over
                });
            }
        })
    }

    /// Returns whether the stream has stopped touching memory within `patience`.
    fn drain(&self, patience: Duration) -> bool {
        // SAFETY: the stream is never destroyed.
        let drain = || poll(patience, || unsafe { is_idle(self.stream.0) });
        // A stream that cannot be waited for belongs to a context that runs nothing more.
        let drained = self.context.run(drain).or_else(|_| drain());
        drained.unwrap_or_else(|error| {
            tracing::warn!(%error, "a stream of copies has failed");
            true
        })
    }
}

/// Adds a copy to a stream of the current context.
///
/// # Safety
/// As for [`Device::start_copy`](mr_registry::device::Device::start_copy), and the stream is valid.
pub(crate) unsafe fn enqueue_copy(
    stream: sys::CUstream,
    way: Way,
    from: *const u8,
    to: *mut u8,
    len: usize,
) -> Result<()> {
    // SAFETY: the caller vouches for the ranges and the stream.
    unsafe {
        match way {
            _ if len == 0 => Ok(()),
            Way::In => cuda!(cuMemcpyHtoDAsync_v2(address(to), from.cast(), len, stream)),
            Way::Out => cuda!(cuMemcpyDtoHAsync_v2(to.cast(), address(from), len, stream)),
            // This call finds each end's device from its address.
            Way::Across => cuda!(cuMemcpyAsync(address(to), address(from), len, stream)),
        }
    }
}
