//! Peers in processes of their own, which can be killed and frozen.

use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, thread};

use cm_endpoint::{Config, Error, Lease, Outcome, Rights};

use crate::support::{End, Kind, Memory, PATIENCE, Way, endpoint, loopback, pattern, until};

on_every_link!(
    a_killed_peer_is_lost,
    a_frozen_peer_is_waited_for_and_then_given_up
);

const DIAL: &str = "CM_ENDPOINT_TEST_DIAL";
const LEN: usize = 2 << 20;

/// This test again, as a peer that lends a buffer and echoes messages until its connection ends.
struct Peer(Child);

impl Peer {
    fn start(config: Config) -> (Self, End, Lease) {
        let endpoint = endpoint(config);
        if let Ok(address) = env::var(DIAL) {
            let dial = endpoint.dial(address.parse().unwrap()).unwrap();
            Self::serve(End::new(dial.wait().unwrap()));
        }
        let listener = endpoint.listen(loopback()).unwrap();
        let child = Command::new(env::current_exe().unwrap())
            .args(["--include-ignored", "--exact"])
            .arg(thread::current().name().unwrap())
            .env(DIAL, listener.local_address().to_string())
            .stdout(Stdio::null())
            .spawn();
        let peer = Self(child.unwrap());
        let accepted = listener.accept(Instant::now() + PATIENCE);
        let mut end = End::new(accepted.unwrap().unwrap());
        until([&mut end], |[it]| !it.seen.messages.is_empty());
        let lease = postcard::from_bytes(&end.seen.messages.remove(0)).unwrap();
        (peer, end, lease)
    }

    fn serve(mut end: End) -> ! {
        let lent = Memory::holding(Kind::Pool, &pattern(1, LEN));
        let lease = end.lend(0, &lent, Rights::Read);
        let mut next = Some(postcard::to_stdvec(&lease).unwrap());
        while let Some(message) = next
            && end.send(&message, &[]).is_ok()
        {
            until([&mut end], |[it]| {
                it.error.is_some() || !it.seen.messages.is_empty()
            });
            next = end.seen.messages.pop();
        }
        std::process::exit(0);
    }

    /// Returns once the signal has taken effect.
    fn signal(&self, signal: i32, effect: i32) {
        let id = self.0.id();
        // SAFETY: the child is ours and has not been reaped, and the structure is plain data.
        unsafe {
            assert_eq!(libc::kill(id as i32, signal), 0);
            let (mut info, flags) = (std::mem::zeroed(), effect | libc::WNOWAIT);
            assert_eq!(libc::waitid(libc::P_PID, id, &mut info, flags), 0);
        }
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        _ = self.0.kill();
        _ = self.0.wait();
    }
}

fn a_killed_peer_is_lost(way: Way) {
    let local = Memory::blank(Kind::Pool, LEN);
    let (peer, mut end, lease) = Peer::start(way.config());
    end.read_all(0, &lease, &local);
    until([&mut end], |[it]| !it.seen.finished.is_empty());
    assert_eq!(end.seen.finished, [(0, Outcome::Done)]);
    assert!(local.bytes() == pattern(1, LEN));

    end.read_all(1, &lease, &local);
    peer.signal(libc::SIGKILL, libc::WEXITED);
    until([&mut end], |[it]| it.error.is_some());
    assert!(matches!(end.error, Some(Error::Lost(_))), "{:?}", end.error);
}

/// A frozen process's NIC still answers, so this is more than a dead connection.
fn a_frozen_peer_is_waited_for_and_then_given_up(way: Way) {
    const TIMEOUT: Duration = Duration::from_secs(6);
    let (peer, mut end, _) = Peer::start(way.config().peer_timeout(TIMEOUT));
    peer.signal(libc::SIGSTOP, libc::WSTOPPED);
    end.send(b"are you there?", &[]).unwrap();
    let thaw = Instant::now() + TIMEOUT / 8;
    until([&mut end], |_| Instant::now() > thaw);
    assert!(end.seen.messages.is_empty());
    peer.signal(libc::SIGCONT, libc::WCONTINUED);
    until([&mut end], |[it]| !it.seen.messages.is_empty());
    assert_eq!(end.seen.messages, [b"are you there?"]);

    peer.signal(libc::SIGSTOP, libc::WSTOPPED);
    until([&mut end], |[it]| it.error.is_some());
    let error = end.error.unwrap();
    assert!(matches!(error, Error::Silent(TIMEOUT)), "{error}");
}
