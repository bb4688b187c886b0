"""One of two processes over gloo: `python -m tests.backends.torch.ranks RANK FOLDER`."""

import contextlib
import json
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

import gradwatch as gw
from tests.backends.torch import loops as m
from tests.recording.findings import SPIKE, scripted


def data():
    """Of each pair of batches, rank 0 takes the first."""
    return [tuple(part.cpu() for part in batch) for batch in m.batches(16)]


def chain():
    return [gw.CheckGradient("skip", max_consecutive=2), gw.SummaryGradient(), gw.NormClip(0.4)]


def sharded(model):
    mesh = init_device_mesh("cpu", (2,))
    for part in (*model[::2], model):
        fully_shard(part, mesh=mesh)
    return model


def train(model, rank, folder):
    """Rank 1's data is broken from step 2 on. Each step has two micro-batches."""
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    gw.apply_grad_processors(optimizer, chain(), model=model)
    own = data()[rank::2]
    with gw.watch(folder, optimizer, detail_every=1, verbose=False) as watcher:
        for step in range(4):
            optimizer.zero_grad()
            for part, (x, y) in enumerate(own[2 * step : 2 * step + 2]):
                waits = not part and hasattr(model, "no_sync")
                with model.no_sync() if waits else contextlib.nullcontext():
                    m.loss_of(model, (x, y * torch.nan if rank and step > 1 else y)).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            try:
                watcher.step()
            except gw.NonFiniteGradientError as error:
                return {"raised_at": step, "began": error.step}
    return {}


def skips_like_a_twin(wrap, rank, fused):
    """Only rank 1 has the bad batch."""

    def weights(data, chain):
        model = wrap(m.mlp().cpu())
        optimizer = torch.optim.AdamW(model.parameters(), fused=fused)
        gw.apply_grad_processors(optimizer, chain)
        for x, y in data[rank::2]:
            optimizer.zero_grad()
            m.loss_of(model, (x.cpu(), y.cpu())).backward()
            optimizer.step()
        return [getattr(p, "full_tensor", p.detach)().tolist() for p in model.parameters()]

    data = m.with_spikes(16, 13)[0]
    return weights(data, [gw.SkipSpikes()]) == weights(data[:12] + data[14:], [])


def stops(rank, folder, watches=True):
    """If every rank `watches`, the chief finds something on step 5."""
    model = torch.nn.parallel.DistributedDataParallel(m.mlp().cpu())
    optimizer, steps = torch.optim.SGD(model.parameters(), 0.01), 0
    watcher = gw.watch(folder, optimizer, stop_on="warning", verbose=False)
    is_watched = watches or not rank
    with scripted() as checks, watcher if is_watched else contextlib.nullcontext():
        for batch in data()[rank::2] * 5:
            if (steps := steps + 1) == 5 and watches and not rank:
                checks.tell(SPIKE)
            m.train(model, optimizer, [batch], watcher if is_watched else None)
    return [steps, watcher.stopped_by == SPIKE, checks.started]


def refusal():
    model = FullyShardedDataParallel(m.mlp().cpu(), device_id=torch.device("cpu"))
    try:
        gw.apply_grad_processors(torch.optim.SGD(model.parameters()), [])
    except NotImplementedError as error:
        return str(error)


if __name__ == "__main__":
    rank, root = int(sys.argv[1]), Path(sys.argv[2])
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=(root / "store").as_uri(), rank=rank, world_size=2)
    wraps = {"ddp": torch.nn.parallel.DistributedDataParallel, "fsdp2": sharded}
    said = {name: train(wrap(m.mlp().cpu()), rank, root / name) for name, wrap in wraps.items()}
    said["skips"] = [skips_like_a_twin(w, rank, f) for w in wraps.values() for f in (False, True)]
    said["stops"] = [stops(rank, root / "stops"), stops(rank, root / "chief", watches=False)]
    print(json.dumps(said | {"fsdp1": refusal()}))
    dist.destroy_process_group()
