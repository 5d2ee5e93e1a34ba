"""One rank of a small DDP job whose link must be RDMA."""

import torch
import torch.distributed as dist
from tensorverbs.torch._joining import backend_of
from torch.nn.parallel import DistributedDataParallel
from torch_jobs import assert_equal, assert_same_weights, batch, network, noise, train, trained_alone

dist.init_process_group("tensorverbs")
rank, group = dist.get_rank(), backend_of(dist.group.WORLD).group
model = DistributedDataParallel(network(seed=rank))
assert_same_weights(train(model, lambda step: batch(step, rank)), trained_alone(range(2)))

each = [noise((2, 700_000), seed) for seed in range(2)]
dist.all_reduce(total := each[rank].clone())
dist.all_gather_into_tensor(gathered := torch.empty(4, 700_000), each[rank])
dist.reduce_scatter_tensor(part := torch.empty(1, 700_000), each[rank])
receiving = dist.irecv(received := torch.empty_like(total))
dist.send(each[rank], 1 - rank)
receiving.wait()
assert_equal([total, gathered, part[0], received], [sum(each), torch.cat(each), sum(each)[rank], each[1 - rank]])

report = group.node.report(group.peer(1 - rank))
assert (report["link"], report["registrations"]) == ("rdma", 0), report
dist.barrier()
dist.destroy_process_group()
