//! What `tensorverbs doctor` says of the test double's GPUs.

use std::process::Command;

use serde_json::{Value, json};
use tensorverbs::Gpu;

use crate::command_line::finish;
use crate::doctor::{remedy, report_of};
use crate::support::assert_mentions;

fn doctor(arguments: &str) -> Command {
    let mut command = crate::doctor::doctor(arguments);
    command.envs(std::env::vars_os().filter(|(name, _)| name == "LD_LIBRARY_PATH"));
    command
}

fn host_with(name: &str, value: &str) -> Value {
    report_of(doctor("--json").env(name, value), 0)["hosts"][0].take()
}

#[test]
#[ignore = "needs the test double"]
fn each_gpu_is_listed_or_its_failure_is() {
    let (text, _) = finish(&mut doctor(""), 0);
    for number in 0..2 {
        let gpu = Gpu::new(number).unwrap();
        let line = format!(
            "GPU {number}: {}, PCI address {}",
            gpu.name(),
            gpu.pci_address()
        );
        assert_mentions(&text, &[&line]);
    }
    let host = host_with("CUDA_DOUBLE_FAIL", "cuDevicePrimaryCtxRetain:1");
    assert_mentions(remedy(&host, "GPU 0 cannot be used"), &["nvidia-smi"]);
    assert_eq!(host["gpus"][1]["name"], Gpu::new(1).unwrap().name());

    let host = host_with("CUDA_DOUBLE_VERSION", "11020");
    assert_eq!(host["gpus"], json!([]));
    assert_mentions(&host["gpus_error"], &["supports CUDA 11.2"]);
}

#[test]
#[ignore = "needs the test double and an RDMA device"]
fn the_path_from_an_rdma_device_is_tried() {
    let staged = host_with("CUDA_DOUBLE_PEER_MEMORY", "0");
    let route = &staged["gpus"][1]["routes"][0];
    assert_eq!(route["path"], "staging");
    assert_mentions(&route["reason"], &["not dma-buf: ", "not peer memory: "]);
    assert_mentions(remedy(&staged, "reaches GPU 1"), &["nvidia_peermem"]);

    let direct = host_with("CUDA_DOUBLE_PEER_MEMORY", "1");
    assert_eq!(direct["gpus"][1]["routes"][0]["path"], "peer memory");
    assert!(!direct["problems"].to_string().contains("GPU"), "{direct}");
}
