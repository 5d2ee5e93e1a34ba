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
    let machine = Room {
        memory: kibibytes("MemAvailable:").unwrap_or(usize::MAX),
        swap: kibibytes("SwapFree:").unwrap_or(0),
    };
    let room = read(&root.join("proc/self/cgroup"))
        .lines()
        .filter_map(|line| group_headroom(&root.join("sys/fs/cgroup"), line))
        .fold(machine, Room::least);
    (room.memory.saturating_add(room.swap)).min(isize::MAX as usize)
}

/// A container often may not use the machine's swap.
struct Room {
    memory: usize,
    swap: usize,
}

impl Room {
    fn least(self, other: Self) -> Self {
        Self {
            memory: self.memory.min(other.memory),
            swap: self.swap.min(other.swap),
        }
    }
}

/// The headroom of the group that a line of `/proc/self/cgroup` names, and of its ancestors.
fn group_headroom(mount: &Path, line: &str) -> Option<Room> {
    let (_, rest) = line.split_once(':')?;
    let (controllers, group) = rest.split_once(':')?;
    let (mount, room_in): (_, fn(&Path) -> Room) = match controllers {
        "" => (mount.to_owned(), version_2_room),
        "memory" => (mount.join("memory"), version_1_room),
        _ => return None,
    };
    Path::new(group.trim_start_matches('/'))
        .ancestors()
        .map(|group| room_in(&mount.join(group)))
        .reduce(Room::least)
}

fn version_2_room(folder: &Path) -> Room {
    let swapped = number(folder, "memory.swap.current").unwrap_or(0);
    Room {
        memory: left_of(number(folder, "memory.max"), folder, &["anon", "shmem"]),
        swap: number(folder, "memory.swap.max").map_or(usize::MAX, |it| it.saturating_sub(swapped)),
    }
}

fn version_1_room(folder: &Path) -> Room {
    let limit = number(folder, "memory.limit_in_bytes");
    // The second limit is on memory and swap together. Where neither is set, both are the same vast number.
    let swap = (number(folder, "memory.memsw.limit_in_bytes").filter(|&it| it < 1 << 62))
        .map(|both| both.saturating_sub(limit.unwrap_or(0)));
    Room {
        memory: left_of(limit, folder, &["total_rss", "total_shmem"]),
        swap: left_of(swap, folder, &["total_swap"]),
    }
}

/// What the group's use of these unreclaimable kinds leaves of `limit`.
fn left_of(limit: Option<usize>, folder: &Path, kinds: &[&str]) -> usize {
    limit.map_or(usize::MAX, |limit| {
        let stat = read(&folder.join("memory.stat"));
        let used = kinds.iter().filter_map(|name| field(&stat, name));
        used.fold(limit, usize::saturating_sub)
    })
}

fn number(folder: &Path, file: &str) -> Option<usize> {
    read(&folder.join(file)).trim().parse().ok()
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
    fn a_group_gets_only_the_swap_that_it_may_use() {
        let meminfo = ("proc/meminfo", "MemAvailable: 1000 kB\nSwapFree: 24 kB\n");
        let version_2 = [
            meminfo,
            ("proc/self/cgroup", "0::/\n"),
            ("sys/fs/cgroup/memory.max", "9000\n"),
            ("sys/fs/cgroup/memory.swap.max", "500\n"),
            ("sys/fs/cgroup/memory.swap.current", "100\n"),
        ];
        assert_eq!(available_with(&version_2), 9400);
        let version_1 = |both| {
            available_with(&[
                meminfo,
                ("proc/self/cgroup", "4:memory:/\n"),
                ("sys/fs/cgroup/memory/memory.limit_in_bytes", "9000\n"),
                ("sys/fs/cgroup/memory/memory.memsw.limit_in_bytes", both),
            ])
        };
        assert_eq!(version_1("9000"), 9000);
        assert_eq!(version_1("9223372036854771712"), 9000 + 24 * 1024);
    }

    #[test]
    fn without_proc_only_the_address_space_limits() {
        assert_eq!(available_with(&[]), isize::MAX as usize);
    }
}
