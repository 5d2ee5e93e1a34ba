//! The host's own time for an operation on the RDMA link, against a device that completes at once.
//!
//! One thread plays all peers. Every figure includes the NIC's work: a lock for each post and
//! poll, the checks of the keys, and the copy of the bytes. Exits with 1 if a target is missed.

#[path = "../../tests/counts/bare.rs"]
mod bare;
mod chunks;
#[path = "../../tests/counts/support.rs"]
mod support;

use std::process::ExitCode;
use std::time::{Duration, Instant};

use cm_endpoint::Event;
use tensor_transport::Batch;
use verbs_core::simulated::SimulatedDevice;

use self::bare::Bare;
use self::chunks::chunks;
use self::support::{
    Holder, connections, gathered, instant_nic, nodes, opened, pattern, scattered,
};

/// Of a message, a tensor or a piece: so few that copying them hides nothing.
const BYTES: usize = 64;
const PIECES: usize = 1000;
const SEND_TARGET: Option<f64> = Some(500.);
const PIECE_TARGET: Option<f64> = Some(100.);
const ROUNDS: usize = 21;
const ROUND: Duration = Duration::from_millis(20);

/// A name, a time in nanoseconds, and the time that it must stay under.
type Row = (&'static str, f64, Option<f64>);

fn main() -> ExitCode {
    let nic = instant_nic();
    let parts = [
        messages,
        tensors,
        bare_pieces,
        pieces,
        tensor_pieces,
        chunks,
    ];
    // The parts take turns, so that a slow spell of the machine falls on all alike.
    let rounds = [(); ROUNDS].map(|()| Vec::from_iter(parts.iter().flat_map(|part| part(&nic))));
    println!("| {BYTES} bytes, ns | median | best round | target |\n|---|--:|--:|--:|");
    let mut verdict = ExitCode::SUCCESS;
    for (row, &(name, _, target)) in rounds[0].iter().enumerate() {
        let mut times = rounds.each_ref().map(|round| round[row].1);
        times.sort_by(f64::total_cmp);
        let (time, best) = (times[ROUNDS / 2], times[0]);
        let target = match target {
            Some(target) if time < target => format!("{target}"),
            Some(target) => {
                verdict = ExitCode::FAILURE;
                format!("{target}, MISSED")
            }
            None => String::new(),
        };
        println!("| {name} | {time:.0} | {best:.0} | {target} |");
    }
    verdict
}

/// Adds the time that `work` takes, with that of one look at the clock, to `total`.
fn timed<T>(total: &mut Duration, work: impl FnOnce() -> T) -> T {
    let start = Instant::now();
    let result = work();
    *total += start.elapsed();
    result
}

/// For each total that `run` adds to, the mean nanoseconds a run, after as long again to warm up.
/// A mean counts what only some runs pay, such as a completion or a credit.
fn measure<const N: usize>(mut run: impl FnMut(&mut [Duration; N])) -> [f64; N] {
    let [_, warm] = [(); 2].map(|()| {
        let (end, mut totals, mut runs) = (Instant::now() + ROUND, [Duration::ZERO; N], 0.);
        while runs == 0. || Instant::now() < end {
            run(&mut totals);
            runs += 1.;
        }
        totals.map(|total| total.as_nanos() as f64 / runs)
    });
    warm
}

fn messages(nic: &SimulatedDevice) -> Vec<Row> {
    let ([mut a, mut b], message) = (connections(nic), pattern(BYTES));
    let [sender, receiver] = measure(|[sender, receiver]| {
        timed(sender, || {
            a.send(&message, &[]).unwrap();
            a.progress(|_| {}).unwrap();
        });
        let mut arrived = [0; BYTES];
        let keep = |event: Event<'_>| match event {
            Event::Message(bytes) => arrived.copy_from_slice(bytes),
            other => panic!("{other:?}"),
        };
        timed(receiver, || b.progress(keep).unwrap());
        assert_eq!(arrived[..], message);
    });
    vec![
        ("cm-endpoint: `send` and `progress`", sender, SEND_TARGET),
        ("cm-endpoint: the receiver's `progress`", receiver, None),
    ]
}

fn tensors(nic: &SimulatedDevice) -> Vec<Row> {
    let [a, b] = nodes(nic);
    let bytes = pattern(BYTES);
    let mut tensors = (a.tensor_from(&bytes, [BYTES]).ok()).zip(b.zeros::<u8>([BYTES]).ok());
    let [sender, receiver] = measure(|[sender, receiver]| {
        let (source, mut room) = tensors.take().unwrap();
        room.as_bytes_mut().unwrap().fill(0);
        let receiving = timed(receiver, || b.recv_into(a.peer(), "x", room));
        let sending = timed(sender, || a.send(b.peer(), "x", source));
        let received = timed(receiver, || receiving.wait().unwrap());
        let source = timed(sender, || sending.wait().unwrap());
        assert_eq!(received.as_bytes().unwrap(), bytes);
        tensors = Some((source, received));
    });
    vec![
        ("tensor-transport: `send` and `wait`", sender, SEND_TARGET),
        ("tensor-transport: `recv_into` and `wait`", receiver, None),
    ]
}

fn bare_pieces(nic: &SimulatedDevice) -> Vec<Row> {
    let mut bare = Bare::new(nic, PIECES as u32, PIECES * BYTES);
    let [read] = measure(|[total]| {
        timed(total, || {
            bare.read(PIECES, BYTES).unwrap();
            bare.poll().result().unwrap();
        });
    });
    vec![("verbs-core: a READ in a chain", read / PIECES as f64, None)]
}

fn pieces(nic: &SimulatedDevice) -> Vec<Row> {
    let (mut holder, buffer) = Holder::new(nic, PIECES * BYTES);
    let (pieces, expected) = (scattered(PIECES, BYTES), gathered(PIECES, BYTES));
    let mut local = Some(buffer);
    let times = measure(|[read, write]| {
        let mut buffer = local.take().unwrap();
        buffer.as_mut_slice().unwrap().fill(0);
        let buffer = timed(read, || {
            holder.start_read(buffer, &pieces);
            holder.finish()
        });
        assert!(buffer.as_slice().unwrap() == expected);
        local = Some(timed(write, || {
            holder.start_write(buffer, &pieces);
            holder.finish()
        }));
    });
    let [read, write] = times.map(|time| time / PIECES as f64);
    vec![
        ("cm-endpoint: a piece of a read", read, PIECE_TARGET),
        ("cm-endpoint: a piece of a write", write, PIECE_TARGET),
    ]
}

fn tensor_pieces(nic: &SimulatedDevice) -> Vec<Row> {
    let nodes = nodes(nic);
    let (_export, remote, tensor) = opened(&nodes, PIECES * BYTES);
    let (pieces, expected) = (scattered(PIECES, BYTES), gathered(PIECES, BYTES));
    let batch = || Batch::new(pieces.iter().copied());
    let mut local = Some(tensor);
    let times = measure(|[read, write]| {
        let mut tensor = local.take().unwrap();
        tensor.as_bytes_mut().unwrap().fill(0);
        let tensor = timed(read, || remote.read(batch(), tensor).wait().unwrap());
        assert!(tensor.as_bytes().unwrap() == expected);
        local = Some(timed(write, || {
            remote.write(batch(), tensor).wait().unwrap()
        }));
    });
    let [read, write] = times.map(|time| time / PIECES as f64);
    vec![
        ("tensor-transport: a piece of a read", read, PIECE_TARGET),
        ("tensor-transport: a piece of a write", write, PIECE_TARGET),
    ]
}
