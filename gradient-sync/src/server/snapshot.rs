//! The whole model as one rank has it, for readers and for a file. No other rank takes part.

use std::collections::HashMap;
use std::path::Path;

use tensor_transport::weights::{Shard, WeightPublisher, WeightSet};
use tensor_transport::{Layout, Publication};

use super::core::{Core, Phase};
use super::layout::Parameter;
use crate::device_slice::{DeviceSlice, DeviceSliceMut, allocate};
use crate::disk::BLOCK;
use crate::model::{Header, ModelWriter, pytorch_metadata};
use crate::{Error, Result};

/// A tensor's name, its layout, and its bytes in order.
type NamedTensor<'a> = (&'a str, Layout, Vec<DeviceSlice<'a>>);

impl Core {
    /// The weights of the last step that ended, and then the untrained tensors.
    fn snapshot(&self) -> Result<Vec<NamedTensor<'_>>> {
        let memory = self.memory.as_ref().filter(|_| self.phase != Phase::Torn);
        let memory = memory.ok_or(Error::StepFailed)?;
        let mut tensors = Vec::new();
        for (index, parameter) in self.layout.parameters.iter().enumerate() {
            let Parameter { range, own, .. } = parameter;
            let part = |range| parameter.slice(&memory.weights, &range);
            let backup = memory.backup.as_ref().map_or(Ok(None), |it| it.of(index));
            let parts = match backup? {
                Some(old) => vec![
                    part(range.start..own.start)?,
                    old,
                    part(own.end..range.end)?,
                ],
                None => vec![part(range.clone())?],
            };
            let layout = Layout::new(self.settings.dtype, &parameter.shape)?;
            tensors.push((parameter.name.as_str(), layout, parts));
        }
        for (name, tensor) in self.untrained.iter() {
            tensors.push((name, tensor.layout().clone(), vec![tensor.slice()?]));
        }
        Ok(tensors)
    }

    pub fn publish(&self, name: &str) -> Result<u64> {
        self.whole_memory("publish the weights")?;
        let node = self.group.transport();
        let mut publication = Publication::new().metadata("step", self.steps.to_string());
        for (name, layout, parts) in self.snapshot()? {
            let mut copy = allocate(self.backend.pool(node), layout)?;
            let mut at = 0;
            for part in parts {
                DeviceSliceMut::of(&mut copy, at..at + part.len())?.copy_from(&part)?;
                at += part.len();
            }
            publication = publication.tensor(name, copy);
        }
        Ok(node.publish(name, publication)?)
    }

    pub fn publish_to(&self, publisher: &mut WeightPublisher) -> Result<u64> {
        let memory = self.whole_memory("publish the weights")?;
        let mut weights = WeightSet::new().metadata("step", self.steps.to_string());
        for parameter @ Parameter {
            name, shape: whole, ..
        } in &self.layout.parameters
        {
            // Every rank has all of it, so they divide it by rows. A scalar is replicated.
            let (mut shape, mut offset) = (whole.clone(), vec![0; whole.len()]);
            if let Some(&rows) = whole.first() {
                let [start, end] =
                    [0, 1].map(|it| rows * (publisher.rank() + it) / publisher.size());
                (shape[0], offset[0]) = (end - start, start);
            }
            let row = whole.iter().skip(1).product::<usize>();
            let first = parameter.range.start + offset.first().map_or(0, |start| start * row);
            let (bucket, dtype) = (&memory.weights[parameter.bucket], self.settings.dtype);
            let shard = Shard::in_buffer(
                name,
                bucket,
                first * dtype.size(),
                &Layout::new(dtype, shape)?,
            );
            weights = weights.shard(shard.of_whole(whole, offset));
        }
        for (name, tensor) in self.untrained.iter().filter(|_| publisher.rank() == 0) {
            weights = weights.shard(tensor.shard(name));
        }
        Ok(publisher.publish(&weights)?)
    }

    pub fn save_weights(&self, path: &Path) -> Result<()> {
        let tensors = self.snapshot()?;
        let layouts = tensors.iter().map(|(name, layout, _)| (*name, layout));
        let header = Header::new(layouts, &pytorch_metadata())?;
        let parts: HashMap<_, _> = tensors.iter().map(|(name, _, it)| (*name, it)).collect();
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
