//! Prints the public items in the rustdoc JSON file that it is given, one a line.

use std::collections::HashSet;
use std::env;
use std::error::Error;
use std::path::PathBuf;

use public_api::PublicItem;
use public_api::tokens::Token;

/// Traits that the compiler implements, and that no stable program can name.
const UNSTABLE_TRAITS: [&str; 3] = ["Freeze", "UnsafeUnpin", "StructuralPartialEq"];
/// The field that gives a C library's type its size, which differs by architecture.
const PADDING: &str = "_bindgen_opaque_blob";

fn main() -> Result<(), Box<dyn Error>> {
    let json = PathBuf::from(
        env::args_os()
            .nth(1)
            .ok_or("usage: api-listing FILE.json")?,
    );
    let own_crate = json.file_stem().unwrap_or_default().to_string_lossy();
    let api = public_api::Builder::from_rustdoc_json(&json)
        .omit_blanket_impls(true)
        .build()?;
    let mut trait_impls = HashSet::new();
    for item in api.items() {
        let line = render(item, &own_crate);
        let implemented = line
            .split_once(" for ")
            .filter(|_| line.starts_with("impl"));
        let is_implied = match implemented {
            Some((name, _)) => {
                trait_impls.insert(item.id());
                UNSTABLE_TRAITS.iter().any(|it| name.ends_with(it))
            }
            // The trait fixes the signatures of its methods.
            None => {
                line.contains("fn ") && item.parent_id().is_some_and(|it| trait_impls.contains(&it))
            }
        };
        if !is_implied && !line.contains(PADDING) {
            println!("{line}");
        }
    }
    Ok(())
}

/// Leaves out the modules of other crates: rustdoc names the private ones, which may change.
fn render(item: &PublicItem, own_crate: &str) -> String {
    let tokens = Vec::from_iter(item.tokens());
    let is_separator = |at: usize| tokens.get(at).is_some_and(|token| token.text() == "::");
    let (mut line, mut at, mut is_foreign) = (String::new(), 0, false);
    while let Some(token) = tokens.get(at) {
        if matches!(token, Token::Identifier(_)) && is_separator(at + 1) {
            if !is_separator(at.wrapping_sub(1)) {
                is_foreign = token.text() != own_crate;
            } else if is_foreign {
                at += 2;
                continue;
            }
        }
        line.push_str(token.text());
        at += 1;
    }
    line
}
