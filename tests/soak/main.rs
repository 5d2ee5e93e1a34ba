//! Checked traffic among two residents, which last, and visitors, which join them and are killed.
//! What the residents hold must stay flat. `cargo xtask soak` runs this for longer.

mod ranks;
mod sample;

#[path = "../suite/support/heap.rs"]
#[allow(dead_code, reason = "each test binary uses a part")]
mod heap;
#[path = "../suite/support/port.rs"]
mod port;
#[path = "../suite/support/traffic.rs"]
mod traffic;

use std::io::{BufRead, BufReader, Write};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, thread};

use rustix::process::{Signal, set_parent_process_death_signal};
use tensorverbs::Link;

use self::ranks::{ANSWER, Life, Plan, RESIDENTS};
use self::sample::Sample;

/// In a visitor's process, the seed of its life.
const LIFE: &str = "SOAK_LIFE";
const SECONDS: &str = "TENSORVERBS_TEST_SOAK_SECONDS";
/// A peer hears at the next heartbeat that it can unmap a region.
const SETTLING: Duration = Duration::from_millis(2200);

#[test]
fn shm_and_tcp() {
    let plan = Plan {
        links: &[Link::Shm, Link::Tcp],
        largest: 4 << 20,
        pace: 4,
    };
    soak(plan, Ipv4Addr::LOCALHOST.into());
}

/// It is too slow under emulation for the `rdma` stage, which this name keeps it out of.
#[test]
#[ignore = "`cargo xtask soak --soft-roce` runs it"]
fn on_a_nic() {
    let plan = Plan {
        links: &[Link::Rdma],
        largest: 300_000,
        pace: 1,
    };
    let host = env::var("TENSORVERBS_TEST_HOST").unwrap();
    let last = soak(plan, host.parse().unwrap());
    assert!(last.iter().all(Sample::has_pinned_memory));
}

fn soak(plan: Plan, host: IpAddr) -> Vec<Sample> {
    match (env::var(LIFE), env::var("SOAK_RESIDENT")) {
        (Ok(seed), _) => ranks::visit(plan, Life(seed.parse().unwrap())),
        (_, Ok(_)) => ranks::reside(plan),
        _ => {}
    }
    let seconds = env::var(SECONDS).map_or(2, |text| text.parse().unwrap());
    let (_reservation, master) = port::reserve_port(host);
    let mut job = Job::start(master);

    // Whatever is made once, on first use, is made here.
    (0..2 * plan.links.len()).for_each(|_| job.one_life());
    job.ask("sample");
    thread::sleep(SETTLING);
    let (baseline, start, lives_before) = (job.sample(), Instant::now(), job.lives);
    println!("\n| seconds | visitors | rounds |{}", Sample::heading(3));
    job.print_row(start, &baseline);

    let (rows, mut latest) = ((seconds / 20).clamp(1, 10), Vec::new());
    for row in 1..=rows {
        let row_ends = start + Duration::from_secs(seconds * row / rows);
        while Instant::now() < row_ends {
            let (began, cpu_before) = (Instant::now(), job.cpu);
            job.one_life();
            let rested = row_ends.min(began + plan.pace * (job.cpu - cpu_before));
            thread::sleep(rested.saturating_duration_since(Instant::now()));
        }
        let mut looks = 0u32;
        let grown = loop {
            looks += 1;
            latest = job.sample();
            let pairs = latest.iter().zip(&baseline);
            let lives = job.lives - lives_before;
            let grown = Vec::from_iter(pairs.flat_map(|(now, then)| now.growth(then, lives)));
            if grown.is_empty() || looks > 50 {
                break grown;
            }
            // What a dying peer might still have written is freed at the next connection.
            match looks.is_multiple_of(12) {
                true => job.one_life(),
                false => thread::sleep(SETTLING / 10),
            }
        };
        job.print_row(start, &latest);
        assert!(grown.is_empty(), "not flat: {}", grown.join("; "));
    }
    job.finish();
    latest
}

struct Job {
    master: SocketAddr,
    key: String,
    residents: Vec<(Child, BufReader<ChildStdout>)>,
    first_seed: u64,
    lives: u64,
    rounds: u64,
    /// What the residents have used so far.
    cpu: Duration,
}

impl Job {
    fn start(master: SocketAddr) -> Self {
        let mut job = Self {
            master,
            key: format!("{:032x}", fastrand::u128(..)),
            residents: Vec::new(),
            first_seed: fastrand::u32(..).into(),
            lives: 0,
            rounds: 0,
            cpu: Duration::ZERO,
        };
        for rank in 0..RESIDENTS {
            let mut command = job.command(rank);
            command.env("SOAK_RESIDENT", "1").stdin(Stdio::piped());
            let mut child = command.stdout(Stdio::piped()).spawn().unwrap();
            let output = BufReader::new(child.stdout.take().unwrap());
            job.residents.push((child, output));
        }
        // A visitor that came sooner would call at the join of the residents' own groups.
        job.ask("sample");
        job
    }

    /// This test again, in a process that cannot outlive it.
    fn command(&self, rank: usize) -> Command {
        let mut command = Command::new(env::current_exe().unwrap());
        command
            .args(["--include-ignored", "--nocapture", "--exact"])
            .arg(thread::current().name().unwrap())
            .env("RANK", rank.to_string())
            .env("MASTER_ADDR", self.master.ip().to_string())
            .env("MASTER_PORT", self.master.port().to_string())
            .env("TENSORVERBS_KEY", &self.key)
            .env("TENSORVERBS_TIMEOUT", "90")
            .env("TENSORVERBS_PEER_TIMEOUT", "90")
            .stdout(Stdio::null());
        // SAFETY: the closure makes one system call, and neither allocates nor locks.
        unsafe { command.pre_exec(|| Ok(set_parent_process_death_signal(Some(Signal::KILL))?)) };
        command
    }

    /// Gives every resident the order, and returns the numbers that each answers with.
    fn ask(&mut self, order: &str) -> Vec<Vec<u64>> {
        for (child, _) in &mut self.residents {
            writeln!(child.stdin.as_mut().unwrap(), "{order}").unwrap();
        }
        let answer = |(_, output): &mut (Child, BufReader<ChildStdout>)| {
            let mut lines = output.lines().map(Result::unwrap);
            let found = lines.find_map(|line| Some(line.split_once(ANSWER)?.1.to_owned()));
            let line = found.unwrap_or_else(|| panic!("a resident failed in {order:?}"));
            Vec::from_iter(line.split(' ').map(|word| word.parse().unwrap()))
        };
        self.residents.iter_mut().map(answer).collect()
    }

    fn sample(&mut self) -> Vec<Sample> {
        self.ask("sample").into_iter().map(Sample).collect()
    }

    fn one_life(&mut self) {
        let life = Life(self.first_seed + self.lives);
        let mut command = self.command(RESIDENTS);
        let mut visitor = command.env(LIFE, life.0.to_string()).spawn().unwrap();
        let answers = self.ask(&life.0.to_string());
        let status = visitor.wait().unwrap();
        let is_as_planned = match life.is_killed() {
            true => status.signal() == Some(Signal::KILL.as_raw()),
            false => status.success(),
        };
        assert!(is_as_planned, "visitor {} ended with {status}", life.0);
        self.lives += 1;
        self.rounds += answers[0][0];
        self.cpu = Duration::from_micros(answers.iter().map(|answer| answer[1]).sum());
    }

    fn print_row(&self, start: Instant, samples: &[Sample]) {
        let (seconds, row) = (start.elapsed().as_secs(), Sample::row(samples));
        println!("| {seconds} | {} | {} |{row}", self.lives, self.rounds);
    }

    fn finish(mut self) {
        (self.residents.iter_mut()).for_each(|(child, _)| child.stdin = None);
        for (child, _) in &mut self.residents {
            assert!(child.wait().unwrap().success());
        }
    }
}
