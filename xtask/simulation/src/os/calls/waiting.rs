//! The clock, and every way to wait.

use std::ffi::{c_int, c_long, c_void};
use std::slice;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use libc::{clockid_t, pollfd, timespec};

use crate::os::real::{self, system_call};
use crate::os::world::Wait;
use crate::os::{self, THREAD, Time};

/// What the clocks show at the start, so that the libraries can look back.
const UPTIME: Duration = Duration::from_secs(1000);

/// A thread yields when it has nothing to do, and would otherwise spin through much of a run.
const LONGEST_YIELD: Duration = Duration::from_micros(200);

fn is_simulated() -> bool {
    THREAD.get().is_some()
}

pub(super) fn duration(time: &timespec) -> Duration {
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}

fn after(time: Option<&timespec>) -> Option<Time> {
    time.map(|time| os::now().saturating_add(duration(time)))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn clock_gettime(clock: clockid_t, out: &mut timespec) -> c_int {
    match os::try_with(|world, _| world.tick()) {
        // SAFETY: the same contract.
        None => return unsafe { system_call!(SYS_clock_gettime, clock, &raw mut *out) as c_int },
        Some(gives_way) => {
            // A thread may stop for long between reading the clock and using what it read.
            let now = UPTIME + os::now();
            (out.tv_sec, out.tv_nsec) = (now.as_secs() as _, now.subsec_nanos().into());
            if gives_way {
                os::switch(|world, thread| world.interrupt(thread));
            }
        }
    }
    0
}

#[unsafe(no_mangle)]
extern "C" fn sched_yield() -> c_int {
    if is_simulated() {
        os::switch(|world, thread| {
            world.now += os::up_to(&mut world.random, LONGEST_YIELD);
            world.stand_down(thread);
        });
    }
    0
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ppoll(
    fds: *mut pollfd,
    count: libc::nfds_t,
    timeout: Option<&timespec>,
    _signals: *const c_void,
) -> c_int {
    assert!(is_simulated(), "only the libraries call this");
    // SAFETY: the caller has so many.
    let fds = unsafe { slice::from_raw_parts_mut(fds, count as usize) };
    if timeout.is_none_or(|timeout| !duration(timeout).is_zero()) {
        os::wait(Wait {
            descriptors: fds.to_vec(),
            time: after(timeout),
            ..Wait::default()
        });
    }
    real::look_at(fds)
}

#[unsafe(no_mangle)]
extern "C" fn nanosleep(time: &timespec, _left: *mut timespec) -> c_int {
    os::wait(Wait {
        time: after(Some(time)),
        ..Wait::default()
    });
    0
}

#[unsafe(no_mangle)]
extern "C" fn clock_nanosleep(
    _: clockid_t,
    flags: c_int,
    time: &timespec,
    left: *mut timespec,
) -> c_int {
    assert_eq!(flags, 0, "only relative sleeps are simulated");
    nanosleep(time, left)
}

/// The original is variadic, which on Linux passes integers as this does.
#[unsafe(no_mangle)]
unsafe extern "C" fn syscall(
    number: c_long,
    a: c_long,
    b: c_long,
    c: c_long,
    d: c_long,
    e: c_long,
    f: c_long,
) -> c_long {
    let operation = b as c_int & libc::FUTEX_CMD_MASK;
    let waits = matches!(operation, libc::FUTEX_WAIT | libc::FUTEX_WAIT_BITSET);
    // SAFETY: the same contract, by which a futex's arguments are a word and a time or null.
    unsafe {
        let pass_on = || real::call(number, &[a, b, c, d, e, f]);
        match number {
            libc::SYS_eventfd2 => super::descriptors::open("eventfd", || pass_on() as c_int).into(),
            libc::SYS_futex if waits && is_simulated() => {
                let timeout = (d as *const timespec).as_ref();
                let deadline = match operation {
                    libc::FUTEX_WAIT => after(timeout),
                    _ => timeout.map(|time| duration(time).saturating_sub(UPTIME)),
                };
                wait_for_change(AtomicU32::from_ptr(a as _), c as u32, deadline).into()
            }
            _ => pass_on(),
        }
    }
}

/// Whoever wakes a futex has changed its word, so the wake-ups themselves need no simulating.
fn wait_for_change(word: &AtomicU32, old: u32, deadline: Option<Time>) -> c_int {
    let has_changed = || word.load(Ordering::Relaxed) != old;
    os::wait_for(&has_changed, deadline, None);
    match has_changed() {
        true => 0,
        false => real::fail(libc::ETIMEDOUT),
    }
}
