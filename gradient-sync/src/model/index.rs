//! The files of a model, from the path of a file, an index or a folder.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Component, Path, PathBuf};

use serde::Deserialize;

use crate::disk::{self, Progress, Result, cannot};
use crate::tensor_file::{LONGEST_HEADER, TensorFile};

const USUAL_FILE: &str = "model.safetensors";
const USUAL_INDEX: &str = "model.safetensors.index.json";

/// A file, and those of its tensors that belong to the model.
pub(super) type Shard = (TensorFile, Vec<String>);

#[derive(Deserialize)]
struct Index {
    /// The shard of each tensor.
    weight_map: BTreeMap<String, PathBuf>,
}

/// Opens them all, so that a problem with the last shows before the first is read.
pub(super) fn open(path: &Path, progress: Progress<'_>) -> Result<Vec<Shard>> {
    let path = match path.is_dir() {
        true => &choose_in(path)?,
        false => path,
    };
    if !(path.extension()).is_some_and(|it| it.eq_ignore_ascii_case("json")) {
        let file = TensorFile::open(path, None)?;
        let names = Vec::from_iter(file.header.tensors().map(|(name, _)| name.into()));
        return Ok(vec![(file, names)]);
    }
    let index = Index::read(path).map_err(cannot("read", path))?;
    // Not where the index leads if it is a link, as in the cache of Hugging Face.
    index.open_shards(path.parent().unwrap_or(path), progress)
}

/// What transformers would load, or else the folder's one index, or else its one file.
fn choose_in(folder: &Path) -> Result<PathBuf> {
    let mut names = BTreeSet::new();
    for entry in folder.read_dir().map_err(cannot("list", folder))? {
        let name = entry.map_err(cannot("list", folder))?.file_name();
        names.insert(name.to_string_lossy().into_owned());
    }
    // macOS leaves a hidden `._NAME` beside each file that it copies.
    names.retain(|name| !name.starts_with('.'));
    let ending_in =
        |end| Vec::from_iter(names.iter().filter(|it| it.to_lowercase().ends_with(end)));
    let indexes = ending_in(".safetensors.index.json");
    let files = ending_in(".safetensors");
    let name = match (&indexes[..], &files[..]) {
        // Saving one file where there were shards leaves their index behind.
        _ if names.contains(USUAL_FILE) => USUAL_FILE,
        _ if names.contains(USUAL_INDEX) => USUAL_INDEX,
        ([index], _) => index,
        ([], []) => return Err("it holds no .safetensors file, and no checkpoint".into()),
        ([], _) if files.iter().any(|name| is_shard(name)) => {
            return Err(format!("it holds shards, but not their {USUAL_INDEX}"));
        }
        ([], [file]) => file,
        ([], several) | (several, _) => {
            return Err(format!("it holds several models; name one of {several:?}"));
        }
    };
    Ok(folder.join(name))
}

/// Whether a name is like `model-00001-of-00004.safetensors`.
fn is_shard(name: &str) -> bool {
    let is_digit = |c: char| c.is_ascii_digit();
    (name.rsplit_once("-of-"))
        .is_some_and(|(start, end)| start.ends_with(is_digit) && end.starts_with(is_digit))
}

impl Index {
    fn read(path: &Path) -> Result<Self> {
        let bytes = disk::read_whole(path, LONGEST_HEADER).map_err(|error| error.to_string())?;
        let json = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes);
        let index: Self = serde_json::from_slice(json).map_err(|error| match error.is_eof() {
            true => format!("the index ends too soon ({error}); it may be truncated"),
            false => format!("it is not an index of shards, in JSON and UTF-8 ({error})"),
        })?;
        match index.weight_map.is_empty() {
            true => Err("the index lists no tensor".into()),
            false => Ok(index),
        }
    }

    fn open_shards(self, folder: &Path, progress: Progress<'_>) -> Result<Vec<Shard>> {
        let mut shards = BTreeMap::<_, Vec<_>>::new();
        for (tensor, shard) in self.weight_map {
            let stays_inside = |part| matches!(part, Component::Normal(_) | Component::CurDir);
            if !shard.components().all(stays_inside) {
                return Err(format!(
                    "the index puts {tensor:?} in {shard:?}, which is outside its folder"
                ));
            }
            shards.entry(folder.join(shard)).or_default().push(tensor);
        }
        let missing = Vec::from_iter(shards.keys().filter(|it| it.symlink_metadata().is_err()));
        if let [first, ..] = missing[..] {
            let (count, total) = (missing.len(), shards.len());
            return Err(format!(
                "the shard {first:?} is missing ({count} of {total} are); download the model again"
            ));
        }
        let open = |(path, listed): (PathBuf, Vec<String>)| {
            let file = TensorFile::open(&path, None)?;
            progress();
            match listed.iter().find(|it| file.header.find(it).is_none()) {
                Some(tensor) => Err(format!(
                    "the index puts {tensor:?} in {path:?}, which does not hold it"
                )),
                None => Ok((file, listed)),
            }
        };
        shards.into_iter().map(open).collect()
    }
}
