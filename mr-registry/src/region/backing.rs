//! What keeps a region's memory allocated.

use std::os::fd::BorrowedFd;

use crate::os::Pages;

#[derive(Default)]
pub(crate) enum Backing {
    Pages(Pages),
    /// Memory that someone else keeps alive.
    #[default]
    Foreign,
}

impl Backing {
    pub(super) fn file(&self) -> Option<BorrowedFd<'_>> {
        match self {
            Self::Pages(pages) => pages.file(),
            _ => None,
        }
    }
}
