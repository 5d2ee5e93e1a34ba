//! The tensors of a model, in whichever form it is on disk.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::{Path, PathBuf};

use tensor_transport::{DType, Layout};

use super::index;
use super::writer::{ModelWriter, pytorch_metadata, refusal};
#[cfg(doc)]
use crate::Error;
use crate::Result;
use crate::checkpoint::{Checkpoint, Values, manifest_if_checkpoint};
use crate::disk::{self, Progress, Sink};
use crate::tensor_file::{Header, TensorFile, convert, is_convertible};

/// A model whose headers have been read and checked. Its tensors are read only when asked for.
#[derive(Debug)]
pub struct ModelReader {
    path: PathBuf,
    /// Each with the index of its file, or its place among a checkpoint's tensors.
    tensors: BTreeMap<String, (Layout, usize)>,
    storage: Storage,
}

#[derive(Debug)]
enum Storage {
    Files(Vec<TensorFile>),
    Checkpoint(Box<Checkpoint>),
}

impl ModelReader {
    /// Opens a safetensors file, an index of shards, a folder that holds either, or the folder of a
    /// checkpoint.
    ///
    /// # Errors
    /// [`Error::Model`] if it is none of those, or is incomplete or damaged.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        manifest_if_checkpoint(path)
            .and_then(|manifest| Self::with_manifest(path, manifest.as_deref(), &|| {}))
            .map_err(refusal("open", path))
    }

    /// The names and layouts of its tensors, in the order of the names.
    pub fn tensors(&self) -> impl ExactSizeIterator<Item = (&str, &Layout)> {
        (self.tensors.iter()).map(|(name, (layout, _))| (name.as_str(), layout))
    }

    /// The files' metadata. An entry on which shards differ describes them, and is left out.
    pub fn metadata(&self) -> BTreeMap<String, String> {
        let Storage::Files(files) = &self.storage else {
            return pytorch_metadata();
        };
        let entries = || files.iter().flat_map(|file| file.header.metadata());
        let mut common = BTreeMap::from_iter(entries().map(|(a, b)| (a.clone(), b.clone())));
        for (name, value) in entries() {
            if common.get(name).is_some_and(|kept| kept != value) {
                common.remove(name);
            }
        }
        common
    }

    /// The header of the model's file, if the model is the whole of one file.
    pub fn header(&self) -> Option<&Header> {
        match &self.storage {
            Storage::Files(files) if files.len() == 1 => Some(&files[0].header),
            _ => None,
        }
        .filter(|header| header.tensors().len() == self.tensors.len())
    }

    /// Fills `bytes` with one tensor.
    ///
    /// # Errors
    /// [`Error::Model`] if there is no such tensor of that size, or it cannot be read or is damaged.
    pub fn read_into(&mut self, name: &str, bytes: &mut [u8]) -> Result<()> {
        let read = match self.layout(name).cloned() {
            Some(layout) if layout.byte_len() == bytes.len() => {
                self.read_all(name, &layout, &|| {}, &mut |at, block| {
                    bytes[at * layout.dtype().size()..][..block.len()].copy_from_slice(block);
                    Ok(())
                })
            }
            _ => Err(format!("it has no {name:?} of {} bytes", bytes.len())),
        };
        read.map_err(refusal("read", &self.path))
    }

    /// Writes the model as one safetensors file, whole or not at all, with only a few MiB of it in
    /// memory. Floats of 16 bits or more become `floats`, if that is given.
    ///
    /// # Errors
    /// [`Error::Model`] if the model is damaged, a value is too large for `floats`, or the file
    /// cannot be written.
    pub fn export(&mut self, output: impl AsRef<Path>, floats: Option<DType>) -> Result<()> {
        let mut layouts = Vec::new();
        for (name, layout) in self.tensors() {
            let dtype = floats.filter(|&to| is_convertible(layout.dtype(), to));
            let dtype = dtype.unwrap_or(layout.dtype());
            layouts.push((name, Layout::new(dtype, layout.shape())?));
        }
        let layouts = layouts.iter().map(|(name, layout)| (*name, layout));
        let header = Header::new(layouts, &self.metadata())?;
        let mut writer = ModelWriter::create(output)?;
        writer.start(&header)?;
        for (name, layout) in header.tensors() {
            let mut write = |_, block: &[u8]| writer.write(block).map_err(|it| it.to_string());
            self.read_all(name, layout, &|| {}, &mut write)
                .map_err(refusal("export", &self.path))?;
        }
        writer.commit()
    }

    /// The model is a checkpoint if it has a manifest.
    pub(crate) fn with_manifest(
        path: &Path,
        manifest: Option<&[u8]>,
        progress: Progress<'_>,
    ) -> disk::Result<Self> {
        let mut tensors = BTreeMap::new();
        let storage = if let Some(text) = manifest {
            let checkpoint = Checkpoint::open(path, text)?;
            for (place, (name, layout)) in checkpoint.tensors.iter().enumerate() {
                if (tensors.insert(name.clone(), (layout.clone(), place))).is_some() {
                    return Err(format!("it lists {name:?} twice"));
                }
            }
            Storage::Checkpoint(checkpoint.into())
        } else {
            let mut files = Vec::new();
            for (file, names) in index::open(path, progress)? {
                for name in names {
                    let (layout, _) = file.header.find(&name).expect("the index was checked");
                    tensors.insert(name, (layout.clone(), files.len()));
                }
                files.push(file);
            }
            Storage::Files(files)
        };
        Ok(Self {
            path: path.into(),
            tensors,
            storage,
        })
    }

    pub(crate) fn layout(&self, name: &str) -> Option<&Layout> {
        self.tensors.get(name).map(|(layout, _)| layout)
    }

    pub(crate) fn checkpoint(&self) -> Option<&Checkpoint> {
        match &self.storage {
            Storage::Checkpoint(checkpoint) => Some(checkpoint),
            Storage::Files(_) => None,
        }
    }

    /// The checkpoint that the model is, and the place in it of a tensor that it has.
    pub(crate) fn in_checkpoint(&mut self, name: &str) -> (&mut Checkpoint, usize) {
        let Storage::Checkpoint(checkpoint) = &mut self.storage else {
            unreachable!("the caller has looked");
        };
        (checkpoint, self.tensors[name].1)
    }

    /// As [`read`](Self::read), for the whole tensor in the dtype of `layout`.
    pub(crate) fn read_all(
        &mut self,
        name: &str,
        layout: &Layout,
        progress: Progress<'_>,
        sink: Sink<'_>,
    ) -> disk::Result<()> {
        self.read(
            name,
            0..layout.element_count(),
            layout.dtype(),
            progress,
            sink,
        )
    }

    /// Gives `sink` some elements of a tensor that the model has, as `dtype`. From a checkpoint, they
    /// are made from the master weights, and only the end shows whether they were sound.
    pub(crate) fn read(
        &mut self,
        name: &str,
        elements: Range<usize>,
        dtype: DType,
        progress: Progress<'_>,
        sink: Sink<'_>,
    ) -> disk::Result<()> {
        let (ref layout, place) = self.tensors[name];
        let (mut room, mut overflow) = (Vec::new(), Ok(()));
        let stored = match &self.storage {
            Storage::Files(_) => layout.dtype(),
            Storage::Checkpoint(checkpoint) => checkpoint.stored_dtype(place),
        };
        let mut converting = |at, block: &[u8]| {
            progress();
            match convert((stored, dtype), block, &mut room) {
                Ok(block) => return sink(at, block),
                // Damage is the likelier cause, and shows only later.
                Err(problem) => overflow = Err(format!("in {name:?}, {problem}")),
            }
            Ok(())
        };
        match &mut self.storage {
            Storage::Files(files) => files[place].read(name, elements, &mut converting),
            Storage::Checkpoint(checkpoint) => {
                checkpoint.read(Values::Weights, place, elements, progress, &mut converting)
            }
        }?;
        overflow
    }
}
