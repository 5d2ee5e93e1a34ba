//! A simulated operating system under the real libraries.
//!
//! This program defines the C library's functions for time, waiting, threads, random numbers and TCP,
//! so the libraries run on it unchanged. Each simulated process is a set of real threads. Only one
//! runs at a time, and the seed decides which. Shared memory, Unix sockets and `epoll` are the
//! kernel's own, since with one thread running they always do the same.

mod baton;
mod calls;
#[cfg(target_arch = "x86_64")]
mod fiber;
mod network;
mod nics;
mod readiness;
mod real;
mod stream;
mod world;

use std::cell::Cell;
use std::net::Ipv4Addr;
use std::sync::Mutex;
use std::time::Duration;

use fastrand::Rng;

pub use self::network::Network;
pub use self::nics::{Card, Nics};
pub use self::real::{confine, exit};
use self::world::{Condition, Process, Wait, World};

/// Since the start of the run.
pub type Time = Duration;

static WORLD: Mutex<Option<World>> = Mutex::new(None);

thread_local! {
    /// This thread's number. It has none while it runs the simulator, whose calls are real.
    static THREAD: Cell<Option<usize>> = const { Cell::new(None) };
}

/// How the machines of one run behave.
#[derive(Clone, Copy, Debug)]
pub struct Conditions {
    /// The most time that passes between two looks at the clock.
    pub tick: Duration,
    /// The chance that a thread gives way at such a look.
    pub restlessness: f32,
    pub latency: Latency,
    pub socket_buffer: usize,
    /// What each process believes that it has.
    pub cores: usize,
}

/// How long bytes take to reach another host.
#[derive(Clone, Copy, Debug)]
pub enum Latency {
    UpTo(Duration),
    Exactly(Duration),
}

impl Latency {
    fn longest(self) -> Duration {
        let (Self::UpTo(time) | Self::Exactly(time)) = self;
        time
    }

    fn draw(self, random: &mut Rng) -> Duration {
        match self {
            Self::UpTo(most) => up_to(random, most),
            Self::Exactly(time) => time,
        }
    }
}

pub fn up_to(random: &mut Rng, most: Duration) -> Duration {
    Duration::from_nanos(random.u64(1..=most.as_nanos() as u64))
}

pub fn address_of(host: usize) -> Ipv4Addr {
    Ipv4Addr::new(192, 0, 2, host as u8 + 1)
}

/// Makes this thread the first of the simulation, in a process that no fault strikes.
pub fn boot(conditions: Conditions, random: Rng) {
    let mut world = World::new(conditions, random);
    world.processes.push(Process::new("operator".into(), 0));
    let thread = world.add_thread(0);
    world.thread(thread).baton.hold();
    *WORLD.lock().unwrap() = Some(world);
    THREAD.set(Some(thread));
}

/// `None` for a call that is not a simulated thread's.
fn try_with<T>(action: impl FnOnce(&mut World, usize) -> T) -> Option<T> {
    let thread = THREAD.take()?;
    let value = action(WORLD.lock().unwrap().as_mut().unwrap(), thread);
    THREAD.set(Some(thread));
    Some(value)
}

fn with<T>(action: impl FnOnce(&mut World, usize) -> T) -> T {
    try_with(action).expect("only simulated threads come here")
}

/// Lets other threads run, once `prepare` has said how this one stops.
fn switch(prepare: impl FnOnce(&mut World, usize)) {
    let batons = with(|world, thread| {
        let own = world.thread(thread).baton.clone();
        prepare(world, thread);
        let next = world.next_thread();
        (next != thread).then(|| (own, world.thread(next).baton.clone()))
    });
    if let Some((own, next)) = batons {
        own.pass_to(&next);
    }
}

fn wait(wait: Wait) {
    switch(|world, thread| {
        world.tick();
        world.stand_down(thread);
        world.thread(thread).wait = Some(wait);
    });
}

fn wait_for(holds: &dyn Fn() -> bool, time: Option<Time>, point: Option<u64>) {
    // SAFETY: only the lifetime changes, and the world drops the pointer before this thread wakes.
    let holds =
        unsafe { std::mem::transmute::<&dyn Fn() -> bool, &'static dyn Fn() -> bool>(holds) };
    wait(Wait {
        condition: Some(Condition(holds)),
        time,
        point,
        ..Wait::default()
    });
}

/// Sleeps until `holds`, which must not call the system, or for at most `timeout`.
pub fn wait_until(timeout: Option<Duration>, holds: impl Fn() -> bool) {
    wait_for(&holds, timeout.map(|timeout| now() + timeout), None);
}

/// Sleeps until the other threads have passed so many more points, or until `is_over`.
pub fn wait_for_points(count: u64, is_over: impl Fn() -> bool) {
    wait_for(&is_over, None, Some(with(|world, _| world.points) + count));
}

/// Unlike the libraries' clock, it lets no other thread run.
pub fn now() -> Time {
    with(|world, _| world.now)
}

/// The time for which this thread's process has not been frozen.
pub fn time_awake() -> Time {
    with(|world, thread| {
        let (now, process) = (world.now, world.process_of(thread));
        now.max(process.frozen_until) - process.time_frozen
    })
}

/// The time and this thread's process, for a line of the trace.
pub fn whereabouts() -> String {
    let describe = |world: &mut World, thread| {
        let seconds = world.now.as_secs_f64();
        format!("{seconds:10.6} {}/{thread}", world.process_of(thread).name)
    };
    try_with(describe).unwrap_or_default()
}

/// The digest of the schedule so far, and the number of points.
pub fn history() -> (u64, u64) {
    with(|world, _| (world.digest, world.points))
}

pub fn network<T>(action: impl FnOnce(&mut Network) -> T) -> T {
    with(|world, _| action(&mut world.network))
}

pub fn nics<T>(action: impl FnOnce(&mut Nics) -> T) -> T {
    with(|world, _| action(&mut world.nics))
}

/// Each call that parts two hosts needs its own to join them again.
pub fn set_parted(hosts: [usize; 2], is_parted: bool) {
    with(|world, _| {
        world.network.set_parted(hosts, is_parted);
        (world.nics).reach_only(|hosts| world.network.connects(hosts));
    });
}

pub fn add_card(host: usize, rail: usize) -> Card {
    with(|world, _| {
        let card = world.nics.add(host, rail);
        (world.nics).reach_only(|hosts| world.network.connects(hosts));
        card
    })
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct ProcessId(usize);

pub fn own_process() -> ProcessId {
    with(|world, thread| ProcessId(world.thread(thread).process))
}

pub fn spawn(name: String, host: usize, main: impl FnOnce() + Send + 'static) -> ProcessId {
    let process = with(|world, thread| {
        world.thread(thread).starts_in = world.processes.len();
        world.processes.push(Process::new(name, host));
        world.processes.len() - 1
    });
    std::thread::spawn(main);
    ProcessId(process)
}

impl ProcessId {
    pub fn freeze(self, duration: Duration) {
        with(|world, _| {
            let process = &mut world.processes[self.0];
            let until = process.frozen_until.max(world.now + duration);
            process.time_frozen += until - process.frozen_until.max(world.now);
            process.frozen_until = until;
        });
    }

    pub fn frozen_until(self) -> Time {
        with(|world, _| world.processes[self.0].frozen_until)
    }

    /// Its threads never run again, and its sockets close. Its memory stays where it is.
    pub fn kill(self) {
        with(|world, _| {
            world.threads.retain(|_, thread| thread.process != self.0);
            let is_socket = |call| matches!(call, "socket" | "accept4");
            for (fd, (owner, call)) in world.descriptors.clone() {
                if owner == self.0 && is_socket(call) {
                    world.forget(fd);
                    // Its number stays taken, since a static of the libraries may still hold it.
                    // SAFETY: the threads that used the socket never run again.
                    unsafe { libc::dup2(libc::STDERR_FILENO, fd) };
                }
            }
        });
    }

    /// Makes so many of its next requests for memory or a descriptor fail.
    pub fn run_short(self, count: u32) {
        with(|world, _| world.processes[self.0].shortage = count);
    }

    /// Its threads, and the calls that made its open descriptors.
    pub fn leftovers(self) -> Vec<&'static str> {
        with(|world, _| {
            let threads = world.threads.values().filter(|it| it.process == self.0);
            let descriptors = world.descriptors.values().filter(|it| it.0 == self.0);
            (threads
                .map(|_| "a thread")
                .chain(descriptors.map(|it| it.1)))
            .collect()
        })
    }
}
