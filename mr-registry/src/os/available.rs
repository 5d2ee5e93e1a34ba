//! How much more memory this process can get.
//!
//! Linux grants a memfd of any size and kills the process when the pages run out, so an impossible
//! size has to be refused beforehand.

use std::fs;
use std::path::Path;

/// The bytes left on the machine or in the tightest control group. What cannot be read sets no limit.
pub(crate) fn available_memory() -> usize {
    available_under(Path::new("/"))
}

fn available_under(root: &Path) -> usize {
    let meminfo = read(&root.join("proc/meminfo"));
    let kibibytes = |name| field(&meminfo, name).map(|count| count.saturating_mul(1024));
    let groups = read(&root.join("proc/self/cgroup"));
    groups
        .lines()
        .filter_map(|line| group_headroom(&root.join("sys/fs/cgroup"), line))
        .chain(kibibytes("MemAvailable:"))
        .min()
        .unwrap_or(usize::MAX)
        .saturating_add(kibibytes("SwapFree:").unwrap_or(0))
        .min(isize::MAX as usize)
}

/// The headroom of the group that a line of `/proc/self/cgroup` names, and of its ancestors.
fn group_headroom(mount: &Path, line: &str) -> Option<usize> {
    let (_, rest) = line.split_once(':')?;
    let (controllers, group) = rest.split_once(':')?;
    let (mount, limit_file, unreclaimable) = match controllers {
        "" => (mount.to_owned(), "memory.max", ["anon", "shmem"]),
        "memory" => (
            mount.join("memory"),
            "memory.limit_in_bytes",
            ["total_rss", "total_shmem"],
        ),
        _ => return None,
    };
    Path::new(group.trim_start_matches('/'))
        .ancestors()
        .filter_map(|group| {
            let folder = mount.join(group);
            let limit: usize = read(&folder.join(limit_file)).trim().parse().ok()?;
            let stat = read(&folder.join("memory.stat"));
            let used = unreclaimable.iter().filter_map(|name| field(&stat, name));
            Some(used.fold(limit, usize::saturating_sub))
        })
        .min()
}

fn read(path: &Path) -> String {
    fs::read_to_string(path).unwrap_or_default()
}

/// The number after `name` in a table of `name number` lines.
fn field(table: &str, name: &str) -> Option<usize> {
    table.lines().find_map(|line| {
        let mut words = line.split_whitespace();
        (words.next()? == name).then(|| words.next()?.parse().ok())?
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    const MEMINFO: (&str, &str) = (
        "proc/meminfo",
        "MemFree: 1 kB\nMemAvailable:   1000 kB\nSwapFree: 0 kB\n",
    );

    fn available_with(files: &[(&str, &str)]) -> usize {
        let root = tempfile::tempdir().unwrap();
        for (path, text) in files {
            let path = root.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        available_under(root.path())
    }

    #[test]
    fn the_machine_offers_its_available_memory_and_swap() {
        assert_eq!(available_with(&[MEMINFO]), 1000 * 1024);
        let with_swap = ("proc/meminfo", "MemAvailable: 1000 kB\nSwapFree: 24 kB\n");
        assert_eq!(available_with(&[with_swap]), 1 << 20);
    }

    #[test]
    fn an_ancestor_group_limits_and_its_page_cache_does_not_count() {
        let available = available_with(&[
            MEMINFO,
            ("proc/self/cgroup", "0::/job/task\n"),
            ("sys/fs/cgroup/job/task/memory.max", "max\n"),
            ("sys/fs/cgroup/job/memory.max", "9000\n"),
            (
                "sys/fs/cgroup/job/memory.stat",
                "anon_thp 7\nanon 1000\nfile 6000\nshmem 500\n",
            ),
        ]);
        assert_eq!(available, 7500);
    }

    #[test]
    fn a_version_1_group_mounted_as_the_root_limits() {
        let available = available_with(&[
            MEMINFO,
            ("proc/self/cgroup", "5:cpu:/other\n4:memory:/docker/abc\n"),
            ("sys/fs/cgroup/memory/memory.limit_in_bytes", "9000\n"),
            (
                "sys/fs/cgroup/memory/memory.stat",
                "total_rss 2000\ntotal_shmem 1000\n",
            ),
        ]);
        assert_eq!(available, 6000);
    }

    #[test]
    fn without_proc_only_the_address_space_limits() {
        assert_eq!(available_with(&[]), isize::MAX as usize);
    }
}
