//! Runs a closure in several processes, by starting the test binary again for each rank.

use std::cell::Cell;
use std::ffi::OsString;
use std::io::{Read, Seek};
use std::net::{Ipv4Addr, SocketAddr};
use std::os::unix::process::ExitStatusExt;
use std::process::{self, Child, Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use rustix::process::Signal;
use tensorverbs::{Group, Link};

use super::folder::{self, SharedFolder};
use super::reserve_port;

/// In a rank's process, which of its test's jobs it belongs to.
const JOB_NUMBER: &str = "SUITE_JOB";
const COPY: &str = "SUITE_COPY";
const LIMIT: Duration = Duration::from_secs(200);

thread_local! {
    static JOBS_SO_FAR: Cell<usize> = const { Cell::new(0) };
}

pub struct Job {
    link: Link,
    size: usize,
    copies: usize,
    victims: Vec<(usize, Signal)>,
    variables: Vec<(Option<usize>, &'static str, OsString)>,
    /// For a rank, the words that come before its program.
    wrappers: Vec<(usize, Vec<String>)>,
}

impl Job {
    /// A rank that reaches the end of its closure exits with this, which no accident would.
    pub const FINISHED: i32 = 42;

    pub fn new(link: Link, size: usize) -> Self {
        Self {
            link,
            size,
            copies: 1,
            victims: Vec::new(),
            variables: Vec::new(),
            wrappers: Vec::new(),
        }
    }

    /// Whether this process is a rank, and not the test that started it.
    pub fn is_rank() -> bool {
        env::var_os(JOB_NUMBER).is_some()
    }

    pub fn env(mut self, name: &'static str, value: &'static str) -> Self {
        self.variables.push((None, name, value.into()));
        self
    }

    pub fn env_of(mut self, rank: usize, name: &'static str, value: &'static str) -> Self {
        self.variables.push((Some(rank), name, value.into()));
        self
    }

    pub fn sharing(mut self, folder: &SharedFolder) -> Self {
        self.variables
            .push((None, folder::VARIABLE, folder.as_os_str().into()));
        self
    }

    /// Has each rank claim to be on the host of this name.
    pub fn on_hosts(self, names: &[&'static str]) -> Self {
        (names.iter().enumerate()).fold(self, |job, (rank, name)| {
            job.env_of(rank, "TENSORVERBS_HOST", name)
        })
    }

    /// Starts each rank in the network namespace of this name.
    pub fn in_namespaces(self, names: &[&'static str]) -> Self {
        (names.iter().enumerate()).fold(self, |job, (rank, name)| {
            job.under(rank, &["ip", "netns", "exec", name])
        })
    }

    /// Starts this rank through a command, inside any that it has already.
    pub fn under(mut self, rank: usize, command: &[&str]) -> Self {
        let words = command.iter().map(|&word| word.into());
        self.wrappers.push((rank, words.collect()));
        self
    }

    /// Runs the job so many times at once, each on a port of its own.
    pub fn copies(mut self, count: usize) -> Self {
        self.copies = count;
        self
    }

    /// Which of its job's copies this rank belongs to.
    pub fn copy() -> usize {
        env::var(COPY).unwrap().parse().unwrap()
    }

    /// This rank must die of SIGKILL.
    pub fn victim(self, rank: usize) -> Self {
        self.dying_of(rank, Signal::KILL)
    }

    pub fn dying_of(mut self, rank: usize, signal: Signal) -> Self {
        self.victims.push((rank, signal));
        self
    }

    /// Each rank joins, checks that it has the link that was asked for, and runs `body`.
    pub fn run(self, body: impl FnOnce(Group)) {
        let link = self.link;
        self.run_unjoined(|_| {
            let group = tensorverbs::join_from_env().unwrap();
            assert_eq!(group.links().count() > 0, group.size() > 1);
            assert!(group.links().all(|(_, used)| used == link));
            // No rank may leave while another still looks at its links.
            group.barrier().unwrap();
            body(group);
        });
    }

    /// Each process runs `body` with its number, and with a launcher's variables set.
    pub fn run_unjoined(self, body: impl FnOnce(usize)) {
        let number = JOBS_SO_FAR.replace(JOBS_SO_FAR.get() + 1).to_string();
        match env::var(JOB_NUMBER) {
            Err(_) => self.supervise(&number),
            Ok(own) if own == number => {
                body(env::var("LOCAL_RANK").unwrap().parse().unwrap());
                process::exit(Self::FINISHED);
            }
            Ok(_) => {}
        }
    }

    fn supervise(&self, number: &str) {
        let host = match self.link {
            Link::Rdma => env::var("TENSORVERBS_TEST_HOST").unwrap().parse().unwrap(),
            _ => Ipv4Addr::LOCALHOST.into(),
        };
        let ports = Vec::from_iter((0..self.copies).map(|_| reserve_port(host)));
        let mut ranks = Vec::from_iter((0..self.copies * self.size).map(|index| {
            let (copy, rank) = (index / self.size, index % self.size);
            self.start(rank, number, copy, ports[copy].1)
        }));
        let deadline = Instant::now() + LIMIT;
        let mut problems = String::new();
        for (index, rank) in ranks.iter_mut().enumerate() {
            let (copy, number) = (index / self.size, index % self.size);
            while rank.child.try_wait().unwrap().is_none() && Instant::now() < deadline {
                thread::sleep(Duration::from_millis(5));
            }
            let status = rank.child.try_wait().unwrap();
            let victim = self.victims.iter().find(|it| it.0 == number);
            let is_right = status.is_some_and(|status| match victim {
                Some((_, signal)) => status.signal() == Some(signal.as_raw()),
                None => status.code() == Some(Self::FINISHED),
            });
            if !is_right {
                problems += &format!("\nrank {number} of {}, in copy {copy},", self.size);
                problems += &format!(" ended with {status:?}");
                rank.output.rewind().unwrap();
                rank.output.read_to_string(&mut problems).unwrap();
            }
        }
        assert!(problems.is_empty(), "job {number} failed:{problems}");
    }

    fn start(&self, rank: usize, number: &str, copy: usize, master: SocketAddr) -> Rank {
        let test = thread::current().name().unwrap().to_owned();
        let output = tempfile::tempfile().unwrap();
        let wrappers = self.wrappers.iter().filter(|(it, _)| *it == rank);
        let mut words = (wrappers.flat_map(|(_, words)| words).map(OsString::from))
            .chain([env::current_exe().unwrap().into()]);
        let mut command = Command::new(words.next().unwrap());
        command
            .args(words)
            .args(["--exact", &test, "--include-ignored", "--nocapture"])
            .env(JOB_NUMBER, number)
            .env(COPY, copy.to_string())
            .env("RANK", rank.to_string())
            .env("LOCAL_RANK", rank.to_string())
            .env("WORLD_SIZE", self.size.to_string())
            .env("MASTER_ADDR", master.ip().to_string())
            .env("MASTER_PORT", master.port().to_string())
            .env("TENSORVERBS_KEY", format!("{test} {}", process::id()))
            .env("TENSORVERBS_LINK", self.link.to_string())
            .env("TENSORVERBS_TIMEOUT", "90")
            .env("TENSORVERBS_PEER_TIMEOUT", "90")
            .stdout(Stdio::null())
            .stderr(output.try_clone().unwrap());
        for (only, name, value) in &self.variables {
            if only.is_none_or(|only| only == rank) {
                command.env(name, value);
            }
        }
        let child = command.spawn().unwrap();
        Rank { child, output }
    }
}

struct Rank {
    child: Child,
    output: fs::File,
}

impl Drop for Rank {
    fn drop(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}
