//! A training loop. `diff alone.rs together.rs` shows all that data parallelism changes.

use candle_core::{Module, Result};
use candle_nn::{AdamW, Optimizer, ParamsAdamW, VarMap, loss};

use super::{BATCH, Digits, EPOCHS};

pub fn train(model: &impl Module, map: &VarMap, digits: &Digits) -> Result<()> {
    let settings = ParamsAdamW {
        lr: 0.01,
        ..ParamsAdamW::default()
    };
    let mut optimizer = AdamW::new(map.all_vars(), settings)?;
    for _ in 0..EPOCHS {
        for batch in 0..digits.len() / BATCH {
            let rows = batch * BATCH..(batch + 1) * BATCH;
            let (pixels, labels) = digits.select(rows)?;
            let loss = loss::cross_entropy(&model.forward(&pixels)?, &labels)?;
            optimizer.backward_step(&loss)?;
        }
    }
    Ok(())
}
