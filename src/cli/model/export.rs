//! `tensorverbs export`.

use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::Result;

use crate::DType;
use crate::cli::options;
use crate::model::ModelReader;

const EXAMPLES: &str = "\
Examples:
  tensorverbs export runs/7 --output model.safetensors
  tensorverbs export runs/7 --output master.safetensors --dtype f32";

/// Write a checkpoint's weights as a plain safetensors file, whole or not at all.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Arguments {
    /// The folder that a parameter server saved to.
    checkpoint: PathBuf,

    /// The file to write. One that is there is replaced, once the new one is complete.
    #[arg(long, value_name = "FILE.safetensors")]
    output: PathBuf,

    /// The type of the floats [default: the types that the server had].
    #[arg(long, value_parser = options::name_of::<Float>())]
    dtype: Option<Float>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Float {
    F16,
    Bf16,
    F32,
    F64,
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let floats = arguments.dtype.map(|dtype| match dtype {
        Float::F16 => DType::F16,
        Float::Bf16 => DType::BF16,
        Float::F32 => DType::F32,
        Float::F64 => DType::F64,
    });
    let mut model = ModelReader::open(&arguments.checkpoint)?;
    model.export(&arguments.output, floats)?;
    // The file is in place, whether or not anyone reads this.
    let _ = writeln!(io::stdout(), "exported {} tensors", model.tensors().len());
    Ok(())
}
