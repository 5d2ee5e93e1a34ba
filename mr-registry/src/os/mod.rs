//! Getting pages from Linux. Nothing here logs, because the global allocator runs it.

mod available;
mod file;
mod huge_pages;
mod mapping;
mod numa;
mod pages;

pub(crate) use available::available_memory;
pub(crate) use file::map_read_only;
pub(crate) use huge_pages::HUGE_PAGE;
pub use huge_pages::HugePages;
pub(crate) use pages::{Pages, Placement, Sharing};
pub(crate) use rustix::param::page_size;
