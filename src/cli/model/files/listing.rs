//! The names, sizes and checksums of what is served.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

const BLOCK_BYTES: u64 = 1 << 20;

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Listing {
    /// Each one's path within the folder, and its size.
    pub files: Vec<(String, u64)>,
    /// The CRC-32 of each of the [blocks](Self::blocks).
    pub checksums: Vec<u32>,
    /// How many tensors the model has.
    pub tensors: usize,
}

#[derive(Clone, Copy)]
pub struct Block {
    pub file: usize,
    pub offset: u64,
    pub len: usize,
}

impl Listing {
    pub fn blocks(&self) -> Vec<Block> {
        let of_file = |(file, &(_, len)): (usize, &(String, u64))| {
            (0..len)
                .step_by(BLOCK_BYTES as usize)
                .map(move |offset| Block {
                    file,
                    offset,
                    len: BLOCK_BYTES.min(len - offset) as usize,
                })
        };
        self.files.iter().enumerate().flat_map(of_file).collect()
    }

    /// Whether a peer's listing adds up, and its files can all lie inside one folder.
    pub fn check(&self) -> Result<()> {
        let blocks = self.files.iter().map(|(_, len)| len.div_ceil(BLOCK_BYTES));
        ensure!(
            blocks.fold(0, u64::saturating_add) == self.checksums.len() as u64,
            "the server's checksums do not match the sizes of its files"
        );
        let names = BTreeSet::from_iter(self.files.iter().map(|(name, _)| name.as_str()));
        ensure!(
            names.len() == self.files.len(),
            "the server lists a file twice"
        );
        for name in &names {
            // Hidden names include `..`, and the folder in which the fetch keeps its blocks.
            let is_plain =
                |part: &str| !(part.is_empty() || part.starts_with('.') || part.contains('\0'));
            ensure!(
                name.split('/').all(is_plain),
                "the server lists {name:?}, which is hidden or outside the folder"
            );
            ensure!(
                !name
                    .match_indices('/')
                    .any(|(at, _)| names.contains(&name[..at])),
                "the server lists {name:?}, which is inside another file"
            );
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn check(names: &[&str], len: u64) -> Result<()> {
        let files = Vec::from_iter(names.iter().map(|&name| (name.into(), len)));
        Listing {
            files,
            ..Listing::default()
        }
        .check()
    }

    #[test]
    fn only_files_inside_the_folder_are_taken() {
        check(&["config.json", "a/b..c", "a/ü"], 0).unwrap();
        for name in [
            "../x",
            "a/../../x",
            "/etc/x",
            "",
            "a//b",
            "a/",
            ".",
            ".git/config",
            "a\0",
        ] {
            let refusal = check(&["fine", name], 0).unwrap_err().to_string();
            assert!(
                refusal.contains("outside the folder"),
                "{name:?}: {refusal}"
            );
        }
        assert!(check(&["a", "a"], 0).is_err());
        assert!(check(&["a", "a/b"], 0).is_err());
        assert!(check(&["a", "b"], u64::MAX).is_err());
    }
}
