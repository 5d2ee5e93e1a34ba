//! Many small tensors in flight between two nodes of this process.

use std::net::Ipv4Addr;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, ensure};
use tensorverbs::tensor_transport::{ErrorKind, Key};
use tensorverbs::{Config, Link, Node, Operation, Secret, Tensor};

use crate::{LINKS, heap, job, median};

const ELEMENTS: usize = 64;
const ROUNDS: usize = 3;

#[derive(Clone, Copy)]
enum Keys {
    One,
    Many,
}

type Case = fn(&Pair) -> Result<()>;

const CASES: [(&str, Keys, Case); 9] = [
    ("receives first, many keys", Keys::Many, receives_first),
    ("receives first, one key", Keys::One, receives_first),
    ("sends first, many keys", Keys::Many, sends_first),
    ("sends first, one key", Keys::One, sends_first),
    ("receives cancelled, one key", Keys::One, cancel_receives),
    ("sends cancelled, one key", Keys::One, cancel_sends),
    ("receives dropped in mid-transfer", Keys::Many, drop_started),
    ("timeouts, all at once", Keys::Many, time_out_together),
    ("timeouts, one by one", Keys::Many, time_out_singly),
];

pub fn table(counts: &[usize]) -> Result<()> {
    println!(
        "\nTensors of {} bytes in flight: µs, and bytes of heap at both ends, for each\n",
        ELEMENTS * size_of::<u32>()
    );
    let columns = || (LINKS.iter()).flat_map(|&link| counts.iter().map(move |&it| (link, it)));
    let heads = columns().map(|(link, count)| format!(" {link}, {count} |"));
    println!("| |{}", String::from_iter(heads));
    println!("|---|{}", "--:|".repeat(columns().count()));
    for (name, keys, case) in CASES {
        let mut cells = vec![(Vec::new(), Vec::new()); columns().count()];
        for _ in 0..ROUNDS {
            for ((link, count), (times, sizes)) in columns().zip(&mut cells) {
                let pair = Pair::new(link, count, keys)?;
                heap::forget_peak();
                let (start, held) = (Instant::now(), heap::held());
                case(&pair)?;
                times.push(start.elapsed().as_secs_f64() * 1e6 / count as f64);
                sizes.push(heap::peak().saturating_sub(held) as f64 / count as f64);
            }
        }
        let cell = |(times, sizes)| format!(" {:.1}, {:.0} |", median(times), median(sizes));
        println!(
            "| {name} |{}",
            String::from_iter(cells.into_iter().map(cell))
        );
    }
    Ok(())
}

struct Pair {
    sender: Node,
    receiver: Node,
    count: usize,
    keys: Keys,
}

impl Pair {
    fn new(link: Link, count: usize, keys: Keys) -> Result<Self> {
        let config = Config::new(Secret::new(job::secret())).link(link);
        let builder = Node::builder(config).bind(Ipv4Addr::LOCALHOST.into());
        let pair = Self {
            sender: builder.clone().build()?,
            receiver: builder.build()?,
            count,
            keys,
        };
        pair.catch_up().map(|()| pair)
    }

    fn key(&self, index: usize) -> Key {
        match self.keys {
            Keys::One => "x".into(),
            Keys::Many => (index as u64, "x").into(),
        }
    }

    fn sends(&self) -> Result<Vec<Operation<Tensor>>> {
        let send = |index| {
            let tensor = (self.sender).tensor_from(&[index as u32; ELEMENTS], [ELEMENTS])?;
            Ok((self.sender).send(self.receiver.peer(), self.key(index), tensor))
        };
        (0..self.count).map(send).collect()
    }

    fn receives(&self) -> Vec<Operation<Tensor>> {
        let receive = |index| self.receiver.recv(self.sender.peer(), self.key(index));
        (0..self.count).map(receive).collect()
    }

    /// Ends once the receiver has handled all that the sender has said so far.
    fn catch_up(&self) -> Result<()> {
        Ok(self.sender.notify(self.receiver.peer(), &[]).wait()?)
    }
}

/// Each end waits on a thread of its own.
fn finish(sends: Vec<Operation<Tensor>>, receives: Vec<Operation<Tensor>>) -> Result<()> {
    std::thread::scope(|scope| {
        let sent = scope.spawn(|| sends.into_iter().try_for_each(|it| it.wait().map(drop)));
        for (index, receive) in receives.into_iter().enumerate() {
            let is_right = receive.wait()?.as_slice::<u32>()? == [index as u32; ELEMENTS];
            ensure!(is_right, "tensor {index} arrived wrong");
        }
        Ok(sent.join().map_err(|_| anyhow!("the sender panicked"))??)
    })
}

fn receives_first(pair: &Pair) -> Result<()> {
    let receives = pair.receives();
    finish(pair.sends()?, receives)
}

fn sends_first(pair: &Pair) -> Result<()> {
    let sends = pair.sends()?;
    pair.catch_up()?;
    finish(sends, pair.receives())
}

/// In no order, since both ends of a queue are easy.
fn cancel(mut operations: Vec<Operation<Tensor>>) -> Result<()> {
    fastrand::Rng::with_seed(1).shuffle(&mut operations);
    for operation in operations {
        let result = operation.cancel();
        ensure!(result.is_err_and(|it| matches!(it.kind(), ErrorKind::Cancelled)));
    }
    Ok(())
}

fn cancel_receives(pair: &Pair) -> Result<()> {
    cancel(pair.receives())
}

fn cancel_sends(pair: &Pair) -> Result<()> {
    let sends = pair.sends()?;
    pair.catch_up()?;
    cancel(sends)?;
    pair.catch_up()
}

/// Each send has arrived or hears that it was refused, whichever came first.
fn drop_started(pair: &Pair) -> Result<()> {
    let sends = pair.sends()?;
    pair.catch_up()?;
    pair.receives().into_iter().rev().for_each(drop);
    for failure in sends.into_iter().filter_map(|send| send.wait().err()) {
        ensure!(
            matches!(failure.kind(), ErrorKind::Refused(_)),
            failure.error().clone()
        );
    }
    Ok(())
}

fn expect_timeout(operation: Operation<Tensor>) -> Result<()> {
    let result = operation.wait();
    ensure!(result.is_err_and(|it| matches!(it.kind(), ErrorKind::Timeout(_))));
    Ok(())
}

fn time_out_together(pair: &Pair) -> Result<()> {
    let (receives, now) = (pair.receives(), Instant::now());
    let receives = Vec::from_iter(receives.into_iter().map(|it| it.deadline(now)));
    receives.into_iter().try_for_each(expect_timeout)
}

fn time_out_singly(pair: &Pair) -> Result<()> {
    let mut receives = pair.receives().into_iter();
    receives.try_for_each(|it| expect_timeout(it.timeout(Duration::ZERO)))
}
