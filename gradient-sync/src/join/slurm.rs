//! What Slurm's variables mean.

use super::variables::Variables;

/// Ports made from a job's number. Linux gives outgoing connections higher ones.
const PORTS: std::ops::Range<u64> = 20000..32000;
/// Step numbers from here on stand for a batch script, the shell of salloc, and the like.
const FIRST_SPECIAL_STEP: u64 = 0xffff_fff0;

pub(super) fn step(variables: &Variables<'_>) -> Option<String> {
    let step = variables.first_of(&["SLURM_STEP_ID", "SLURM_STEPID"])?;
    Some(step.value)
}

fn number(variables: &Variables<'_>, name: &str) -> Option<u64> {
    variables.get(name)?.parse::<u32>().ok().map(u64::from)
}

/// Whether srun started this process beside the job's other tasks. A batch script and the shell of
/// an allocation have a number of tasks too, and may call themselves task 0.
pub(super) fn is_task(variables: &Variables<'_>) -> bool {
    if variables.get("SLURM_PROCID").as_deref() != Some("0") {
        return variables.get("SLURM_PROCID").is_some();
    }
    let Some(step) = step(variables) else {
        return variables.get("SLURM_JOB_ID").is_none();
    };
    !step.parse().is_ok_and(|it: u64| it >= FIRST_SPECIAL_STEP) && !is_typed_in_a_task(variables)
}

/// In `srun --pty bash`, the task is the shell. It leads a session, and gives each command a
/// process group of its own.
fn is_typed_in_a_task(variables: &Variables<'_>) -> bool {
    // Either is 0 if its leader is outside the container, which rustix's `Pid` cannot hold.
    // SAFETY: the calls take and return only integers.
    let (session, group) = unsafe { (libc::getsid(0), libc::getpgrp()) };
    let is_shell = |task: u64| session as u64 == task && group as u64 != task;
    variables.get("SLURM_PTY_PORT").is_some()
        && number(variables, "SLURM_TASK_PID").is_none_or(is_shell)
}

/// Whether task 0 is sure to be on the first of the step's nodes, which Slurm lists in sorted order.
pub(super) fn starts_on_first_node(variables: &Variables<'_>) -> bool {
    let distribution = variables.get("SLURM_DISTRIBUTION").unwrap_or_default();
    !distribution.starts_with("arbitrary") && variables.get("SLURM_HET_SIZE").is_none()
}

/// The step's first node.
pub(super) fn master(variables: &Variables<'_>) -> Option<String> {
    let list = variables.first_of(&["SLURM_STEP_NODELIST", "SLURM_JOB_NODELIST"])?;
    Some(first_node(&list.value))
}

/// Jobs that share a node usually have numbers close together, and so get different ports.
pub(super) fn port(variables: &Variables<'_>) -> Option<u16> {
    let step = number(variables, "SLURM_STEP_ID").unwrap_or(0);
    let mixed = number(variables, "SLURM_JOB_ID")? * 17 + step;
    Some((PORTS.start + mixed % (PORTS.end - PORTS.start)) as u16)
}

/// The first name in a list such as `rack[2-3]n[07,09],login`.
fn first_node(list: &str) -> String {
    let (mut name, mut rest) = (String::new(), list);
    loop {
        let (plain, after) = rest.split_at(rest.find(['[', ',']).unwrap_or(rest.len()));
        name.push_str(plain);
        let Some((numbers, after)) = after
            .strip_prefix('[')
            .and_then(|open| open.split_once(']'))
        else {
            return name;
        };
        name.extend(numbers.split([',', '-']).next());
        rest = after;
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_first_node_is_found_in_any_list() {
        for (list, first) in [
            ("solo", "solo"),
            ("a,b[1-2]", "a"),
            ("gpu-[10,20],x", "gpu-10"),
            ("rack[2-3]n[07,09].ib,login", "rack2n07.ib"),
        ] {
            assert_eq!(super::first_node(list), first);
        }
    }
}
