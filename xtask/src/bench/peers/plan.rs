//! The programs to start, so that each time is measured once however many cases use it.

use std::collections::{BTreeMap, BTreeSet};

use super::cases::{Case, Setting};
use super::contenders::Contender;

/// One start of one program, which measures each of the operations at each of the sizes.
pub struct Job {
    pub contender: Contender,
    pub setting: Setting,
    pub operations: Vec<&'static str>,
    pub sizes: Vec<usize>,
}

/// Ours, the peers, and then the yardsticks if they are wanted.
pub fn contenders(case: &Case, has_yardsticks: bool) -> Vec<Contender> {
    let yardsticks = if has_yardsticks {
        case.yardsticks()
    } else {
        &[]
    };
    [
        &[Contender::Tensorverbs(case.memory)],
        case.peers,
        yardsticks,
    ]
    .concat()
}

/// A machine's speed drifts, so rivals follow each other, and no long call comes between short ones.
pub fn jobs(cases: &[Case], has_yardsticks: bool) -> Vec<Job> {
    let mut wanted = BTreeMap::<_, BTreeSet<usize>>::new();
    for case in cases {
        for contender in contenders(case, has_yardsticks) {
            for &size in &case.sizes {
                let is_long = size > 1 << 20 && !contender.is_slow_to_start();
                for &operation in case.operations {
                    let key = (case.setting, is_long, contender, operation);
                    wanted.entry(key).or_default().insert(size);
                }
            }
        }
    }
    let mut alike = BTreeMap::<_, Vec<_>>::new();
    for ((setting, is_long, contender, operation), sizes) in wanted {
        let key = (setting, is_long, contender, sizes);
        alike.entry(key).or_default().push(operation);
    }
    let job = |((setting, _, contender, sizes), operations)| Job {
        contender,
        setting,
        operations,
        sizes: Vec::from_iter(sizes),
    };
    alike.into_iter().map(job).collect()
}

#[cfg(test)]
mod tests {
    use super::super::cases;
    use super::*;

    #[test]
    fn every_time_that_a_case_needs_is_measured_once() {
        let cases = cases::all();
        let jobs = jobs(&cases, true);
        for case in &cases {
            for contender in contenders(case, true) {
                let is_its = |job: &&Job| (job.contender, job.setting) == (contender, case.setting);
                for operation in case.operations {
                    let its = jobs.iter().filter(is_its);
                    let its = its.filter(|job| job.operations.contains(operation));
                    let sizes = its.flat_map(|job| &job.sizes);
                    let needed = sizes.filter(|size| case.sizes.contains(size));
                    assert_eq!(needed.count(), case.sizes.len(), "{operation} of {case}");
                }
            }
        }
    }
}
