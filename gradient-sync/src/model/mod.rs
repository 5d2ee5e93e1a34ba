//! Models on disk: safetensors files, folders in the layout of Hugging Face, and checkpoints.
//!
//! ```no_run
//! use gradient_sync::model::ModelReader;
//!
//! # fn main() -> gradient_sync::Result<()> {
//! let mut model = ModelReader::open("runs/7")?;
//! for (name, layout) in model.tensors() {
//!     println!("{name}: {layout}");
//! }
//! model.export("model.safetensors", None)?;
//! # Ok(())
//! # }
//! ```

mod index;
mod reader;
mod writer;

pub use self::reader::ModelReader;
pub use self::writer::ModelWriter;
pub(crate) use self::writer::pytorch_metadata;
pub use crate::tensor_file::Header;
