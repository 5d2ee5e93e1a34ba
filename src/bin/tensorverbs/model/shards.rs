//! The files of a model, from the path of a file, an index or a folder.

use std::collections::{BTreeMap, BTreeSet};
use std::io::Read;
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde::Deserialize;

use super::file::{LONGEST_HEADER, ModelFile, open_regular};

const USUAL_INDEX: &str = "model.safetensors.index.json";

#[derive(Deserialize)]
struct Index {
    /// The shard of each tensor.
    weight_map: BTreeMap<String, PathBuf>,
}

/// Opens them all, so that a problem with the last shows before the first is loaded.
pub fn open(path: &Path) -> Result<Vec<ModelFile>> {
    let path = match path.is_dir() {
        true => &choose_in(path).with_context(|| format!("cannot serve {path:?}"))?,
        false => path,
    };
    if !path
        .extension()
        .is_some_and(|it| it.eq_ignore_ascii_case("json"))
    {
        return Ok(vec![ModelFile::open(path)?]);
    }
    let index = Index::read(path).with_context(|| format!("cannot read {path:?}"))?;
    // Not where the index leads if it is a link, as in the cache of Hugging Face.
    let folder = path.parent().unwrap_or(path);
    (index.open_shards(folder)).with_context(|| format!("cannot serve {path:?}"))
}

/// The folder's index, or else its one file.
fn choose_in(folder: &Path) -> Result<PathBuf> {
    let mut names = BTreeSet::new();
    for entry in folder.read_dir()? {
        names.insert(entry?.file_name().to_string_lossy().into_owned());
    }
    // macOS leaves a hidden `._NAME` beside each file that it copies.
    names.retain(|name| !name.starts_with('.'));
    let ending_in = |end| {
        Vec::from_iter(
            names
                .iter()
                .filter(|name| name.to_lowercase().ends_with(end)),
        )
    };
    let (indexes, files) = (
        ending_in(".safetensors.index.json"),
        ending_in(".safetensors"),
    );
    let name = match (&indexes[..], &files[..]) {
        _ if names.contains(USUAL_INDEX) => USUAL_INDEX,
        ([index], _) => index,
        ([], []) => bail!("it holds no .safetensors file"),
        ([], _) if files.iter().any(|name| is_shard(name)) => {
            bail!("it holds shards, but not their {USUAL_INDEX}")
        }
        ([], [file]) => file,
        ([], several) | (several, _) => bail!("it holds several models; name one of {several:?}"),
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
        let mut bytes = Vec::new();
        let len = (open_regular(path)?.take(LONGEST_HEADER + 1)).read_to_end(&mut bytes)?;
        ensure!(
            len as u64 <= LONGEST_HEADER,
            "the index is over the limit of {LONGEST_HEADER} bytes"
        );
        let json = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes);
        let index: Self = serde_json::from_slice(json).map_err(|error| match error.is_eof() {
            true => anyhow!("the index ends too soon ({error}); it may be truncated"),
            false => anyhow!("it is not an index of shards, in JSON and UTF-8 ({error})"),
        })?;
        ensure!(!index.weight_map.is_empty(), "the index lists no tensor");
        Ok(index)
    }

    fn open_shards(&self, folder: &Path) -> Result<Vec<ModelFile>> {
        let mut shards = BTreeMap::<_, Vec<_>>::new();
        for (tensor, shard) in &self.weight_map {
            let stays_inside = |part| matches!(part, Component::Normal(_) | Component::CurDir);
            ensure!(
                shard.components().all(stays_inside),
                "the index puts {tensor:?} in {shard:?}, which is outside its folder"
            );
            shards.entry(folder.join(shard)).or_default().push(tensor);
        }
        let missing = Vec::from_iter(shards.keys().filter(|it| it.symlink_metadata().is_err()));
        if let [first, ..] = missing[..] {
            let (count, total) = (missing.len(), shards.len());
            bail!(
                "the shard {first:?} is missing ({count} of {total} are); download the model again"
            );
        }
        let open = |(path, listed): (PathBuf, Vec<&String>)| {
            let file = ModelFile::open(&path)?;
            if let Some(tensor) = listed.iter().find(|it| file.header.info(it).is_none()) {
                bail!("the index puts {tensor:?} in {path:?}, which does not hold it");
            }
            for tensor in file.header.offset_keys() {
                match self.weight_map.get(&tensor) {
                    Some(shard) if folder.join(shard) == path => {}
                    Some(shard) => {
                        bail!("{path:?} holds {tensor:?}, which the index puts in {shard:?}")
                    }
                    None => bail!("{path:?} holds {tensor:?}, which the index does not list"),
                }
            }
            Ok(file)
        };
        shards.into_iter().map(open).collect()
    }
}
