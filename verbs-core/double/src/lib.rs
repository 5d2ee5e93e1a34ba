#![doc = include_str!("../README.md")]

mod counts;
mod entry;
mod load;
mod nic;

pub use counts::Counts;
pub use load::Double;
