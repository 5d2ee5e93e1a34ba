//! The whole model as one rank has it, for readers and for a file. No other rank takes part.

use std::collections::HashMap;
use std::path::Path;

use tensor_transport::{Layout, Publication, Tensor};

use super::core::{Core, Phase};
use crate::device_slice::{DeviceSlice, DeviceSliceMut};
use crate::disk::BLOCK;
use crate::model::{Header, ModelWriter, pytorch_metadata};
use crate::{Error, Result};

/// A tensor's name, its layout, and its bytes in order.
type Entry<'a> = (&'a str, Layout, Vec<DeviceSlice<'a>>);

impl Core {
    /// The weights of the last step that ended, and then the untrained tensors.
    fn snapshot(&self) -> Result<Vec<Entry<'_>>> {
        let memory = self.memory.as_ref().filter(|_| self.phase != Phase::Torn);
        let (memory, layout) = (memory.ok_or(Error::StepFailed)?, &self.layout);
        let mut entries = Vec::new();
        for (index, parameter) in layout.parameters.iter().enumerate() {
            let (range, own, declared) = (&parameter.range, &parameter.own, &parameter.declared);
            let part =
                |range| DeviceSlice::of(&memory.weights[parameter.bucket], layout.stored(&range));
            let backup = memory.backup.as_ref().map_or(Ok(None), |it| it.of(index));
            let parts = match backup? {
                Some(old) => vec![
                    part(range.start..own.start)?,
                    old,
                    part(own.end..range.end)?,
                ],
                None => vec![part(range.clone())?],
            };
            let shape = Layout::new(self.settings.dtype, &declared.shape)?;
            entries.push((declared.name.as_str(), shape, parts));
        }
        for (name, shape) in self.untrained.layouts() {
            let bytes = self.untrained.get(name)?.slice()?;
            entries.push((name, shape.clone(), vec![bytes]));
        }
        Ok(entries)
    }

    pub fn publish(&self, name: &str) -> Result<u64> {
        self.whole_memory("publish the weights")?;
        let node = self.group.transport();
        let mut publication = Publication::new().metadata("step", self.steps.to_string());
        for (name, layout, parts) in self.snapshot()? {
            let room = self.backend.pool(node).alloc(layout.byte_len());
            let mut copy =
                Tensor::from_buffer(room.map_err(tensor_transport::Error::from)?, layout)?;
            let mut at = 0;
            for part in parts {
                DeviceSliceMut::of(&mut copy, at..at + part.len())?.copy_from(&part)?;
                at += part.len();
            }
            publication = publication.tensor(name, copy);
        }
        Ok(node.publish(name, publication)?)
    }

    pub fn save_weights(&self, path: &Path) -> Result<()> {
        let entries = self.snapshot()?;
        let layouts = entries.iter().map(|(name, layout, _)| (*name, layout));
        let header = Header::new(layouts, &pytorch_metadata())?;
        let parts: HashMap<_, _> = entries.iter().map(|(name, _, it)| (*name, it)).collect();
        let (mut writer, mut room) = (ModelWriter::create(path)?, Vec::new());
        writer.start(&header)?;
        for part in header.tensors().flat_map(|(name, _)| parts[name]) {
            for block in part.blocks(BLOCK) {
                writer.write(block.read(&mut room)?)?;
            }
        }
        writer.commit()
    }
}
