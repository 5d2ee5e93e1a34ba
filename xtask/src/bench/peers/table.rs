//! The times of one case, and what they come to.

use std::fmt;

use anyhow::Result;

use super::cases::Case;
use super::contenders::Contender;

pub struct Table<'a> {
    case: &'a Case,
    /// This library, then its peers, then the yardsticks.
    contenders: Vec<Contender>,
    /// Microseconds by round, contender and size.
    rounds: Vec<Vec<Vec<f64>>>,
}

impl<'a> Table<'a> {
    /// The contenders take turns, since a machine's speed drifts.
    pub fn measure(
        case: &'a Case,
        rounds: usize,
        mut times_of: impl FnMut(Contender) -> Result<Vec<f64>>,
    ) -> Result<Self> {
        let contenders = [&[Contender::Tensorverbs], case.peers, case.yardsticks()].concat();
        let round = |_| contenders.iter().copied().map(&mut times_of).collect();
        let rounds = (0..rounds).map(round).collect::<Result<_>>()?;
        Ok(Self {
            case,
            contenders,
            rounds,
        })
    }

    /// For each size, the median over the rounds of `figure`.
    fn medians(&self, figure: impl Fn(&[Vec<f64>], usize) -> f64) -> Vec<f64> {
        let median = |size| {
            let mut all = Vec::from_iter(self.rounds.iter().map(|round| figure(round, size)));
            all.sort_by(f64::total_cmp);
            (all[(all.len() - 1) / 2] + all[all.len() / 2]) / 2.0
        };
        (0..self.case.sizes().len()).map(median).collect()
    }

    /// The best peer's time over this library's in the same round.
    pub fn ratios(&self) -> Vec<f64> {
        self.medians(|round, size| {
            let peers = round[1..=self.case.peers.len()]
                .iter()
                .map(|times| times[size]);
            peers.fold(f64::INFINITY, f64::min) / round[0][size]
        })
    }
}

pub fn geometric_mean(values: &[f64]) -> f64 {
    values
        .iter()
        .product::<f64>()
        .powf(1.0 / values.len() as f64)
}

/// As Markdown.
impl fmt::Display for Table<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let sizes = self.case.sizes();
        let mut row = |name: &str, cells: Vec<String>| {
            let cells = String::from_iter(cells.iter().map(|cell| format!(" {cell:>8} |")));
            writeln!(f, "| {name:30} |{cells}")
        };
        let size = |&bytes: &usize| match bytes >> 20 {
            0 => format!("{} KiB", bytes >> 10),
            mebibytes => format!("{mebibytes} MiB"),
        };
        row(&self.case.to_string(), sizes.iter().map(size).collect())?;
        row("---", vec!["--:".into(); sizes.len()])?;
        for (index, contender) in self.contenders.iter().enumerate() {
            let times = self.medians(|round, size| round[index][size]);
            let cell = |&time: &f64| format!("{time:.*}", usize::from(time < 100.0));
            row(contender.name(), times.iter().map(cell).collect())?;
        }
        row(
            "ratio",
            self.ratios()
                .iter()
                .map(|ratio| format!("{ratio:.2}"))
                .collect(),
        )
    }
}

#[cfg(test)]
mod tests {
    use super::super::cases::CASES;
    use super::*;

    #[test]
    fn a_ratio_is_the_median_of_each_round_s_best_peer_and_ignores_the_yardsticks() {
        let mut round = 0;
        let table = Table::measure(&CASES[0], 3, |contender| {
            round += usize::from(contender == Contender::Tensorverbs);
            let by_round = match contender {
                Contender::Tensorverbs => [1.0, 2.0, 4.0],
                Contender::OpenMpi => [9.0, 4.0, 20.0],
                Contender::Ucx => [3.0, 8.0, 40.0],
                _ => [0.1; 3],
            };
            Ok(vec![by_round[round - 1]; 5])
        });
        assert_eq!(table.unwrap().ratios(), [3.0; 5]);
        assert_eq!(geometric_mean(&[2.0, 8.0]), 4.0);
    }
}
