"""Self-tests of the copies between the host and the device, which nothing waits for."""

import torch

from vllm_piton.batch.staging_buffer import StagingBuffer, StagingGroup
from vllm_piton.selftest.compare import Bench, Outcome, Pair

_NUM_STEPS = 20


def round_trips(bench: Bench) -> Outcome:
    """Check uploads and downloads, while the host overwrites each source as soon as it may."""
    copies, pending = bench.device.copies, []
    # Odd sizes, so that all but the first need aligning.
    sources = torch.zeros(3, dtype=torch.int32), torch.zeros(5, 7).long(), torch.zeros(50_001)
    with bench.calling("copies.upload and copies.download"):
        for _ in range(_NUM_STEPS):
            expected = [x.random_(1000, generator=bench.generator) * 2 for x in sources]
            pending.append((copies.download(*(x * 2 for x in copies.upload(*sources))), expected))
        results = [Pair(list(wait()), expected) for wait, expected in reversed(pending)]
    return bench.compare(results, dtype=torch.float32)


def step_inputs(bench: Bench) -> Outcome:
    """Check that one copy fills all of a step's inputs, which are aliases of one allocation."""
    device, results = bench.device, []
    sizes = {"i": 5, "q": 130, "f": 3000}
    buffers = [StagingBuffer(code, size, device.torch_device) for code, size in sizes.items()]
    with bench.calling("copies.allocate_inputs"):
        group = StagingGroup(buffers, device.copies)
        for _ in range(_NUM_STEPS):
            values = [torch.randint(1000, (n,), generator=bench.generator) for n in sizes.values()]
            for buffer, written in zip(buffers, values, strict=True):
                buffer.write(written.tolist())
            group.upload()
            expected = [x.to(y.tensor.dtype) for x, y in zip(values, buffers, strict=True)]
            results.append(Pair([buffer.tensor.clone() for buffer in buffers], expected))
    return bench.compare(results, dtype=torch.float32)
