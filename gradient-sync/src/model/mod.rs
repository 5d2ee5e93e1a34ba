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

mod dtypes;
mod file;
mod header;
mod index;
mod reader;
mod writer;

use std::path::Path;

pub(crate) use self::dtypes::{convert, is_convertible};
pub(crate) use self::file::TensorFile;
pub use self::header::Header;
pub use self::reader::ModelReader;
pub use self::writer::ModelWriter;
pub(crate) use self::writer::pytorch_metadata;
use crate::Error;

fn refusal(action: &'static str, path: &Path) -> impl Fn(String) -> Error {
    move |problem| Error::Model {
        action,
        path: path.into(),
        problem,
    }
}
