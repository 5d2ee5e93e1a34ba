//! Where variables came from. An outer launcher's variables stay set inside an inner one, and only
//! the environments that this process's ancestors started with tell which is which.

use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::{env, fs, iter};

use super::variable;

/// The folders in `/proc` of this process, its parent, and so on.
fn lineage() -> impl Iterator<Item = PathBuf> {
    iter::successors(Some(PathBuf::from("/proc/self")), |process| {
        // The process's name is in this file too, and need not be UTF-8.
        let status = fs::read(process.join("status")).ok()?;
        let status = String::from_utf8_lossy(&status);
        let parent = status.lines().find_map(|it| it.strip_prefix("PPid:"))?;
        Some(process.with_file_name(parent.trim()))
    })
}

/// How many processes, from this one up, started with the present values of all these variables.
/// Those that were set nearer to this process are younger. The count ends at another user's process.
pub fn age(names: &[&str]) -> usize {
    let entry = |name: &&str| Some([name.as_bytes(), env::var_os(name)?.as_bytes()].join(&b'='));
    let entries = Vec::from_iter(names.iter().filter_map(entry));
    let has_all = |environment: Vec<u8>| {
        let has = |entry: &Vec<u8>| environment.split(|&byte| byte == 0).any(|it| it == entry);
        entries.iter().all(has)
    };
    let inherited = |process: &PathBuf| fs::read(process.join("environ")).is_ok_and(has_all);
    lineage().take_while(inherited).count()
}

/// Those of the variables that are set, with their values, youngest first and otherwise in order.
pub fn youngest_first(names: &[&'static str]) -> Vec<(&'static str, String)> {
    let with_value = |&name: &&'static str| Some((name, variable(name)?));
    let mut set = Vec::from_iter(names.iter().filter_map(with_value));
    set.sort_by_cached_key(|&(name, _)| age(&[name]));
    set
}

/// The value that the nearest ancestor that runs `program` was given for `option`.
pub(super) fn option_of_ancestor(program: &str, option: &str) -> Option<String> {
    let line = lineage().find_map(|process| {
        let line = String::from_utf8(fs::read(process.join("cmdline")).ok()?).ok()?;
        line.split('\0').next()?.ends_with(program).then_some(line)
    })?;
    let mut from_option = line.split('\0').skip_while(|&word| word != option);
    from_option.nth(1).map(String::from)
}
