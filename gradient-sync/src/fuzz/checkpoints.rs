//! A real checkpoint that is altered, given right checksums again, and loaded.

use std::fs;
use std::path::PathBuf;

use arbitrary::{Result, Unstructured};
use serde_json::{Value, json};
use tempfile::TempDir;

use super::assert_printable;
use crate::checkpoint::shard_path;
use crate::{AdamW, Group, ParameterServer};

/// A group of one, and the checkpoint that it has saved.
#[derive(Debug)]
pub struct Checkpoints {
    group: Group,
    folder: TempDir,
    shard: PathBuf,
    contents: Value,
    header: Value,
    data: Vec<u8>,
}

fn server(group: &Group) -> ParameterServer<f32> {
    let builder = ParameterServer::builder(group).optimizer(AdamW::new(0.1));
    let builder = builder.parameter("w", &[1.0; 6]).parameter("b", &[2.0]);
    builder.untrained("n", [], &[3i64]).build().unwrap()
}

impl Checkpoints {
    /// Saves the checkpoint that each input starts from.
    pub fn save() -> Self {
        let (group, folder) = (super::ranks::alone(), tempfile::tempdir().unwrap());
        server(&group).save(&folder).unwrap();
        let manifest = fs::read(folder.path().join("checkpoint.json")).unwrap();
        let contents = serde_json::from_slice::<Value>(&manifest).unwrap()["contents"].take();
        let shard = shard_path(folder.path(), contents["id"].as_u64().unwrap(), 0);
        let bytes = fs::read(&shard).unwrap();
        let (len, rest) = bytes.split_first_chunk().unwrap();
        let (header, data) = rest.split_at(usize::from_le_bytes(*len));
        Self {
            group,
            folder,
            shard,
            contents,
            header: serde_json::from_slice(header).unwrap(),
            data: data.into(),
        }
    }

    /// A load either fails with a printable error and changes nothing, or training goes on.
    pub fn load_altered(&self, input: &[u8]) {
        let input = &mut Unstructured::new(input);
        let (mut contents, mut header) = (self.contents.clone(), self.header.clone());
        let mut alter_one = || match input.arbitrary::<u8>()? % 4 {
            0 => Ok(false),
            1 => alter(input, &mut header).map(|()| true),
            _ => alter(input, &mut contents).map(|()| true),
        };
        while alter_one() == Ok(true) {}

        let header = header.to_string().into_bytes();
        if let Some(checksum) = contents.pointer_mut("/shards/0/header_crc32") {
            *checksum = crc32fast::hash(&header).into();
        }
        let crc32 = crc32fast::hash(contents.to_string().as_bytes());
        let manifest = json!({
            "format": "tensorverbs-checkpoint", "version": 2, "crc32": crc32, "contents": contents,
        });
        let mut manifest = manifest.to_string().into_bytes();
        let mut shard = [&header.len().to_le_bytes()[..], &header, &self.data].concat();
        // What is left of the input may also overwrite bytes of either file.
        if let Ok((kind @ (1 | 2), at)) = input.arbitrary::<(u8, u16)>() {
            let file = if kind == 1 { &mut manifest } else { &mut shard };
            let bytes = file.iter_mut().skip(at.into());
            (bytes.zip(input.bytes(input.len()).unwrap())).for_each(|(old, &new)| *old = new);
        }
        fs::write(self.folder.path().join("checkpoint.json"), manifest).unwrap();
        fs::write(&self.shard, shard).unwrap();

        let mut server = server(&self.group);
        if let Err(error) = server.load(&self.folder) {
            assert_printable(error);
            assert_eq!(server.steps(), 0);
        }
        assert_eq!(server.weights().unwrap().get("w").unwrap(), [1.0; 6]);
        server.split().unwrap().1.zero().unwrap();
        server.step().unwrap();
    }
}

/// Replaces, repeats, renames or removes one value at any depth.
fn alter(input: &mut Unstructured<'_>, value: &mut Value) -> Result<()> {
    let choice = input.arbitrary::<u8>()?;
    match value {
        Value::Array(items) if !items.is_empty() && choice < 248 => {
            let index = input.choose_index(items.len())?;
            match choice {
                0..208 => alter(input, &mut items[index])?,
                208..228 if items.len() < 8 => items.push(items[index].clone()),
                _ => drop(items.remove(index)),
            }
        }
        Value::Object(fields) if !fields.is_empty() && choice < 248 => {
            let name = input.choose_iter(fields.keys())?.clone();
            match choice {
                0..232 => alter(input, &mut fields[&name])?,
                232..240 => drop(fields.insert(text(input)?, fields[&name].clone())),
                _ => drop(fields.remove(&name)),
            }
        }
        Value::Number(_) | Value::Null if choice < 224 => {
            *value = match choice % 4 {
                0 => u64::MAX.into(),
                1 => input.int_in_range(0..=8)?.into(),
                2 => (u64::MAX >> input.int_in_range(0..=63)?).into(),
                _ => input.arbitrary::<f64>()?.into(),
            }
        }
        Value::Bool(flag) if choice < 224 => *flag = !*flag,
        _ => *value = text(input)?.into(),
    }
    Ok(())
}

fn text(input: &mut Unstructured<'_>) -> Result<String> {
    let texts = [
        "\x1b[2J", "../w", "w", "b", "n", "f64", "f16", "u8", "F64", "U8", "",
    ];
    Ok((*input.choose(&texts)?).into())
}
