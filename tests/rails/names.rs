//! Hosts whose own names are of no use.

use std::process::{Command, Stdio};

/// Runs two of four ranks here, on a host of this name and with this hosts file.
fn all_reduce_across_hosts(name: &str, hosts_file: &str, port: &str) {
    let host: usize = std::env::var("HOST").unwrap().parse().unwrap();
    let hosts = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&hosts, hosts_file).unwrap();
    let script = r#"hostname "$1" && mount --bind "$2" /etc/hosts && exec "$3" bench allreduce --bytes 4KiB,256KiB --runs 1 --csv"#;
    let ranks = [2 * host - 2, 2 * host - 1].map(|rank| {
        let mut command = Command::new("unshare");
        command.args(["--mount", "--uts", "sh", "-c", script, "-", name]);
        command
            .arg(hosts.path())
            .arg(env!("CARGO_BIN_EXE_tensorverbs"));
        command.env("RANK", rank.to_string()).env("WORLD_SIZE", "4");
        command.env("MASTER_ADDR", "head").env("MASTER_PORT", port);
        command
            .env("TENSORVERBS_KEY", "two hosts")
            .env("TENSORVERBS_TIMEOUT", "120");
        command.stdout(Stdio::piped()).spawn().unwrap()
    });
    let outputs = ranks.map(|rank| rank.wait_with_output().unwrap());
    assert!(outputs.iter().all(|output| output.status.success()));
    if host == 1 {
        // Left to choose, ranks take shared memory within a host and RDMA between hosts.
        let rows = String::from_utf8_lossy(&outputs[0].stdout);
        let both = rows
            .lines()
            .filter(|row| row.contains("rdma") && row.contains("shm") && !row.contains("tcp"));
        assert_eq!(both.count(), 2, "{rows}");
    }
}

#[test]
#[ignore = "needs two hosts with RDMA devices"]
fn hosts_connect_although_their_own_names_resolve_to_loopback_or_to_nothing() {
    let (name, others) = match std::env::var("HOST").unwrap().as_str() {
        "1" => ("head", ""),
        _ => ("worker", "192.0.2.1 head\n"),
    };
    all_reduce_across_hosts(name, &format!("127.0.1.1 {name}\n{others}"), "29801");
    all_reduce_across_hosts(name, others, "29802");
}
