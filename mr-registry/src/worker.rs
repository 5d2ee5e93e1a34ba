//! Slow work on memory, such as pinning or unmapping gigabytes, for callers that must not stall.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;
use std::{fmt, thread};

use verbs_core::ForkEpoch;

use crate::fence::poll;
use crate::util::lock;

static THREADS: AtomicUsize = AtomicUsize::new(0);

/// Runs jobs in order, on a thread that exists only while there are some. Clones share the queue.
#[derive(Clone)]
pub struct Worker {
    queue: Arc<Mutex<WorkerState>>,
    made_in: ForkEpoch,
}

#[derive(Default)]
struct WorkerState {
    jobs: VecDeque<Box<dyn FnOnce() + Send>>,
    is_running: bool,
}

impl Default for Worker {
    fn default() -> Self {
        Self {
            queue: Arc::default(),
            made_in: ForkEpoch::now(),
        }
    }
}

impl Worker {
    /// Queues `job`. The caller does it itself in a forked child, or if no thread can be started.
    pub fn run(&self, job: impl FnOnce() + Send + 'static) {
        if self.made_in.is_inherited() {
            return job();
        }
        let mut queue = lock(&self.queue);
        queue.jobs.push_back(Box::new(job));
        if std::mem::replace(&mut queue.is_running, true) {
            return;
        }
        drop(queue);
        THREADS.fetch_add(1, Ordering::Relaxed);
        let (worker, thread) = (self.clone(), thread::Builder::new());
        let thread = thread.name("tensorverbs-mem".into());
        if thread.spawn(move || worker.drain()).is_err() {
            self.drain();
        }
    }

    /// Drops `value` as a job.
    pub fn discard(&self, value: impl Send + 'static) {
        self.run(|| drop(value));
    }

    /// Waits until no worker of this process has a job, or for `timeout`.
    pub fn wait_for_all(timeout: Duration) {
        let is_idle = || Ok::<_, ()>(THREADS.load(Ordering::Acquire) == 0);
        let _ = poll(timeout, is_idle);
    }

    fn drain(&self) {
        while let Some(job) = self.next_job() {
            // A job can run a user's destructor, whose panic must not strand the later jobs.
            let _ = catch_unwind(AssertUnwindSafe(job));
        }
        THREADS.fetch_sub(1, Ordering::Release);
    }

    fn next_job(&self) -> Option<Box<dyn FnOnce() + Send>> {
        let mut queue = lock(&self.queue);
        let job = queue.jobs.pop_front();
        queue.is_running = job.is_some();
        job
    }
}

impl fmt::Debug for Worker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Worker").finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc::channel;

    use super::*;

    #[test]
    fn a_job_that_blocks_or_panics_holds_up_no_caller_and_loses_no_later_job() {
        let (worker, (open, gate), (report, reports)) = (Worker::default(), channel(), channel());
        worker.run(move || gate.recv().unwrap());
        worker.run(|| panic!("a destructor fails"));
        for number in 0..3 {
            let report = report.clone();
            worker.run(move || report.send(number).unwrap());
        }
        assert!(reports.try_recv().is_err());
        open.send(()).unwrap();
        assert_eq!(Vec::from_iter(reports.iter().take(3)), [0, 1, 2]);
    }
}
