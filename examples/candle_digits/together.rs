//! A training loop. `diff alone.rs together.rs` shows all that data parallelism changes.

use candle_core::{Module, Result};
use candle_nn::{AdamW, Optimizer, ParamsAdamW, VarMap, loss};
use tensorverbs::{Group, candle::DataParallel};

use super::{BATCH, Digits, EPOCHS};

pub fn train(model: &impl Module, map: &VarMap, digits: &Digits) -> Result<Group> {
    let group = tensorverbs::candle::join_from_env()?;
    let settings = ParamsAdamW {
        lr: 0.01,
        ..ParamsAdamW::default()
    };
    let mut optimizer = DataParallel::<AdamW>::from_varmap(&group, map, settings)?;
    for _ in 0..EPOCHS {
        for batch in 0..digits.len() / BATCH {
            let rows = batch * BATCH..(batch + 1) * BATCH;
            let rows = rows.skip(group.rank()).step_by(group.size());
            let (pixels, labels) = digits.select(rows)?;
            let loss = loss::cross_entropy(&model.forward(&pixels)?, &labels)?;
            let loss = (loss * ((labels.elem_count() * group.size()) as f64 / BATCH as f64))?;
            optimizer.backward_step(&loss)?;
        }
    }
    Ok(group)
}
