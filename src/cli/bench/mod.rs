//! `tensorverbs bench`.

pub mod data;
mod report;
mod workloads;

use std::env;
use std::ffi::OsString;
use std::process::Command;

use anyhow::{Context, Result};
use clap::ValueEnum;
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use self::report::Report;
use self::workloads::{AdamWStep, AllReduce, Transfer, Workload};
use crate::cli::exit::Usage;
use crate::cli::options;
use crate::cli::ranks::{self, Ending, Failed, Output};
use crate::cm_endpoint::environment::{self, variable};
use crate::{Group, GroupBuilder, LinkChoice, ReduceOp};

const SIZES: [usize; 5] = [4 << 10, 64 << 10, 1 << 20, 16 << 20, 256 << 20];
/// ResNet-50's parameters, in bytes.
const MODEL_SIZE: usize = 25_557_032 * size_of::<f32>();
const WARM_UPS: usize = 2;

const EXAMPLES: &str = "\
Examples:
  tensorverbs bench transfer --ranks 2 --link tcp --bytes 4KiB,1MiB
  tensorverbs bench allreduce --ranks 4 --memory heap --csv
  srun --nodes 2 tensorverbs bench adamw-step";

/// Measure an operation on f32 tensors.
///
/// Each run writes new data, passes a barrier, times one operation, and then checks every element
/// on every rank. The figure is the median over the runs, after two to warm up.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Arguments {
    /// What to measure.
    #[arg(value_parser = options::name_of::<Operation>())]
    operation: Operation,

    /// Start this many processes on this machine. Without it, join the job that RANK, WORLD_SIZE,
    /// MASTER_ADDR and MASTER_PORT describe.
    #[arg(long, value_name = "N", value_parser = ranks::count())]
    ranks: Option<usize>,

    /// The link to use [default: TENSORVERBS_LINK, or auto].
    #[arg(long, value_parser = options::link())]
    link: Option<LinkChoice>,

    /// Where the tensors are.
    #[arg(long, value_parser = options::name_of::<Memory>(), default_value = "pool")]
    memory: Memory,

    /// The sizes to measure, such as 4KiB,1MiB. K, KB and KiB all mean 1024 [default: 4KiB to
    /// 256MiB; for adamw-step, ResNet-50's 25,557,032 parameters].
    #[arg(long, value_name = "SIZES", value_delimiter = ',', value_parser = size)]
    bytes: Vec<usize>,

    /// How many runs to time [default: 201, or 9 above 1MiB].
    #[arg(long, value_name = "N", value_parser = options::count_up_to(10_000_000))]
    runs: Option<usize>,

    /// Print only rows of tensorverbs-LINK-MEMORY,OP,BYTES,MEDIAN_MICROSECONDS.
    #[arg(long)]
    csv: bool,

    /// Set for the ranks that --ranks starts.
    #[arg(long, hide = true)]
    bind_to_core: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Operation {
    /// From rank 0 into rank 1's own buffer, until rank 0 knows that it has arrived.
    Transfer,
    /// A sum in place. The slowest rank's time counts.
    Allreduce,
    /// From gradients ready to new weights on every rank. The slowest rank's time counts.
    AdamwStep,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Memory {
    /// The library's pool, which is registered and shared already.
    Pool,
    /// The system allocator.
    Heap,
}

/// A value as it is typed.
fn name(value: impl ValueEnum) -> String {
    let value = value.to_possible_value().expect("no value is hidden");
    value.get_name().to_owned()
}

fn size(text: &str) -> Result<usize, &'static str> {
    match options::size(text)? {
        bytes if bytes % size_of::<f32>() == 0 => Ok(bytes),
        _ => Err("the elements are f32, so the size must be a multiple of 4 bytes"),
    }
}

impl Arguments {
    fn sizes(&self) -> &[usize] {
        match (&self.bytes[..], self.operation) {
            ([], Operation::AdamwStep) => &[MODEL_SIZE],
            ([], _) => &SIZES,
            (sizes, _) => sizes,
        }
    }

    fn check(&self, ranks: Option<usize>) -> Result<(), Usage> {
        let problem = match self.operation {
            Operation::Transfer if ranks == Some(1) => "transfer needs at least 2 ranks",
            Operation::AdamwStep if self.memory == Memory::Heap => {
                "the parameter server keeps its weights in the pool; leave out --memory heap"
            }
            _ => return Ok(()),
        };
        Err(Usage(problem.into()))
    }

    /// The same arguments, for a rank of a job that exists.
    fn for_a_rank(&self) -> Vec<String> {
        let mut words = vec![
            "bench".into(),
            name(self.operation),
            "--bind-to-core".into(),
        ];
        words.push(format!("--memory={}", name(self.memory)));
        words.extend(self.link.map(|link| format!("--link={link}")));
        words.extend(self.bytes.iter().map(|bytes| format!("--bytes={bytes}")));
        words.extend(self.runs.map(|runs| format!("--runs={runs}")));
        words.extend(self.csv.then(|| "--csv".into()));
        words
    }
}

pub fn run(arguments: &Arguments, itself: Option<&[OsString]>) -> Result<()> {
    arguments.check(arguments.ranks)?;
    match arguments.ranks {
        Some(count) => start_ranks(arguments, count, itself),
        None => take_part(arguments),
    }
}

fn start_ranks(arguments: &Arguments, count: usize, itself: Option<&[OsString]>) -> Result<()> {
    let (program, first) = match itself {
        Some([program, first @ ..]) => (program.into(), first),
        _ => (
            env::current_exe().context("cannot find this program's file")?,
            &[][..],
        ),
    };
    // A key of the job's own, so that no config folder is needed.
    let mut key = [0; 32];
    getrandom::fill(&mut key).context("cannot get random bytes")?;
    let key = key.map(|byte| format!("{byte:02x}")).concat();
    let outcome = ranks::run(count, Output::Inherited, || {
        let mut command = Command::new(&program);
        command
            .args(first)
            .args(arguments.for_a_rank())
            .env("TENSORVERBS_KEY", &key);
        // This process has warned of them already.
        for unknown in environment::unknown() {
            command.env_remove(unknown.name);
        }
        command
    });
    outcome.map_err(|error| match error.downcast_ref() {
        Some(Failed {
            how: Ending::Status(2),
            ..
        }) => Usage(error.to_string()).into(),
        _ => error,
    })
}

/// Ranks that have just woken each other often share a core, for longer than a short run lasts.
fn bind_to_core(group: &Group) -> rustix::io::Result<()> {
    let allowed = sched_getaffinity(None)?;
    let cores = Vec::from_iter((0..CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core)));
    if cores.len() < group.size() {
        return Ok(());
    }
    let mut own = CpuSet::new();
    own.set(cores[group.rank()]);
    sched_setaffinity(None, &own)
}

fn take_part(arguments: &Arguments) -> Result<()> {
    let mut builder = GroupBuilder::from_env().map_err(|error| match error {
        crate::Error::Unset { name: "RANK", .. } if variable("WORLD_SIZE").is_none() => {
            Usage("pass --ranks N, or set RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT".into())
        }
        error => Usage(error.to_string()),
    })?;
    if let Some(link) = arguments.link {
        builder = builder.link(link);
    }
    let group = builder.join()?;
    arguments.check(Some(group.size()))?;
    if arguments.bind_to_core {
        bind_to_core(&group).context("cannot bind to a core")?;
    }
    measure_all(&group, arguments).with_context(|| format!("rank {}", group.rank()))
}

fn measure_all(group: &Group, arguments: &Arguments) -> Result<()> {
    let mut report = Report::new(group, arguments);
    for &bytes in arguments.sizes() {
        let (count, memory) = (bytes / size_of::<f32>(), arguments.memory);
        let runs = arguments
            .runs
            .unwrap_or(if bytes > 1 << 20 { 9 } else { 201 });
        let mut workload: Box<dyn Workload> = match arguments.operation {
            Operation::Transfer => Box::new(Transfer::new(group, count, memory)?),
            Operation::Allreduce => Box::new(AllReduce::new(group, count, memory)?),
            Operation::AdamwStep => Box::new(AdamWStep::new(group, count)?),
        };
        let seconds = median(group, &mut *workload, runs)?;
        // Once the barrier has let the other ranks go, their links may be gone.
        let link = report.links();
        // No figure is printed unless every rank's last check has passed.
        group.barrier()?;
        if group.rank() == 0 {
            report.row(&link, bytes, seconds).context("cannot print")?;
        }
    }
    Ok(())
}

fn median(group: &Group, workload: &mut dyn Workload, runs: usize) -> Result<f64> {
    let mut times = Vec::new();
    for run in 0..WARM_UPS + runs {
        workload.prepare(run)?;
        group.barrier()?;
        let mut slowest = [workload.time(run)?.as_secs_f64()];
        // This also keeps one rank's checking from taking a core that another still needs.
        group.all_reduce(&mut slowest, ReduceOp::Max)?;
        workload.check(run)?;
        times.extend(slowest.into_iter().filter(|_| run >= WARM_UPS));
    }
    times.sort_by(f64::total_cmp);
    Ok((times[(runs - 1) / 2] + times[runs / 2]) / 2.0)
}
