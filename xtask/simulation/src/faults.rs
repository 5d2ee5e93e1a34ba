//! What goes wrong, and at which point of the schedule.

use std::thread::sleep;
use std::time::Duration;

use fastrand::Rng;
use tensor_transport::LinkChoice;

use crate::job::Job;
use crate::run::pick;
use crate::{os, verdict};

const MOST_FAULTS: u32 = 3;
/// Even all the faults together must then be survived: no timeout of the libraries is so short.
pub const HARMLESS: Duration = Duration::from_millis(200 / MOST_FAULTS as u64);
/// About as many as a rank passes before the calm.
const POINTS_PER_RANK: u64 = 1000;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Kind {
    Freeze,
    Partition,
    /// The process is killed and started again.
    Crash,
    /// The same, but nobody hears its sockets close.
    HostDeath,
    Reset,
    /// Of memory and descriptors.
    Shortage,
    /// Of registrations and queues.
    NicShortage,
    PortFlap,
}

#[derive(Debug)]
pub struct Fault {
    kind: Kind,
    point: u64,
    rank: usize,
    /// The other side of a partition.
    other: usize,
    rail: usize,
    duration: Duration,
    count: u32,
}

pub fn choose(random: &mut Rng, size: usize, rails: usize) -> Vec<Fault> {
    use Kind::*;
    let count = random.u32(..=MOST_FAULTS);
    let mut has_crashed = vec![false; size];
    let fault = |_| {
        let longest = Duration::from_millis(pick(random, [2, 60, 60, 1500, 8000]));
        let fault = Fault {
            kind: match rails {
                0 => pick(
                    random,
                    [Freeze, Freeze, Partition, Crash, HostDeath, Reset, Shortage],
                ),
                _ => pick(
                    random,
                    [
                        Freeze,
                        Partition,
                        Crash,
                        HostDeath,
                        Reset,
                        Shortage,
                        NicShortage,
                        PortFlap,
                        PortFlap,
                    ],
                ),
            },
            point: random.u64(..POINTS_PER_RANK * size as u64) >> random.u8(..2),
            rank: random.usize(..size),
            other: random.usize(..size),
            rail: random.usize(..rails.max(1)),
            duration: os::up_to(random, longest),
            count: random.u32(1..4),
        };
        let kills_again = matches!(fault.kind, Crash | HostDeath)
            && std::mem::replace(&mut has_crashed[fault.rank], true);
        (!kills_again).then_some(fault)
    };
    (0..count).filter_map(fault).collect()
}

impl Fault {
    fn is_survivable(&self, job: &Job) -> bool {
        match self.kind {
            Kind::Freeze | Kind::Partition => self.duration <= HARMLESS,
            Kind::PortFlap => job.cluster.link == LinkChoice::Auto,
            _ => false,
        }
    }
}

/// Returns when the fault is over.
pub fn strike(fault: &Fault, job: &'static Job) {
    os::wait_for_points(fault.point, || job.awaits_calm());
    if job.awaits_calm() {
        return;
    }
    tracing::info!(?fault, "STRIKES");
    verdict::count(format!("faults: {:?}", fault.kind));
    if !fault.is_survivable(job) {
        job.disturb();
    }
    let (life, host) = (job.life(fault.rank), job.cluster.hosts[fault.rank]);
    match fault.kind {
        Kind::Freeze => {
            life.process.freeze(fault.duration);
            sleep(fault.duration);
        }
        Kind::Partition => while_parted(host, &[job.cluster.hosts[fault.other]], || {
            sleep(fault.duration)
        }),
        Kind::Crash | Kind::HostDeath => {
            let unaware = if fault.kind == Kind::Crash {
                &[][..]
            } else {
                &job.cluster.hosts
            };
            while_parted(host, unaware, || {
                job.kill(fault.rank);
                sleep(fault.duration);
            });
            job.start(fault.rank);
        }
        Kind::Reset => os::network(|network| network.reset_any()),
        Kind::Shortage => life.process.run_short(fault.count),
        Kind::NicShortage => life.cards[fault.rail].run_short(fault.count),
        Kind::PortFlap => {
            let card = &life.cards[fault.rail];
            os::nics(|_| card.set_up(false));
            sleep(fault.duration);
            os::nics(|_| card.set_up(true));
        }
    }
    tracing::info!(?fault.kind, "IS OVER");
}

pub fn while_parted(host: usize, others: &[usize], action: impl FnOnce()) {
    let pairs = || {
        others
            .iter()
            .filter(|&&it| it != host)
            .map(|&other| [host, other])
    };
    pairs().for_each(|hosts| os::set_parted(hosts, true));
    action();
    pairs().for_each(|hosts| os::set_parted(hosts, false));
}
