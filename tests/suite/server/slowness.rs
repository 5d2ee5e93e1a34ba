//! A rank whose disk is slow, and not stuck.

use std::sync::atomic::{AtomicBool, AtomicPtr, Ordering::Relaxed};
use std::time::{Duration, Instant};
use std::{mem, ptr, thread};

use tensorverbs::Link;

use super::checkpoints::{assert_counted, count_up, counter};
use crate::support::{Job, SharedFolder};

static TIMER: AtomicPtr<libc::c_void> = AtomicPtr::new(ptr::null_mut());
static IS_THROTTLED: AtomicBool = AtomicBool::new(false);

/// Sleeps, and comes again when the thread has run for a moment.
extern "C" fn dawdle(_: libc::c_int) {
    if IS_THROTTLED.load(Relaxed) {
        thread::sleep(Duration::from_millis(150));
        // SAFETY: zeros are a valid setting, and the timer is never deleted.
        unsafe {
            let mut soon: libc::itimerspec = mem::zeroed();
            // On a busy machine, waking up takes much of this.
            soon.it_value.tv_nsec = 150_000;
            libc::timer_settime(TIMER.load(Relaxed), 0, &soon, ptr::null_mut());
        }
    }
}

/// Does `work` at a crawl for `time`, and the rest at full speed.
fn throttled(time: Duration, work: impl FnOnce()) {
    // SAFETY: the handler calls only what a handler may, and zeros are a valid event.
    unsafe {
        libc::signal(libc::SIGUSR1, dawdle as *const () as libc::sighandler_t);
        let mut event: libc::sigevent = mem::zeroed();
        (event.sigev_notify, event.sigev_signo) = (libc::SIGEV_THREAD_ID, libc::SIGUSR1);
        event.sigev_notify_thread_id = libc::gettid();
        let made = libc::timer_create(libc::CLOCK_MONOTONIC, &mut event, TIMER.as_ptr());
        assert_eq!(made, 0);
    }
    IS_THROTTLED.store(true, Relaxed);
    let start = Instant::now();
    thread::spawn(move || {
        thread::sleep(time);
        IS_THROTTLED.store(false, Relaxed);
    });
    dawdle(0);
    work();
    assert!(
        start.elapsed() >= time,
        "the work was too little to be slow"
    );
}

#[test]
fn a_save_and_a_load_that_advance_outlast_the_timeout() {
    let folder = SharedFolder::new();
    let job = Job::new(Link::Shm, 2).sharing(&folder);
    job.env("TENSORVERBS_TIMEOUT", "4").run(|group| {
        let mut server = counter(&group, 12 << 20);
        let slow_on = |rank, work: &mut dyn FnMut()| match group.rank() == rank {
            true => throttled(Duration::from_secs(6), work),
            false => work(),
        };
        count_up(&mut server).unwrap();
        slow_on(1, &mut || server.save(&*folder).unwrap());
        count_up(&mut server).unwrap();
        slow_on(0, &mut || server.load(&*folder).unwrap());
        assert_counted(&server, 1);
    });
}
