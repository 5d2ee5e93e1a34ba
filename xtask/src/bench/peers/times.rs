//! The measured times, and what they come to.

use std::collections::BTreeMap;

use super::cases::{Case, Setting, floor};
use super::contenders::Contender;
use super::plan::Job;

/// Microseconds in each round, by contender, setting, operation and size.
#[derive(Default)]
pub struct Times(BTreeMap<(Contender, Setting, &'static str, usize), Vec<f64>>);

/// One operation at one size. Each figure is a median over the rounds.
#[derive(Clone, Copy)]
pub struct Cell {
    pub size: usize,
    pub ours: f64,
    pub best_peer: f64,
    /// The best peer's time over ours in the same round.
    pub ratio: f64,
}

impl Cell {
    pub fn is_under_floor(&self) -> bool {
        self.ratio < floor(self.size)
    }
}

pub fn median(values: impl IntoIterator<Item = f64>) -> f64 {
    let mut all = Vec::from_iter(values);
    all.sort_by(f64::total_cmp);
    (all[(all.len() - 1) / 2] + all[all.len() / 2]) / 2.0
}

/// The geometric mean of the ratios.
pub fn mean_ratio(cells: &[Cell]) -> f64 {
    (cells.iter().map(|cell| cell.ratio.ln()).sum::<f64>() / cells.len() as f64).exp()
}

impl Times {
    pub fn add(&mut self, job: &Job, operation: &'static str, size: usize, time: f64) {
        let key = (job.contender, job.setting, operation, size);
        self.0.entry(key).or_default().push(time);
    }

    pub fn of(&self, who: Contender, case: &Case, operation: &'static str, size: usize) -> &[f64] {
        &self.0[&(who, case.setting, operation, size)]
    }

    pub fn cell(&self, case: &Case, operation: &'static str, size: usize) -> Cell {
        let of = |contender| self.of(contender, case, operation, size);
        let ours = of(Contender::Tensorverbs(case.memory));
        let best = (0..ours.len()).map(|round| {
            let peers = case.peers.iter().map(|&peer| of(peer)[round]);
            peers.fold(f64::INFINITY, f64::min)
        });
        Cell {
            size,
            ours: median(ours.iter().copied()),
            best_peer: median(best.clone()),
            ratio: median(best.zip(ours).map(|(best, ours)| best / ours)),
        }
    }

    pub fn cells(&self, case: &Case) -> Vec<Cell> {
        let row =
            |&operation| (case.sizes.iter()).map(move |&size| self.cell(case, operation, size));
        case.operations.iter().flat_map(row).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::super::{cases, plan};
    use super::*;

    #[test]
    fn a_ratio_is_the_median_of_each_round_s_best_peer_and_ignores_the_yardsticks() {
        let (cases, mut times) = (&cases::all()[3..4], Times::default());
        for job in plan::jobs(cases, true) {
            let by_round = match job.contender {
                Contender::Tensorverbs(_) => [1.0, 2.0, 4.0],
                Contender::OpenMpi => [9.0, 4.0, 20.0],
                Contender::Ucx => [3.0, 8.0, 40.0],
                _ => [0.1; 3],
            };
            for &size in &job.sizes {
                for time in by_round {
                    times.add(&job, "allreduce", size, time);
                }
            }
        }
        let cells = times.cells(&cases[0]);
        assert_eq!(Vec::from_iter(cells.iter().map(|it| it.ratio)), [3.0; 5]);
        assert!((mean_ratio(&cells) - 3.0).abs() < 1e-9);
    }
}
