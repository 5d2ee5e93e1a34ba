//! Moving a tensor without a matching call by the program that owns it.

mod export;
mod grant;
mod pages;
mod paired;
mod publication;
mod remote;
mod version;

pub use export::{Descriptor, Export, ExportOptions};
pub use grant::Grant;
pub use pages::Pages;
pub use paired::{Arrival, PairedBuffer};
#[cfg(any(test, fuzzing))]
pub(crate) use publication::Manifest;
pub use publication::Publication;
pub use remote::{Batch, Remote};
pub use version::Version;

fn out_of_range(side: &'static str, offset: usize, len: usize, size: usize) -> crate::ErrorKind {
    let [offset, len, size] = [offset, len, size].map(|it| it as u64);
    crate::ErrorKind::Connection(cm_endpoint::Error::OutOfRange {
        side,
        offset,
        len,
        size,
    })
}
