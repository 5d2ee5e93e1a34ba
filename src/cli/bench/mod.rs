//! `tensorverbs bench`.

mod buffer;
pub mod data;
mod report;
mod workloads;

use std::env;
use std::ffi::OsString;
use std::process::Command;

use anyhow::{Context, Result};
use clap::ValueEnum;

use self::buffer::Place;
use self::report::Report;
use self::workloads::Workload;
use crate::cli::exit::Usage;
use crate::cli::options;
use crate::cli::ranks::{self, Ending, Failed, Output};
use crate::cm_endpoint::environment::{self, variable};
use crate::{Gpu, Group, GroupBuilder, LinkChoice, ReduceOp};

const SIZES: [usize; 5] = [4 << 10, 64 << 10, 1 << 20, 16 << 20, 256 << 20];
/// ResNet-50's parameters.
const MODEL_COUNT: usize = 25_557_032;
const WARM_UPS: usize = 2;

const EXAMPLES: &str = "\
Examples:
  tensorverbs bench transfer --ranks 2 --link tcp --bytes 4KiB,1MiB
  tensorverbs bench allreduce,allgather --ranks 4 --memory heap --dtype bf16 --csv
  srun --nodes 2 tensorverbs bench adamw-step";

/// Measure transfers, collectives and optimizer steps.
///
/// Each run writes new data, passes a barrier, times one operation, and then checks every element
/// on every rank. The figure is the median over the runs, after two to warm up. A
/// collective's time is its slowest rank's.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Arguments {
    /// What to measure. Commas separate several.
    #[arg(required = true, num_args = 1, value_delimiter = ',')]
    #[arg(value_parser = options::name_of::<Operation>())]
    operations: Vec<Operation>,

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

    /// The type of the elements.
    #[arg(long, value_parser = options::name_of::<Dtype>(), default_value = "f32")]
    dtype: Dtype,

    /// The sizes of the largest buffer, such as 4KiB,1MiB. One that is cut into a part for each
    /// rank is rounded down. K, KB and KiB all mean 1024 [default: 4KiB to 256MiB; for adamw-step,
    /// ResNet-50's 25,557,032 parameters].
    #[arg(long, value_name = "SIZES", value_delimiter = ',', value_parser = options::size)]
    bytes: Vec<usize>,

    /// Start each buffer this many elements into its allocation, so that it is not aligned.
    #[arg(long, value_name = "ELEMENTS", default_value_t = 0)]
    offset: usize,

    /// How many runs to time [default: 201, or 9 above 1MiB].
    #[arg(long, value_name = "N", value_parser = options::count_up_to(10_000_000))]
    runs: Option<usize>,

    /// Print only rows of tensorverbs-LINK-MEMORY,OP,BYTES,MEDIAN_MICROSECONDS.
    #[arg(long)]
    csv: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Operation {
    /// From rank 0 into rank 1's own buffer, until rank 0 knows that it has arrived.
    Transfer,
    /// A sum in place.
    Allreduce,
    /// From rank 0, in place.
    Broadcast,
    /// From a part on each rank into a whole buffer.
    Allgather,
    /// A sum, from whole buffers into a part on each rank.
    Reducescatter,
    /// From one whole buffer into another.
    Alltoall,
    /// From gradients ready to new weights on every rank.
    AdamwStep,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Memory {
    /// The library's pool, which is registered and shared already.
    Pool,
    /// The system allocator.
    Heap,
    /// The GPU with the rank's number, modulo the number of GPUs.
    Gpu,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Dtype {
    F64,
    F32,
    F16,
    Bf16,
    I64,
    I32,
    U8,
}

impl Dtype {
    fn size(self) -> usize {
        match self {
            Self::F64 | Self::I64 => 8,
            Self::F32 | Self::I32 => 4,
            Self::F16 | Self::Bf16 => 2,
            Self::U8 => 1,
        }
    }
}

/// A value as it is typed.
fn name(value: impl ValueEnum) -> String {
    let value = value.to_possible_value().expect("no value is hidden");
    value.get_name().to_owned()
}

impl Arguments {
    fn sizes(&self, operation: Operation) -> Vec<usize> {
        match (&self.bytes[..], operation) {
            ([], Operation::AdamwStep) => vec![MODEL_COUNT * self.dtype.size()],
            ([], _) => SIZES.to_vec(),
            (sizes, _) => sizes.to_vec(),
        }
    }

    fn check(&self, ranks: Option<usize>) -> Result<(), Usage> {
        let (dtype, size) = (name(self.dtype), self.dtype.size());
        let steps = self.operations.contains(&Operation::AdamwStep);
        let problem = if self.bytes.iter().any(|bytes| bytes % size != 0) {
            &format!("the elements are {dtype}, so a size must be a multiple of {size} bytes")
        } else if self.operations.contains(&Operation::Transfer) && ranks == Some(1) {
            "transfer needs at least 2 ranks"
        } else if steps && self.memory == Memory::Heap {
            "the parameter server keeps its weights in the pool; leave out --memory heap"
        } else if steps && self.offset != 0 {
            "the parameter server places its own weights; leave out --offset"
        } else if steps && !matches!(self.dtype, Dtype::F32 | Dtype::F16 | Dtype::Bf16) {
            "adamw-step takes f32, f16 or bf16"
        } else {
            return Ok(());
        };
        Err(Usage(problem.into()))
    }

    /// The same arguments, for a rank of a job that exists.
    fn for_a_rank(&self) -> Vec<String> {
        let mut words = vec![
            "bench".into(),
            Vec::from_iter(self.operations.iter().copied().map(name)).join(","),
            format!("--memory={}", name(self.memory)),
            format!("--dtype={}", name(self.dtype)),
            format!("--offset={}", self.offset),
        ];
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
    let outcome = ranks::run(count, 0, Output::Inherited, || {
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
    measure_all(&group, arguments).with_context(|| format!("rank {}", group.rank()))
}

fn measure_all(group: &Group, arguments: &Arguments) -> Result<()> {
    let gpu = match arguments.memory {
        Memory::Gpu => Some(Gpu::new(group.rank() % Gpu::count()?.max(1))?),
        Memory::Pool | Memory::Heap => None,
    };
    let place = Place {
        group,
        memory: arguments.memory,
        gpu: gpu.as_ref(),
        offset: arguments.offset,
    };
    (arguments.operations.iter()).try_for_each(|&operation| measure(operation, &place, arguments))
}

fn measure(operation: Operation, place: &Place<'_>, arguments: &Arguments) -> Result<()> {
    let (group, dtype) = (place.group, arguments.dtype);
    let mut report = Report::new(group, operation, arguments);
    for bytes in arguments.sizes(operation) {
        let usual = if bytes > 1 << 20 { 9 } else { 201 };
        let runs = arguments.runs.unwrap_or(usual);
        let mut workload = workloads::new(operation, dtype, bytes / dtype.size(), place)?;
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
