//! torchrun's store, which anyone on the network can read and write.

use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::Mutex;
use std::{env, thread};

use tensorverbs::Link;

use super::{assert_works, master, relay};
use crate::support::{Job, assert_mentions};

/// What rank 0 has set.
static POSTED: Mutex<String> = Mutex::new(String::new());

fn read<const N: usize>(client: &mut TcpStream) -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    client.read_exact(&mut bytes).map(|()| bytes)
}

fn read_string(client: &mut TcpStream) -> io::Result<String> {
    let (len, mut text) = (u64::from_ne_bytes(read(client)?), String::new());
    client.take(len).read_to_string(&mut text).map(|_| text)
}

/// Stands in for the agent, with one key. `show` makes the answer to a get from the value.
fn run_agent(mut show: impl FnMut(&str) -> Vec<u8> + Send + 'static) {
    let agent = TcpListener::bind(master()).unwrap();
    let mut serve = move |mut client: TcpStream| -> io::Result<()> {
        let _validation = read::<5>(&mut client)?;
        loop {
            let [request] = read(&mut client)?;
            if request == 5 {
                let _key_count = read::<8>(&mut client)?;
            }
            read_string(&mut client)?;
            let mut posted = POSTED.lock().unwrap();
            match request {
                1 => *posted = read_string(&mut client)?,
                3 => return client.write_all(&show(&posted)),
                _ => client.write_all(&[0])?,
            }
        }
    };
    // A client ends by hanging up.
    thread::spawn(move || agent.incoming().flatten().for_each(|it| drop(serve(it))));
}

fn answer(value: &str) -> Vec<u8> {
    [&value.len().to_ne_bytes(), value.as_bytes()].concat()
}

/// Rank 1 runs the agent, and so rank 0 waits for it.
fn under_agent(job: Job, start_agent: impl FnOnce(), body: impl FnOnce(usize)) {
    let job = job.env("TORCHELASTIC_USE_AGENT_STORE", "True");
    job.run_unjoined(|rank| {
        match rank {
            0 => drop(super::call(master())),
            _ => start_agent(),
        }
        body(rank);
    });
}

#[test]
fn junk_in_the_store_is_waited_out() {
    let start_agent = || {
        let mut junk = vec![
            usize::MAX.to_ne_bytes().into(),
            answer("\x1b[2J"),
            answer(&format!("{} {}", master(), "0".repeat(64))),
        ];
        run_agent(move |posted| {
            assert!(!posted.contains(&env::var("TENSORVERBS_KEY").unwrap()));
            junk.pop().unwrap_or_else(|| answer(posted))
        });
    };
    under_agent(Job::new(Link::Tcp, 2), start_agent, |_| {
        assert_works(&tensorverbs::join_from_env().unwrap());
    });
}

#[test]
fn a_stranger_that_posts_its_own_address_cannot_pass_a_rank_on_to_rank_0() {
    let start_agent = || {
        let front = TcpListener::bind("127.0.0.1:0").unwrap();
        let own = front.local_addr().unwrap();
        let rank_0 = || {
            let posted: SocketAddr = (POSTED.lock().unwrap().split(' ').next())
                .and_then(|it| it.parse().ok())
                .unwrap_or(master());
            SocketAddr::new(master().ip(), posted.port())
        };
        relay(front, rank_0, 0);
        run_agent(move |posted| match posted.split(' ').next() {
            None | Some("") => answer(""),
            Some(address) => answer(&posted.replace(address, &own.to_string())),
        });
    };
    let job = Job::new(Link::Tcp, 2).env_of(0, "TENSORVERBS_TIMEOUT", "6");
    under_agent(job, start_agent, |rank| {
        let error = tensorverbs::join_from_env().unwrap_err();
        assert_mentions(&error, &["different key or job id"]);
        assert_eq!(error.to_string().contains("did not arrive"), rank == 0);
    });
}
