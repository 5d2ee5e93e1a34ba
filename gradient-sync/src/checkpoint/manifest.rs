//! The file that says what a checkpoint holds, and where.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use crate::disk::Result;

const FORMAT: &str = "tensorverbs-checkpoint";
const VERSION: u64 = 2;
/// No job gets there, and counting on from there cannot overflow.
const MOST_STEPS: u64 = 1 << 53;

/// What every version starts with.
#[derive(Deserialize)]
struct Label {
    format: String,
    version: u64,
}

#[derive(Serialize, Deserialize)]
struct Envelope<'a> {
    format: &'a str,
    version: u64,
    /// Of the text of the contents.
    crc32: u32,
    #[serde(borrow)]
    contents: &'a RawValue,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Manifest {
    /// Names the folder of the shards. It is below 2^53, so that any JSON reader keeps it whole.
    pub id: u64,
    /// The ids of the saves whose shards this one has made needless.
    #[serde(default)]
    pub replaces: Vec<u64>,
    pub steps: u64,
    /// Of every parameter's stored values: `f32` or `f64`.
    pub dtype: String,
    /// Of the weights as the server had them. Version 1 does not say.
    pub weights_dtype: Option<String>,
    pub loss_scale: f64,
    /// The user's own.
    pub metadata: BTreeMap<String, String>,
    pub groups: Vec<GroupEntry>,
    pub parameters: Vec<ParameterEntry>,
    /// Rank 0's shard holds them. Version 1 has no such list.
    pub untrained: Option<Vec<UntrainedEntry>>,
    pub has_residuals: bool,
    /// One for each rank that saved.
    pub shards: Vec<ShardEntry>,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct GroupEntry {
    pub name: String,
    pub learning_rate: f64,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct ParameterEntry {
    pub name: String,
    pub shape: Vec<usize>,
    pub updates: u64,
    pub state: Vec<String>,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct UntrainedEntry {
    pub name: String,
    pub dtype: String,
    pub shape: Vec<usize>,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct ShardEntry {
    pub header_crc32: u32,
    pub pieces: Vec<PieceEntry>,
}

/// Some elements of the parameter with this index, in row-major order.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct PieceEntry {
    pub parameter: usize,
    pub start: usize,
    pub end: usize,
}

impl Manifest {
    pub fn encode(&self) -> Vec<u8> {
        let contents = serde_json::value::to_raw_value(self).expect("a manifest always serializes");
        let envelope = Envelope {
            format: FORMAT,
            version: VERSION,
            crc32: crc32fast::hash(contents.get().as_bytes()),
            contents: &contents,
        };
        serde_json::to_vec_pretty(&envelope).expect("so does its envelope")
    }

    pub fn decode(text: &[u8]) -> Result<Self> {
        let damaged = |cause| format!("its manifest is damaged, or is some other file ({cause})");
        let label: Label = serde_json::from_slice(text).map_err(damaged)?;
        if label.format != FORMAT {
            return Err(format!(
                "its manifest has the format {:?}, not {FORMAT:?}",
                label.format
            ));
        }
        if !(1..=VERSION).contains(&label.version) {
            return Err(format!(
                "it has format version {}, and this release reads version 1 to version {VERSION}; use the release that wrote it, or a later one",
                label.version
            ));
        }
        let envelope: Envelope = serde_json::from_slice(text).map_err(damaged)?;
        if crc32fast::hash(envelope.contents.get().as_bytes()) != envelope.crc32 {
            return Err("its manifest does not match its checksum".into());
        }
        let manifest: Self = serde_json::from_str(envelope.contents.get()).map_err(damaged)?;
        manifest.check_pieces()?;
        let updates = manifest.parameters.iter().map(|entry| entry.updates);
        if let Some(count) = updates.chain([manifest.steps]).find(|&it| it > MOST_STEPS) {
            return Err(format!(
                "it counts {count} steps, over the limit of {MOST_STEPS}"
            ));
        }
        Ok(manifest)
    }

    /// In the order of the shards, each parameter's pieces follow on from each other to its end.
    fn check_pieces(&self) -> Result<()> {
        let mut ends = vec![0; self.parameters.len()];
        let is_tiled = (self.shards.iter().flat_map(|shard| &shard.pieces)).all(|piece| {
            let end = ends.get_mut(piece.parameter);
            piece.start < piece.end
                && end.is_some_and(|end| std::mem::replace(end, piece.end) == piece.start)
        });
        let count =
            |entry: &ParameterEntry| entry.shape.iter().fold(1, |n, &len| len.saturating_mul(n));
        match is_tiled && self.parameters.iter().map(count).eq(ends) {
            true => Ok(()),
            false => Err("the pieces in its manifest do not make up its parameters".into()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn manifest(pieces: &[(usize, usize, usize)]) -> Manifest {
        let shard = |&(parameter, start, end)| ShardEntry {
            header_crc32: 7,
            pieces: vec![PieceEntry {
                parameter,
                start,
                end,
            }],
        };
        Manifest {
            id: 1,
            replaces: Vec::new(),
            steps: 2,
            weights_dtype: None,
            untrained: None,
            dtype: "f32".into(),
            loss_scale: 0.1 + 0.2,
            metadata: BTreeMap::new(),
            groups: Vec::new(),
            parameters: vec![ParameterEntry {
                name: "w".into(),
                shape: vec![2, 3],
                updates: 2,
                state: Vec::new(),
            }],
            has_residuals: false,
            shards: pieces.iter().map(shard).collect(),
        }
    }

    #[test]
    fn no_flipped_bit_or_cut_goes_unnoticed() {
        let text = manifest(&[(0, 0, 4), (0, 4, 6)]).encode();
        assert_eq!(Manifest::decode(&text).unwrap().loss_scale, 0.1 + 0.2);
        for at in 0..text.len() {
            assert!(Manifest::decode(&text[..at]).is_err());
            for bit in 0..8 {
                let mut flipped = text.clone();
                flipped[at] ^= 1 << bit;
                assert!(
                    Manifest::decode(&flipped).is_err(),
                    "bit {bit} of byte {at}"
                );
            }
        }
    }

    #[test]
    fn gaps_overlaps_and_strays_are_refused() {
        for pieces in [
            &[(0, 0, 4)][..],
            &[(0, 0, 3), (0, 4, 6)],
            &[(0, 0, 4), (0, 3, 6)],
            &[(0, 0, 9), (0, 9, 6)],
            &[(0, 0, 6), (1, 0, 1)],
        ] {
            let error = Manifest::decode(&manifest(pieces).encode()).unwrap_err();
            assert!(error.contains("do not make up"), "{pieces:?}: {error}");
        }
    }

    #[test]
    fn a_later_version_is_named_whatever_else_it_holds() {
        let error =
            Manifest::decode(br#"{"format": "tensorverbs-checkpoint", "version": 9}"#).unwrap_err();
        assert!(
            error.contains("version 9") && error.contains("version 1"),
            "{error}"
        );
    }
}
