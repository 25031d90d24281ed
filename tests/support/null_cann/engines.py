"""Starts real engines on the null CANN, and cuts their ranks' logs into steps."""

import tempfile
from contextlib import contextmanager
from typing import NamedTuple

from vllm import SamplingParams

from tests.support.cluster import cluster
from tests.support.null_cann import log
from tests.support.null_cann.build import SOC_NAMES, add_wheel_to_path

BATCH = 256


class StepLog(NamedTuple):
    """What one rank has asked of CANN from the start of one step to the start of the next."""

    calls: list[log.Call]
    # The calls within the graphs that the step has replayed.
    replayed: list[log.Call]

    def count(self, kind):
        return len(log.of_kind(self.calls, kind))

    @property
    def kernels(self):
        """All kernels that the NPU runs. A task update launches none."""
        return log.of_kind(self.calls, "kernel", "direct") + log.of_kind(self.replayed, "kernel")

    @property
    def is_busy(self):
        """Whether the lm_head has looked up any hidden states."""
        return any(x.name == "aclnnEmbedding" for x in log.of_kind(self.calls, "kernel", "direct"))

    def named(self, part):
        """The kernels whose names have `part` in them."""
        return [kernel for kernel in self.kernels if part in kernel.name]

    def kernels_of_a_layer(self, landmark):
        """The kernels from one layer's `landmark` kernel to the next's, in the last two layers."""
        kernels = log.of_kind(self.replayed or self.calls, "kernel")
        *_, first, last = (i for i, kernel in enumerate(kernels) if landmark in kernel.name)
        return kernels[first:last]

    @property
    def sampler_kernels(self):
        return log.of_kind(log.split_at(self.calls, "sample")[0], "kernel")


class Engine:
    """A running engine, with the log of each of its ranks."""

    def __init__(self, ranks, chip):
        self.ranks, self.chip, self._files = ranks, chip, ranks.ask("mark_steps")
        self._num_read = [0] * len(self._files)

    def calls(self, rank=0):
        """Return all that a rank has logged, from its start on."""
        return log.read(self._files[rank])

    def steps(self):
        """Return each rank's steps since the last call."""
        by_rank = []
        for rank, first in enumerate(self._num_read):
            calls = self.calls(rank)
            graphs, self._num_read[rank] = log.graphs(calls), len(calls)
            by_rank.append(
                [_step_log(step, graphs) for step in log.split_at(calls[first:], "step")]
            )
        return by_rank

    def run(self, prompt_lengths, engines=None, max_tokens=8, **options):
        """Serve prompts that all arrive before the first step, and return each rank's steps."""
        params = SamplingParams(max_tokens=max_tokens, ignore_eos=True, **options)
        prompts = [[5 + index] * length for index, length in enumerate(prompt_lengths)]
        self.steps()
        outputs = self.ranks.generate(prompts, [params], engines, together=True)
        assert [len(output.outputs[0].token_ids) for output in outputs] == [max_tokens] * len(
            prompts
        )
        return self.steps()

    def decode(self, batch=BATCH, max_tokens=9, **options):
        """Return three of each rank's steps, from the middle of a run in which `batch` decode."""
        by_rank = self.run([2] * batch, max_tokens=max_tokens, **options)
        # An idle DP rank replays too, but computes no logits.
        middles = [[x for x in steps if x.replayed and x.is_busy][2:5] for steps in by_rank]
        assert {len(steps) for steps in middles} == {3}
        return middles


def _step_log(calls, graphs):
    replays = (call for call in calls if (call.kind, call.name) == ("graph", "replay"))
    return StepLog(calls, [call for replay in replays for call in graphs[replay.details]])


@contextmanager
def on_null_cann(model, chip, environment=(), settings=(), **options):
    """Yield an `Engine` for `model`. The options are those of `cluster`."""
    defaults = {
        "prepare": add_wheel_to_path,
        "dtype": "auto",
        "block_size": None,
        "max_model_len": 4096,
        "max_num_seqs": BATCH,
        "max_num_batched_tokens": 4096,
        "kv_cache_memory_bytes": None,
        "enable_prefix_caching": False,
        "settings": {"enable_cpu_binding": False, **dict(settings)},
    }
    with tempfile.TemporaryDirectory() as logs:
        variables = {"NULL_CANN_LOGS": logs, "NULL_CANN_SOC": SOC_NAMES[chip], **dict(environment)}
        variables["PITON_DEVICE"] = "ascend"
        with cluster(model, environment=variables, **defaults | options) as ranks:
            assert ranks.ask("chip")[0] == chip
            yield Engine(ranks, chip)
