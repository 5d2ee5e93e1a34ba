//! Child processes that have a time limit and never outlive xtask.

use std::io::{self, BufRead, BufReader};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::mpsc::{self, Receiver};
use std::time::{Duration, Instant};
use std::{env, iter, thread};

use anyhow::{Context, Result, bail, ensure};
use rustix::process::{Signal, set_parent_process_death_signal};

/// How often a wait looks again.
pub const POLL_INTERVAL: Duration = Duration::from_millis(10);
/// After one process of a group fails, the others have this long to say what they saw.
const GRACE: Duration = Duration::from_secs(5);
/// A grandchild can hold the pipe open for ever, so the last output is awaited only this long.
const OUTPUT_DRAIN: Duration = Duration::from_secs(2);

/// Runs a command to its end, and requires success.
pub fn run(command: &mut Command) -> Result<()> {
    let status = command.status().with_context(|| cannot_start(command))?;
    require_success(command, status)
}

/// Like [`run`], and returns the standard output.
pub fn read(command: &mut Command) -> Result<String> {
    let output = command.stderr(Stdio::inherit()).output();
    let output = output.with_context(|| cannot_start(command))?;
    require_success(command, output.status)?;
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}

/// Looks in `PATH`, then in the administrator's folders, which a user's `PATH` often lacks.
pub fn find_program(name: &str) -> Option<PathBuf> {
    env::split_paths(&env::var_os("PATH").unwrap_or_default())
        .chain(["/usr/sbin".into(), "/sbin".into()])
        .map(|folder| folder.join(name))
        .find(|path| path.is_file())
}

/// A command for a program that [`find_program`] finds.
pub fn system_tool(name: &str) -> Command {
    Command::new(find_program(name).unwrap_or_else(|| name.into()))
}

fn cannot_start(command: &Command) -> String {
    format!("cannot start {}", command.get_program().display())
}

fn require_success(command: &Command, status: ExitStatus) -> Result<()> {
    let program = PathBuf::from(command.get_program());
    let words = iter::once(program.file_name().unwrap_or_default()).chain(command.get_args());
    let words = Vec::from_iter(words.map(|word| word.to_string_lossy()));
    ensure!(status.success(), "`{}`: {status}", words.join(" "));
    Ok(())
}

/// Where the standard output and error of a [`Process`] go.
pub enum Output {
    /// Straight to the terminal.
    Inherited,
    /// Kept, and printed line by line after this prefix.
    Echoed(String),
    /// Only kept.
    Kept,
}

/// A running child, which is killed when this is dropped.
pub struct Process {
    name: String,
    child: Child,
    lines: Receiver<String>,
}

impl Process {
    /// Starts `command` with no input. Errors call it `name`.
    pub fn spawn(name: impl Into<String>, mut command: Command, output: Output) -> Result<Self> {
        let (sender, lines) = mpsc::channel();
        if !matches!(output, Output::Inherited) {
            let (reader, writer) = io::pipe()?;
            command.stdout(writer.try_clone()?).stderr(writer);
            thread::spawn(move || {
                for line in BufReader::new(reader).split(b'\n').map_while(Result::ok) {
                    let line = String::from_utf8_lossy(&line).trim_end().to_owned();
                    if let Output::Echoed(prefix) = &output {
                        println!("{prefix}{line}");
                    }
                    if sender.send(line).is_err() {
                        break;
                    }
                }
            });
        }
        // SAFETY: the closure makes one system call, and neither allocates nor locks.
        unsafe {
            command.pre_exec(|| Ok(set_parent_process_death_signal(Some(Signal::KILL))?));
        }
        let child = command.stdin(Stdio::null()).spawn();
        Ok(Self {
            name: name.into(),
            child: child.with_context(|| cannot_start(&command))?,
            lines,
        })
    }

    /// Waits for the process to succeed within `limit`.
    pub fn wait(&mut self, limit: Duration) -> Result<()> {
        wait_for_all(std::slice::from_mut(self), limit, by_exit_status)
    }

    /// Takes the next line that was kept, unless none comes within `limit`.
    pub fn next_line(&self, limit: Duration) -> Option<String> {
        self.lines.recv_timeout(limit).ok()
    }

    /// Whether the process has ended.
    pub fn has_ended(&mut self) -> Result<bool> {
        Ok(self.child.try_wait()?.is_some())
    }

    /// Kills the process if it still runs, and returns the lines that were kept.
    pub fn finish(&mut self) -> Vec<String> {
        // Both fail only for a child that is already gone.
        _ = self.child.kill();
        _ = self.child.wait();
        let deadline = Instant::now() + OUTPUT_DRAIN;
        iter::from_fn(|| {
            let left = deadline.checked_duration_since(Instant::now())?;
            self.lines.recv_timeout(left).ok()
        })
        .collect()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.finish();
    }
}

/// Waits until all have ended, `limit` has passed, or shortly after one has failed.
///
/// `judge` gets the index and status of each process that ends. The first failure is returned.
pub fn wait_for_all(
    processes: &mut [Process],
    limit: Duration,
    judge: impl Fn(usize, ExitStatus) -> Result<()>,
) -> Result<()> {
    let mut deadline = Instant::now() + limit;
    let mut verdict = Ok(());
    let mut running = Vec::from_iter(processes.iter_mut().enumerate());
    while !running.is_empty() && Instant::now() < deadline {
        thread::sleep(POLL_INTERVAL);
        for (index, process) in std::mem::take(&mut running) {
            let Some(status) = process.child.try_wait()? else {
                running.push((index, process));
                continue;
            };
            if let (Ok(()), Err(error)) = (&verdict, judge(index, status)) {
                verdict = Err(error.context(format!("{} failed", process.name)));
                deadline = deadline.min(Instant::now() + GRACE);
            }
        }
    }
    verdict?;
    if let Some((_, late)) = running.first() {
        bail!("{} did not end within {limit:?}", late.name);
    }
    Ok(())
}

/// The usual judge for [`wait_for_all`].
pub fn by_exit_status(_index: usize, status: ExitStatus) -> Result<()> {
    ensure!(status.success(), "{status}");
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use super::*;

    const AMPLE: Duration = Duration::from_secs(600);

    fn shell(name: &str, script: &str) -> Process {
        let mut command = Command::new("sh");
        command.args(["-c", script]);
        Process::spawn(name, command, Output::Kept).unwrap()
    }

    #[test]
    fn both_streams_are_kept_and_a_failure_is_named() {
        let mut process = shell("the script", "echo out; echo err >&2; exit 3");
        let error = format!("{:#}", process.wait(AMPLE).unwrap_err());
        assert_eq!(error, "the script failed: exit status: 3");
        assert_eq!(process.finish(), ["out", "err"]);
    }

    #[test]
    fn a_process_past_its_limit_is_reported_and_killed() {
        let mut process = shell("the sleeper", "exec sleep 600");
        let entry = format!("/proc/{}", process.child.id());
        let error = process.wait(POLL_INTERVAL).unwrap_err();
        assert!(error.to_string().contains("the sleeper did not end"));
        assert!(Path::new(&entry).exists());
        drop(process);
        assert!(!Path::new(&entry).exists());
    }

    #[test]
    fn one_failure_ends_the_wait_for_the_rest() {
        let mut group = [shell("first", "exec sleep 600"), shell("second", "exit 1")];
        let error = wait_for_all(&mut group, AMPLE, by_exit_status).unwrap_err();
        assert_eq!(error.to_string(), "second failed");
        assert!(!group[0].has_ended().unwrap());
    }
}
