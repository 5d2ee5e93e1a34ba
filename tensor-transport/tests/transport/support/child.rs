//! A second process: this test binary again, running the same test in another role.

use std::net::SocketAddr;
use std::process::{Command, ExitStatus, Stdio};

use tensor_transport::{Link, Node, NodeBuilder, Peer};

use super::{builder, eventually};

const PARENT: &str = "TRANSPORT_TEST_PARENT";

/// Killed when dropped.
pub struct Child {
    process: std::process::Child,
    pub peer: Peer,
}

/// In the child, connects to the parent, runs `role` and exits. Call it first in a test.
pub fn when_child(link: Link, role: impl FnOnce(Node, Peer)) {
    when_child_with(builder(link), role);
}

pub fn when_child_with(builder: NodeBuilder, role: impl FnOnce(Node, Peer)) {
    if let Ok(parent) = std::env::var(PARENT) {
        let node = builder.build().unwrap();
        let parent = node
            .connect(parent.parse::<SocketAddr>().unwrap())
            .wait()
            .unwrap();
        node.send_from(parent, "ready", &[0u8]).unwrap();
        role(node, parent);
        std::process::exit(0);
    }
}

/// For a child that is to be killed. It ends by itself if its parent does.
pub fn idle(node: &Node, parent: Peer) {
    let _ = node.recv(parent, "never sent").wait();
}

impl Child {
    pub fn start(node: &Node, link: Link) -> Self {
        let test = std::thread::current().name().unwrap().to_owned();
        let mut command = Command::new(std::env::current_exe().unwrap());
        command
            .args([&test, "--exact", "--include-ignored", "--nocapture"])
            .stdout(Stdio::null());
        let process = command
            .env(PARENT, node.peer().address().unwrap().to_string())
            .spawn()
            .unwrap();
        let mut child = Self {
            process,
            peer: node.peer(),
        };
        child.peer = node.accept().wait().unwrap();
        assert_eq!(node.report(child.peer).unwrap().link, link);
        node.recv(child.peer, "ready").wait().unwrap();
        child
    }

    pub fn signal(&self, signal: i32) {
        // SAFETY: the id is that of a child which has not been waited for.
        assert_eq!(unsafe { libc::kill(self.process.id() as i32, signal) }, 0);
    }

    /// Returns once every thread has stopped.
    pub fn freeze(&self) {
        self.signal(libc::SIGSTOP);
        // SAFETY: the status may be null, and a stopped child is not reaped.
        let stopped = unsafe {
            libc::waitpid(
                self.process.id() as i32,
                std::ptr::null_mut(),
                libc::WUNTRACED,
            )
        };
        assert_eq!(stopped, self.process.id() as i32);
    }

    pub fn thaw(&self) {
        self.signal(libc::SIGCONT);
    }

    pub fn kill(&mut self) {
        self.signal(libc::SIGKILL);
        self.status();
    }

    pub fn status(&mut self) -> ExitStatus {
        eventually(|| self.process.try_wait().unwrap().is_some());
        self.process.wait().unwrap()
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}
