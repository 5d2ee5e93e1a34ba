//! One safetensors file, be it a model's or a checkpoint's.

mod dtypes;
mod file;
mod header;

pub(crate) use self::dtypes::{convert, is_convertible};
pub(crate) use self::file::TensorFile;
pub use self::header::Header;
pub(crate) use self::header::LONGEST_HEADER;
