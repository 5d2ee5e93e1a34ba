//! `tensorverbs serve`, `fetch` and `export`.
#![cfg(feature = "cli")]

mod export;
mod folders;
mod one_file;
mod support;
