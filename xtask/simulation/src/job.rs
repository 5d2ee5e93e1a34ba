//! What a seed makes of a job, and what the simulation knows of it that no rank could.

use std::ops::Range;
use std::sync::Mutex;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::Duration;

use fastrand::Rng;

use crate::cluster::{Cluster, Life};
use crate::faults::{self, Fault};
use crate::os;
use crate::rank::Rank;
use crate::run::pick;
use crate::work::Work;

pub const PEER_TIMEOUT: Duration = Duration::from_secs(2);
pub const TIMEOUT: Duration = Duration::from_secs(4);
/// Faults strike in the rounds before it. It starts once they are over, and nothing in it may fail.
pub const CALM_ROUND: usize = 2;

pub struct Job {
    pub cluster: Cluster,
    pub work: Work,
    pub faults: Vec<Fault>,
    lives: Vec<Mutex<Option<Life>>>,
    /// How many meetings each rank has come to. There is one before each round, and some after.
    meetings: Vec<AtomicUsize>,
    ended: AtomicUsize,
    is_disturbed: AtomicBool,
    is_calm: AtomicBool,
}

impl Job {
    pub fn new(random: &mut Rng) -> Self {
        let size = pick(random, [2, 2, 2, 3, 3, 4, 5]);
        let cluster = Cluster::new(random, size, 3);
        Self {
            work: Work::new(random, size),
            faults: faults::choose(random, size, cluster.rails),
            cluster,
            lives: (0..size).map(|_| Mutex::default()).collect(),
            meetings: (0..size).map(|_| AtomicUsize::new(0)).collect(),
            ended: AtomicUsize::new(0),
            is_disturbed: AtomicBool::new(false),
            is_calm: AtomicBool::new(false),
        }
    }

    pub fn ranks(&self) -> Range<usize> {
        0..self.cluster.hosts.len()
    }

    /// Starts the rank's next life, which joins in at the next round.
    pub fn start(&'static self, rank: usize) {
        let life = Life::start(&self.cluster, format!("rank{rank}"), rank, move |seat| {
            self.work.run(&Rank::new(self, rank, seat));
            self.ended.fetch_add(1, Relaxed);
        });
        *self.lives[rank].lock().unwrap() = Some(life);
    }

    pub fn life(&self, rank: usize) -> Life {
        let life = self.lives[rank].lock().unwrap().clone();
        life.expect("every rank starts before any fault")
    }

    pub fn kill(&self, rank: usize) {
        self.life(rank).kill();
        self.meetings[rank].fetch_min(CALM_ROUND, Relaxed);
    }

    /// Stops every process, as a scheduler does to suspend a job.
    pub fn suspend(&self, duration: Duration) {
        (self.ranks()).for_each(|rank| self.life(rank).process.freeze(duration));
    }

    /// Waits for the other ranks, and returns the number of the meeting.
    pub fn meet(&self, rank: usize) -> usize {
        let number = self.meetings[rank].fetch_add(1, Relaxed);
        let may_go_on = || number != CALM_ROUND || self.is_calm();
        os::wait_until(None, || self.have_all_come_to(number) && may_go_on());
        number
    }

    fn have_all_come_to(&self, meeting: usize) -> bool {
        self.meetings.iter().all(|it| it.load(Relaxed) > meeting)
    }

    pub fn awaits_calm(&self) -> bool {
        self.have_all_come_to(CALM_ROUND)
    }

    pub fn has_ended(&self) -> bool {
        self.ended.load(Relaxed) == self.cluster.hosts.len()
    }

    /// From now until the calm, calls may fail.
    pub fn disturb(&self) {
        self.is_disturbed.store(true, Relaxed);
    }

    pub fn is_disturbed(&self) -> bool {
        self.is_disturbed.load(Relaxed) && !self.is_calm()
    }

    pub fn declare_calm(&self) {
        self.is_calm.store(true, Relaxed);
    }

    fn is_calm(&self) -> bool {
        self.is_calm.load(Relaxed)
    }
}
