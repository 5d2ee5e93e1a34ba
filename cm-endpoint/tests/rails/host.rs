//! This guest, and a side channel to the same test on the other.

use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::os::fd::AsFd;
use std::path::Path;
use std::time::{Duration, Instant};
use std::{env, thread};

use cm_endpoint::{Config, Connection, Endpoint, RdmaConfig, Result};
use parking_lot::Mutex;

use crate::network::PLAIN;
use crate::support::{self, End, PATIENCE, sleep_on, until};

/// The default, so that a rail is given up as a user would see it.
const PEER_TIMEOUT: Duration = Duration::from_secs(30);
const MEETING_PORT: u16 = 7000;

pub fn config() -> Config {
    support::config().peer_timeout(PEER_TIMEOUT)
}

pub fn first_nic() -> RdmaConfig {
    RdmaConfig::default().nics(["rxe0"])
}

/// Host 1 listens and lends. Host 2 dials, reads and writes.
pub struct Host {
    pub number: u8,
    other: Mutex<BufReader<TcpStream>>,
}

impl Host {
    pub fn meet() -> Self {
        let is_guest = Path::new("/run/job/ready.2").exists();
        assert!(is_guest, "run this with `cargo xtask test rails`");
        let number = env::var("HOST").unwrap().parse().unwrap();
        let place = format!("{PLAIN}.1:{MEETING_PORT}");
        let deadline = Instant::now() + PATIENCE;
        let socket = if number == 1 {
            let listener = TcpListener::bind(place).unwrap();
            assert!(sleep_on(&[listener.as_fd()], deadline));
            listener.accept().unwrap().0
        } else {
            loop {
                match TcpStream::connect(&place) {
                    Ok(socket) => break socket,
                    Err(error) => assert!(Instant::now() < deadline, "{error}"),
                }
                thread::sleep(Duration::from_millis(50));
            }
        };
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        socket.set_nodelay(true).unwrap();
        let other = Mutex::new(BufReader::new(socket));
        let host = Self { number, other };
        let test = thread::current().name().unwrap().to_owned();
        assert_eq!(host.swap(&test), test);
        host
    }

    /// Trades a line with the other host, and so waits for it.
    pub fn swap(&self, line: &str) -> String {
        let mut other = self.other.lock();
        writeln!(other.get_mut(), "{line}").unwrap();
        let mut answer = String::new();
        let count = other.read_line(&mut answer).unwrap();
        assert!(count > 0, "the other host has failed");
        answer.trim_end().to_owned()
    }

    /// Connects with the handshake's socket on `network`.
    pub fn try_connect(&self, endpoint: &Endpoint, network: &str) -> Result<Connection> {
        if self.number == 2 {
            return endpoint.dial(self.swap("").parse().unwrap())?.wait();
        }
        let listener = endpoint.listen(format!("{network}.1:0").parse().unwrap())?;
        self.swap(&listener.local_address().to_string());
        Ok(listener.accept(Instant::now() + PATIENCE)?.unwrap())
    }

    pub fn connect(&self, config: Config) -> End {
        End::new(self.try_connect(&support::endpoint(config), PLAIN).unwrap())
    }

    /// Whether both hosts say yes. Host 1 speaks first, when it has finished a round.
    pub fn agree(&self, end: &mut End, yes: bool) -> bool {
        if self.number == 1 {
            end.send(&[yes.into()], &[]).unwrap();
        }
        until([end], |[it]| !it.seen.messages.is_empty());
        let both = end.seen.messages.remove(0) == [1] && yes;
        if self.number == 2 {
            end.send(&[both.into()], &[]).unwrap();
        }
        both
    }

    /// Host 2 says goodbye once host 1 is ready for that.
    pub fn part(&self, mut end: End) {
        assert!(self.agree(&mut end, true));
        if self.number == 2 {
            end.close();
        }
        until([&mut end], |[it]| it.error.is_some());
        let is_closed = matches!(end.error, Some(cm_endpoint::Error::Closed));
        assert!(is_closed || self.number == 2, "{:?}", end.error);
    }
}
