//! The optimizers.

use std::{array, ptr};

use gpu_direct::Error;
use gpu_direct::kernels::{Shard, Update};

use super::*;
use crate::support::gpu;

const COUNT: usize = 203;
const RATE: f64 = 0.013;
const BETAS: [f64; 2] = [0.9, 0.95];
const EPSILON: f64 = 1e-8;

#[derive(Clone, Copy, Debug)]
enum Rule {
    Sgd { momentum: f64, nesterov: bool },
    Adam { is_decoupled: bool },
}

#[derive(Clone, Copy, Debug)]
struct Case {
    element: DType,
    rule: Rule,
    decay: f64,
    scale: f64,
    shift: usize,
}

impl Case {
    /// Adam's is the third step. Also gives the number of arrays of state.
    fn update(self) -> (Update, usize) {
        match self.rule {
            Rule::Sgd { momentum, nesterov } => (
                Update::sgd(RATE, momentum, nesterov, self.decay),
                usize::from(momentum > 0.0),
            ),
            Rule::Adam {
                is_decoupled: false,
            } => (Update::adam(3, RATE, BETAS, EPSILON, self.decay), 2),
            Rule::Adam { is_decoupled: true } => {
                (Update::adamw(3, RATE, BETAS, EPSILON, self.decay), 2)
            }
        }
    }

    /// The new weight and state.
    fn model(self, gradient: f64, [weight, mean, square]: [f64; 3]) -> [f64; 3] {
        let r = rounding(self.element);
        let (penalty, decay) = match self.rule {
            Rule::Adam { is_decoupled: true } => (0.0, 1.0 - RATE * self.decay),
            _ => (self.decay, 1.0),
        };
        let mut gradient = r(gradient * r(self.scale));
        if penalty != 0.0 {
            gradient = r(gradient + r(r(penalty) * weight));
        }
        match self.rule {
            Rule::Sgd { momentum: 0.0, .. } => [r(weight - r(r(RATE) * gradient)), mean, square],
            Rule::Sgd { momentum, nesterov } => {
                let velocity = r(r(r(momentum) * mean) + gradient);
                let direction = if nesterov {
                    r(gradient + r(r(momentum) * velocity))
                } else {
                    velocity
                };
                [r(weight - r(r(RATE) * direction)), velocity, square]
            }
            Rule::Adam { .. } => {
                let [first, second] = BETAS.map(|beta| 1.0 - beta * (beta * beta));
                let mean = r(mean + r(r(1.0 - BETAS[0]) * r(gradient - mean)));
                let square =
                    r(r(r(BETAS[1]) * square) + r(r(r(1.0 - BETAS[1]) * gradient) * gradient));
                let denominator = r(r(r(square.sqrt()) * r(second.sqrt().recip())) + r(EPSILON));
                let step = r(r(r(RATE / first) * mean) / denominator);
                [r(r(weight * r(decay)) - step), mean, square]
            }
        }
    }

    fn check(self) {
        let (gpu, element, wide) = (gpu(), self.element, self.element.widened());
        let gradients = values(element, COUNT, 9);
        let mut before: [Bits; 3] = array::from_fn(|seed| values(wide, COUNT, seed));
        before[2]
            .iter_mut()
            .for_each(|square| *square &= mask(wide) >> 1);
        let after = Vec::from_iter((0..COUNT).map(|index| {
            self.model(
                widen(element, gradients[index]),
                before.each_ref().map(|it| widen(wide, it[index])),
            )
        }));
        let expected =
            |element, row: usize| Vec::from_iter(after.iter().map(|it| narrow(element, it[row])));

        let rows = before
            .each_ref()
            .map(|bits| Array::new(&gpu, wide, 0, bits));
        let [gradients, rounded] =
            [gradients, vec![0; COUNT]].map(|it| Array::new(&gpu, element, self.shift, &it));
        let ((update, states), state) = (self.update(), [rows[1].ptr(), rows[2].ptr()]);
        let shard = match element == wide {
            true => Shard::new(element, rows[0].ptr(), gradients.ptr(), COUNT),
            false => {
                Shard::new(element, rounded.ptr(), gradients.ptr(), COUNT).master(rows[0].ptr())
            }
        };
        let (update, shard) = (
            update.gradient_scale(self.scale),
            shard.state(&state[..states]),
        );
        // SAFETY: the arrays are apart, and outlive the kernel.
        run(&gpu, |stream| unsafe {
            gpu.update(stream, &update, &shard)
        });
        for (index, row) in rows[..=states].iter().enumerate() {
            row.assert_holds(&gpu, &expected(wide, index), &(self, index));
        }
        if element != wide {
            rounded.assert_holds(&gpu, &expected(element, 0), &self);
        }
    }
}

#[test]
#[ignore = "needs a CUDA driver"]
fn every_rule_updates_every_type() {
    let descents = [(0.0, false), (0.9, false), (0.9, true)]
        .map(|(momentum, nesterov)| Rule::Sgd { momentum, nesterov });
    let adams = [false, true].map(|is_decoupled| Rule::Adam { is_decoupled });
    for rule in descents.into_iter().chain(adams) {
        for element in FLOATS {
            for (decay, scale, shift) in [(0.0, 1.0, 0), (0.1, 0.37, 0), (0.1, 1.0, 1)] {
                Case {
                    element,
                    rule,
                    decay,
                    scale,
                    shift,
                }
                .check();
            }
        }
    }
}

#[test]
#[ignore = "needs a CUDA driver"]
fn a_shard_that_does_not_suit_its_rule_is_refused() {
    let gpu = gpu();
    let array = Array::new(&gpu, F32, 0, &[0]);
    let shard = |element| Shard::new(element, array.ptr(), array.ptr(), 1);
    let [plain, momentum] = [0.0, 0.9].map(|momentum| Update::sgd(RATE, momentum, false, 0.0));
    for (update, shard) in [
        (plain, shard(I32)),
        (plain, shard(F16)),
        (plain, shard(F32).master(array.ptr())),
        (momentum, shard(F32)),
    ] {
        // SAFETY: nothing is launched.
        let outcome = unsafe { gpu.update(ptr::null_mut(), &update, &shard) };
        assert!(matches!(outcome, Err(Error::Launch(_))), "{shard:?}");
    }
}
