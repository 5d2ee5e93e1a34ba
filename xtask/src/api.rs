//! `cargo xtask api`: the listings of the public API, which make a break show in a review.

use std::collections::BTreeSet;
use std::fs;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::packages::Unavailable;
use crate::published::{self, Crate};
use crate::{cargo, process, rustdoc};

/// The crates whose types the API may name. Each must then stay at a compatible version for good.
const PUBLIC_DEPENDENCIES: [&str; 10] = [
    "alloc",
    "core",
    "std",
    "bitflags",
    "candle_core",
    "candle_nn",
    "half",
    "ndarray",
    "serde_core",
    "zerocopy",
];

/// Writes the listings.
pub fn main(mut args: lexopt::Parser) -> Result<()> {
    if let Some(arg) = args.next()? {
        return Err(arg.unexpected().into());
    }
    for (path, listing) in listings()? {
        fs::write(&path, listing).with_context(|| path.display().to_string())?;
    }
    println!("wrote the listings; `git diff xtask/api` shows what has changed");
    Ok(())
}

/// Requires the listings to be current, and prints how they differ.
pub fn check() -> Result<String> {
    let (mut items, mut gone, mut new) = (0, 0, 0);
    for (path, listing) in listings()? {
        let recorded = fs::read_to_string(&path).with_context(|| path.display().to_string())?;
        let [before, now] = [&recorded, &listing].map(|text| BTreeSet::from_iter(text.lines()));
        gone += (before.difference(&now).map(|item| println!("- {item}"))).count();
        new += (now.difference(&before).map(|item| println!("+ {item}"))).count();
        items += now.len();
    }
    ensure!(
        gone == 0,
        "{gone} items have gone or changed, which may break programs; if not, run `cargo xtask api`"
    );
    ensure!(
        new == 0,
        "{new} items are new; if they are to stay for good, run `cargo xtask api`"
    );
    Ok(format!("{items} items, as listed"))
}

/// Each crate's file, and what belongs in it.
fn listings() -> Result<Vec<(PathBuf, String)>> {
    let crates = published::crates()?;
    let folder = rustdoc::run(&crates, "-Zunstable-options --output-format=json")?;
    let built = cargo::build(&mut cargo::checking(
        "build --package tensorverbs-api-listing",
    ))?;
    let lister = &built
        .first()
        .context("Cargo did not build the lister")?
        .path;
    let own = Vec::from_iter(crates.iter().map(Crate::library));
    let list = |package: &Crate| {
        let json = folder.join(package.library()).with_extension("json");
        let remedy = "this rustdoc's JSON needs another `public-api` in xtask/api/Cargo.toml";
        let listing =
            process::read(Command::new(lister).arg(json)).context(Unavailable(remedy.into()))?;
        for item in listing.lines() {
            let is_known =
                |name: &str| PUBLIC_DEPENDENCIES.contains(&name) || own.iter().any(|it| it == name);
            let stranger = crates_in(item).find(|name| !is_known(name));
            ensure!(stranger.is_none(), "this exposes another crate: {item}");
        }
        let file = format!("xtask/api/{}.txt", package.name);
        Ok((cargo::workspace_root().join(file), listing))
    };
    crates.iter().map(list).collect()
}

/// The first segment of each path in a signature, other than type parameters and `Self`.
fn crates_in(item: &str) -> impl Iterator<Item = &str> {
    let paths = item.split(|it: char| !it.is_alphanumeric() && !"_:".contains(it));
    let roots = paths.filter_map(|path| Some(path.split_once("::")?.0));
    roots.filter(|root| root.starts_with(char::is_lowercase) && !is_primitive(root))
}

fn is_primitive(name: &str) -> bool {
    let bits = name.strip_prefix(['f', 'i', 'u']);
    bits.is_some_and(|bits| bits.parse::<u8>().is_ok())
}

#[cfg(test)]
mod tests {
    use super::crates_in;

    #[test]
    fn every_crate_that_a_signature_names_is_found() {
        let item = "pub fn ours::A<T>::f(&mio::Token, <T as half::B>::C, Self::D) -> f32::E";
        assert_eq!(Vec::from_iter(crates_in(item)), ["ours", "mio", "half"]);
    }
}
