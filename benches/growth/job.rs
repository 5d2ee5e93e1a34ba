//! Runs a part of this program as the ranks of a job.

use std::process::{Command, Stdio};

use anyhow::{Result, ensure};
use tensorverbs::Link;

/// Prints what rank 0 printed.
pub fn run(part: &str, ranks: usize, link: Link) -> Result<()> {
    let output = Command::new(env!("CARGO_BIN_EXE_tensorverbs"))
        .args(["launch", "--ranks", &ranks.to_string(), "--"])
        .arg(std::env::current_exe()?)
        .arg(part)
        .env("TENSORVERBS_KEY", secret())
        .env("TENSORVERBS_LINK", link.to_string())
        .stderr(Stdio::inherit())
        .output()?;
    ensure!(output.status.success(), "{ranks} ranks on {link} failed");
    let text = String::from_utf8(output.stdout)?;
    for line in text.lines().filter_map(|it| it.strip_prefix("[rank 0] ")) {
        println!("{line}");
    }
    Ok(())
}

/// A key for one run on loopback, which spares the user's config folder.
pub fn secret() -> String {
    format!("{:032x}", fastrand::u128(..))
}
