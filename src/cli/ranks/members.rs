//! The processes in the ranks' process groups.

use std::fs;
use std::io::ErrorKind;
use std::os::unix::fs::FileTypeExt;

use rustix::process::Pid;

pub struct Member {
    pub id: Pid,
    pub group: Pid,
    /// Whether its standard input is a pipe, as with the gzip of `> >(gzip > log.gz)`. Such a
    /// process ends by itself after its writers, and may hold output until then.
    pub is_filter: bool,
}

/// Those that still run. Without `/proc`, none is found.
pub fn of(groups: &[Pid]) -> Vec<Member> {
    if groups.is_empty() {
        return Vec::new();
    }
    let member = |entry: fs::DirEntry| {
        let id = Pid::from_raw(entry.file_name().to_str()?.parse().ok()?)?;
        let group = group_of(id).filter(|group| groups.contains(group))?;
        let program = fs::read_link(entry.path().join("exe"));
        let has_ended = program.is_err_and(|error| error.kind() == ErrorKind::NotFound);
        let input = fs::metadata(entry.path().join("fd/0"));
        (!has_ended).then(|| Member {
            id,
            group,
            is_filter: input.is_ok_and(|input| input.file_type().is_fifo()),
        })
    };
    let processes = fs::read_dir("/proc").into_iter().flatten().flatten();
    processes.filter_map(member).collect()
}

/// `None` also for the kernel's threads and for other namespaces' groups, whose number is 0.
fn group_of(id: Pid) -> Option<Pid> {
    // SAFETY: the call takes and returns only integers.
    Pid::from_raw(unsafe { libc::getpgid(id.as_raw_pid()) }.max(0))
}
