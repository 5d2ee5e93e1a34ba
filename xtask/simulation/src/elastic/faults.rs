//! What befalls an elastic job. Each fault counts from the one before, so many strike in a recovery.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::{self, sleep};
use std::time::Duration;

use fastrand::Rng;

use super::job::{Job, SPARE_RANKS};
use super::roll::Stage;
use super::witness::{self, Cue};
use crate::faults::while_parted;
use crate::run::pick;
use crate::{os, verdict};

const MOST_FAULTS: usize = 4;
/// Even all the faults together must then be survived: no timeout of the libraries is so short.
const HARMLESS: Duration = Duration::from_millis(200 / MOST_FAULTS as u64);
/// About as many as a rank passes in a build and two steps.
const POINTS_PER_RANK: u64 = 400;
/// A fault gives its cue up after so many steps.
const STEPS_FOR_CUE: u64 = 3;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Kind {
    Crash,
    /// The same, but nobody hears its sockets close.
    HostDeath,
    Freeze,
    /// Between two hosts, which both still reach the others.
    Partition,
    /// Between one host and all the others.
    Isolation,
    Reset,
    /// A process starts that the job has not had before.
    Join,
}

#[derive(Debug)]
pub struct Fault {
    kind: Kind,
    /// What it waits for before it counts its points. It then strikes the process that gave the cue,
    /// or another.
    cue: Option<(Cue, bool)>,
    points: u64,
    /// Pick the victim, and the other side of a partition.
    choices: [usize; 2],
    duration: Duration,
    restarts: bool,
}

pub fn choose(random: &mut Rng, job: &Job) -> Vec<Fault> {
    use Kind::*;
    let only_crashes = random.u8(..4) == 0;
    let count = random.usize(1..=MOST_FAULTS);
    let fault = |index| {
        let cue = pick(
            random,
            [Cue::Failure, Cue::Proposal, Cue::Decision, Cue::Decision],
        );
        let cue = (index > 0 && random.bool()).then(|| (cue, random.u8(..3) != 0));
        let longest = Duration::from_millis(pick(random, [40, 1500, 8000, 8000]));
        Fault {
            kind: match only_crashes {
                _ if job.size == 1 && index == 0 => Join,
                true => pick(random, [Crash, Crash, Crash, Join]),
                false => pick(
                    random,
                    [
                        Crash, Crash, Crash, HostDeath, Freeze, Freeze, Partition, Isolation,
                        Isolation, Reset, Join,
                    ],
                ),
            },
            cue,
            points: random.u64(..POINTS_PER_RANK * job.size as u64)
                >> if cue.is_some() {
                    random.u8(2..10)
                } else {
                    random.u8(..2)
                },
            choices: [random.usize(..1000), random.usize(..1000)],
            duration: os::up_to(random, longest),
            restarts: random.bool(),
        }
    };
    (0..count).map(fault).collect()
}

/// Returns when all are over.
pub fn strike_all(faults: &[Fault], job: &'static Job) {
    let turn = &AtomicUsize::new(0);
    thread::scope(|scope| {
        for (index, fault) in faults.iter().enumerate() {
            scope.spawn(move || {
                os::wait_until(None, || turn.load(Relaxed) == index);
                let cued = fault.cue.and_then(|(cue, _)| await_cue(cue, job));
                os::wait_for_points(fault.points, || job.has_stopped());
                turn.fetch_add(1, Relaxed);
                if !job.has_stopped() {
                    fault.strike(job, cued);
                }
            });
        }
    });
}

/// Returns the process that has given it.
fn await_cue(cue: Cue, job: &Job) -> Option<usize> {
    let (since, last) = (witness::count(cue), job.ledger().steps() + STEPS_FOR_CUE);
    let is_over = || job.has_stopped() || job.ledger().steps() >= last;
    os::wait_until(None, || witness::count(cue) > since || is_over());
    job.roll().find(witness::giver(cue, since)?)
}

impl Fault {
    fn strike(&self, job: &'static Job, cued: Option<usize>) {
        let running = Vec::from_iter(job.roll().running().iter());
        let [any, other] = self.choices.map(|it| running[it % running.len()]);
        let is_aimed = self.cue.is_some_and(|(_, is_aimed)| is_aimed);
        let victim = cued
            .filter(|it| is_aimed && running.contains(it))
            .unwrap_or(any);
        tracing::info!(fault = ?self, victim, other, "STRIKES");
        verdict::count(format!("faults: {:?}", self.kind));
        if cued.is_some() {
            verdict::count("faults in a change of the group");
        }
        let mut roll = job.roll();
        let (life, host) = (roll.0[victim].life.clone(), roll.0[victim].host);
        let (rank, far) = (roll.0[victim].rank, roll.0[other].host);
        roll.0
            .iter_mut()
            .for_each(|it| it.had_rough_join |= self.kind != Kind::Join);
        drop(roll);
        let last = || sleep(self.duration);
        let kill = || {
            life.kill();
            job.roll().0[victim].stage = Stage::Killed;
        };
        match self.kind {
            Kind::Crash => {
                kill();
                // Only a launcher's pause, in which the job would take many steps.
                sleep(self.duration / 200);
            }
            Kind::HostDeath => job.while_troubled(|| {
                job.roll().trouble(|it| it.host == host);
                while_parted(host, &job.cluster.hosts, || {
                    kill();
                    last();
                });
            }),
            Kind::Freeze => self.silence(
                job,
                |it| it == victim,
                || {
                    life.process.freeze(self.duration);
                    last();
                },
            ),
            Kind::Partition | Kind::Isolation => {
                let is_pair = self.kind == Kind::Partition;
                let hit = job
                    .roll()
                    .that(|it| it.host == host || is_pair && it.host == far);
                let others = if is_pair {
                    &[far][..]
                } else {
                    &job.cluster.hosts
                };
                self.silence(
                    job,
                    |it| hit.contains(it),
                    || while_parted(host, others, last),
                );
            }
            Kind::Reset => job.while_troubled(|| {
                job.roll().trouble(|_| true);
                os::network(|network| network.reset_any());
            }),
            Kind::Join => job.start(job.size + self.choices[0] % SPARE_RANKS),
        }
        // Newcomers may have no other way to find the job.
        let is_needed = job.keeps_master && rank == 0;
        if matches!(self.kind, Kind::Crash | Kind::HostDeath) && (self.restarts || is_needed) {
            job.start(rank);
        }
        tracing::info!(?self.kind, "IS OVER");
    }

    fn silence(&self, job: &Job, is_hit: impl Fn(usize) -> bool, fault: impl FnOnce()) {
        if self.duration <= HARMLESS {
            return fault();
        }
        for (process, record) in job.roll().0.iter_mut().enumerate() {
            record.is_troubled |= is_hit(process);
        }
        job.while_troubled(fault);
    }
}
