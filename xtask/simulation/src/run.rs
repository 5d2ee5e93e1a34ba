//! One seed from start to end.

use std::thread;
use std::time::Duration;

use fastrand::Rng;

use crate::cluster::Life;
use crate::job::{Job, PEER_TIMEOUT};
use crate::os::{self, Conditions, Latency};
use crate::{elastic, faults, trace, verdict, weights};

/// Of real time, on however busy a machine.
const SECONDS_ALLOWED: u32 = 120;

/// Each has seeds of its own.
#[derive(Clone, Copy)]
pub enum Kind {
    /// Rounds of transfers or collectives.
    Plain,
    /// Training that goes on through the faults.
    Elastic,
    /// A trainer and its readers.
    Weights,
}

impl Kind {
    pub fn flag(self) -> Option<&'static str> {
        match self {
            Self::Plain => None,
            Self::Elastic => Some("--elastic"),
            Self::Weights => Some("--weights"),
        }
    }
}

pub fn pick<T: Copy, const N: usize>(random: &mut Rng, choices: [T; N]) -> T {
    choices[random.usize(..N)]
}

pub fn run(kind: Kind, seed: u64, is_traced: bool) -> ! {
    std::panic::set_hook(Box::new(|panic| verdict::fail(panic)));
    trace::start(is_traced);
    let random = &mut Rng::with_seed(seed);
    let conditions = Conditions {
        tick: Duration::from_micros(pick(random, [10, 50, 100, 200])),
        restlessness: pick(random, [0.02, 0.1, 0.4]),
        latency: Latency::UpTo(Duration::from_micros(pick(random, [5, 100, 1000]))),

        socket_buffer: pick(random, [16 << 10, 64 << 10, 200 << 10]),
        cores: pick(random, [1, 16]),
    };
    os::confine(SECONDS_ALLOWED);
    os::boot(conditions, random.fork());
    tracing::info!(?conditions);
    let lives = match kind {
        Kind::Plain => run_rounds(random),
        Kind::Elastic => elastic::run(random),
        Kind::Weights => weights::run(random),
    };
    // The last threads are on their way out.
    thread::sleep(Duration::from_millis(100));
    audit(&lives);
    verdict::pass()
}

/// Returns the processes that have ended by themselves.
fn run_rounds(random: &mut Rng) -> Vec<Life> {
    let job: &Job = Box::leak(Box::new(Job::new(random)));
    tracing::info!(?job.cluster);
    job.ranks().for_each(|rank| job.start(rank));
    thread::scope(|scope| {
        for fault in &job.faults {
            scope.spawn(|| faults::strike(fault, job));
        }
    });
    os::wait_until(None, || job.awaits_calm());
    job.ranks().for_each(|rank| job.life(rank).end_shortage());
    // The job may have been suspended while a rank was dead, whose next life has not been.
    for rank in job.ranks() {
        thread::sleep(
            job.life(rank)
                .process
                .frozen_until()
                .saturating_sub(os::now()),
        );
    }
    if job.is_disturbed() {
        // Whatever was going to notice a fault has then done so.
        thread::sleep(PEER_TIMEOUT * 5 / 4);
    }
    job.declare_calm();
    os::wait_until(None, || job.has_ended());
    job.ranks().map(|rank| job.life(rank)).collect()
}

fn audit(lives: &[Life]) {
    for life in lives {
        let leftovers = life.leftovers();
        if !leftovers.is_empty() {
            verdict::fail(format_args!("{} has left behind {leftovers:?}", life.name));
        }
    }
    if let Some(misuse) = os::nics(|nics| nics.first_misuse()) {
        verdict::fail(format_args!("a NIC was misused: {misuse}"));
    }
}
