"""Fine-tunes a small language model for a few steps, in one of three ways, and prints each step's loss.

    pip install transformers
    torchrun --nproc-per-node 2 examples/finetune.py --mode sharded

Dropout is off and the batches are fixed, so every mode and backend gives the same losses, but for rounding.
"""

import argparse
import os

import torch
import torch.distributed as dist
from tensorverbs.torch import ShardedAdamW
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "distilbert/distilgpt2"
TEXT = " ".join(
    f"Rank {rank} sums shard {rank} of the gradients, and hands it to rank {rank + 1}." for rank in range(40)
)
LEARNING_RATE = 1e-4


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--mode", choices=["ddp", "fsdp2", "sharded"], default="ddp")
    parser.add_argument("--backend", choices=["tensorverbs", "gloo"], default="tensorverbs")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--length", type=int, default=32, help="tokens in each rank's batch")
    arguments = parser.parse_args()
    if not 2 <= arguments.length <= 512:
        parser.error(f"--length must be from 2 to 512, but is {arguments.length}")
    return arguments


def distribute(model: torch.nn.Module, mode: str, device: str) -> tuple[torch.nn.Module, torch.optim.Optimizer]:
    if mode == "sharded":
        return model, ShardedAdamW(model.named_parameters(), lr=LEARNING_RATE)
    if mode == "ddp":
        model = DistributedDataParallel(model)
    else:
        mesh = init_device_mesh(device, (dist.get_world_size(),))
        for block in model.get_submodule("transformer.h").children():
            fully_shard(block, mesh=mesh)
        fully_shard(model, mesh=mesh)
    return model, torch.optim.AdamW(model.parameters(), lr=LEARNING_RATE)


def main() -> None:
    arguments = parse()
    if arguments.device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    dist.init_process_group(arguments.backend)
    rank, size = dist.get_rank(), dist.get_world_size()

    tokens = AutoTokenizer.from_pretrained(MODEL)(TEXT, return_tensors="pt").input_ids[0]
    batches = tokens.unfold(0, arguments.length, arguments.length).to(arguments.device)
    model = AutoModelForCausalLM.from_pretrained(MODEL, attn_pdrop=0.0, embd_pdrop=0.0, resid_pdrop=0.0)
    model, optimizer = distribute(model.to(arguments.device).train(), arguments.mode, arguments.device)

    for step in range(arguments.steps):
        batch = batches[(step * size + rank) % len(batches)].unsqueeze(0)
        loss = model(batch, labels=batch, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        total = loss.detach().clone()
        dist.all_reduce(total)
        if rank == 0:
            print(f"step {step} loss {total.item() / size:.6f}", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
