//! A client for the store of torchrun's agent, which holds `MASTER_PORT`.
//!
//! It speaks the three requests of PyTorch's `TCPStore` that it needs. A request is one byte, and
//! a string is its length in 64 bits and then its bytes, all in the host's byte order.

use std::io::{self, Read, Write};
use std::net::TcpStream;
use std::time::{Duration, Instant};

use super::master::Host;
use super::rendezvous::HEAD_START;
use super::store::{LONGEST_VALUE, Store};

const VALIDATE: u8 = 0;
const SET: u8 = 1;
const GET: u8 = 3;
const CHECK: u8 = 5;
const MAGIC: u32 = 0x3C85_F7CE;
const READY: u8 = 0;

const STORE_TIMEOUT: Duration = Duration::from_secs(10);

pub(super) struct AgentStore {
    pub host: Host,
    pub port: u16,
}

impl AgentStore {
    fn connect(&self) -> io::Result<TcpStream> {
        let mut result = Err(io::Error::other("the name has no address"));
        let addresses = self.host.resolve(self.port)?;
        // Each address has a short try first, so that one that drops packets holds up no other.
        for timeout in [HEAD_START, STORE_TIMEOUT] {
            for address in &addresses {
                result = result.or_else(|_| TcpStream::connect_timeout(address, timeout));
            }
        }
        let mut stream = result?;
        stream.set_nodelay(true)?;
        stream.write_all(&[&[VALIDATE][..], &MAGIC.to_ne_bytes()].concat())?;
        Ok(stream)
    }

    fn exchange<T>(&self, talk: impl FnOnce(&mut Until) -> io::Result<T>) -> io::Result<T> {
        let explain = |error: io::Error| {
            io::Error::new(
                error.kind(),
                format!("torchrun's store at {}:{}: {error}", self.host, self.port),
            )
        };
        self.connect()
            .and_then(|stream| talk(&mut Until(Instant::now() + STORE_TIMEOUT, stream)))
            .map_err(explain)
    }
}

/// A socket whose reads share one deadline, so that a slow answer cannot put it off.
struct Until(Instant, TcpStream);

impl Read for Until {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        let left = self.0.saturating_duration_since(Instant::now());
        if left.is_zero() {
            return Err(io::ErrorKind::TimedOut.into());
        }
        self.1.set_read_timeout(Some(left))?;
        self.1.read(bytes).map_err(|error| match error.kind() {
            io::ErrorKind::WouldBlock => io::ErrorKind::TimedOut.into(),
            _ => error,
        })
    }
}

impl Write for Until {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.1.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.1.flush()
    }
}

fn string(bytes: &[u8]) -> Vec<u8> {
    [&(bytes.len() as u64).to_ne_bytes(), bytes].concat()
}

fn read<const N: usize>(stream: &mut impl Read) -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    stream.read_exact(&mut bytes).map(|()| bytes)
}

fn has(stream: &mut (impl Read + Write), key: &str) -> io::Result<bool> {
    stream.write_all(&[&[CHECK][..], &1u64.to_ne_bytes(), &string(key.as_bytes())].concat())?;
    Ok(read(stream)? == [READY])
}

pub(super) fn set(stream: &mut (impl Read + Write), key: &str, value: &[u8]) -> io::Result<()> {
    stream.write_all(&[vec![SET], string(key.as_bytes()), string(value)].concat())?;
    // A set has no answer, so ask something that has.
    has(stream, key)?
        .then_some(())
        .ok_or_else(|| io::Error::other("it did not keep the value"))
}

pub(super) fn get(stream: &mut (impl Read + Write), key: &str) -> io::Result<Option<Vec<u8>>> {
    if !has(stream, key)? {
        return Ok(None);
    }
    stream.write_all(&[vec![GET], string(key.as_bytes())].concat())?;
    let len = u64::from_ne_bytes(read(stream)?);
    let mut value = vec![0; len.min(LONGEST_VALUE) as usize];
    stream.read_exact(&mut value).map(|()| Some(value))
}

impl Store for AgentStore {
    fn set(&self, key: &str, value: &[u8]) -> io::Result<()> {
        self.exchange(|stream| set(stream, key, value))
    }

    fn get(&self, key: &str) -> io::Result<Option<Vec<u8>>> {
        self.exchange(|stream| get(stream, key))
    }
}

#[cfg(test)]
mod tests {
    use std::net::TcpListener;
    use std::thread;

    use super::*;

    #[test]
    fn a_store_that_drips_its_answer_runs_out_of_time() {
        const PAUSE: Duration = Duration::from_millis(5);
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let stream = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        let (mut store, _) = listener.accept().unwrap();
        let answer = [vec![READY], string(&[7; LONGEST_VALUE as usize])].concat();
        let dripping = thread::spawn(move || {
            (answer.chunks(1)).try_for_each(|byte| {
                thread::sleep(PAUSE);
                store.write_all(byte)
            })
        });
        let error = get(&mut Until(Instant::now() + 40 * PAUSE, stream), "key").unwrap_err();
        assert_eq!(error.kind(), io::ErrorKind::TimedOut);
        dripping.join().unwrap().unwrap_err();
    }
}
