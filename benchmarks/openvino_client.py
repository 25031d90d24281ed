"""Hold one OpenVINO GenAI pipeline, and time the requests that arrive on standard input.

This runs in OpenVINO's environment, and answers the requests of `vllm_client.py` that a race sends.
"""

import json
import random
import sys
import time
from itertools import count

import numpy as np
import openvino
import openvino_genai as genai


class Pipeline:
    """A `ContinuousBatchingPipeline`. With `lookups`, it drafts from the context."""

    def __init__(self, folder: str, lookups: bool, **properties: object) -> None:
        scheduler = genai.SchedulerConfig()
        scheduler.cache_size, scheduler.max_num_batched_tokens = 2, 2048
        scheduler.enable_prefix_caching = not lookups
        properties |= {"prompt_lookup": True} if lookups else {}
        self._pipeline = genai.ContinuousBatchingPipeline(folder, scheduler, "CPU", properties)
        self._drafts = {"num_assistant_tokens": 8, "max_ngram_size": 3} if lookups else {}
        self._ids = count()

    def generate(self, prompts: list[list[int]], **options: object) -> tuple[list, float, float]:
        """Return the output tokens, the time in all, and the time after each has its first."""
        config, start = genai.GenerationConfig(**options, **self._drafts), time.perf_counter()
        tensors = (openvino.Tensor(np.array([x], dtype=np.int64)) for x in prompts)
        handles = [self._pipeline.add_request(next(self._ids), x, config) for x in tensors]
        outputs, first = [[] for _ in prompts], None
        while self._pipeline.has_non_finished_requests():
            self._pipeline.step()
            for handle, tokens in zip(handles, outputs, strict=True):
                while handle.can_read():
                    tokens += (x for part in handle.read().values() for x in part.generated_ids)
            first = first or (all(outputs) and time.perf_counter())
        end = time.perf_counter()
        return outputs, end - start, end - first

    def chat(self, messages: list[str], sampling: dict) -> list:
        """Answer the messages as one batch, and return the fields of an `engines.ChatResult`."""
        tokenizer = self._pipeline.get_tokenizer()
        texts = (
            tokenizer.apply_chat_template([{"role": "user", "content": x}], True) for x in messages
        )
        prompts = [tokenizer.encode(x, False).input_ids.data[0].tolist() for x in texts]
        options = {"max_new_tokens": sampling["max_tokens"]}
        if temperature := sampling.get("temperature"):
            options |= {"do_sample": True, "temperature": temperature, "rng_seed": sampling["seed"]}
        return [*self.generate(prompts, **options), 0, 0]


def main() -> None:
    """Load the export `argv[1]` with the JSON options `argv[2]`, and serve until the input ends."""
    pipeline, rng, prompts = Pipeline(sys.argv[1], **json.loads(sys.argv[2])), random.Random(0), []
    print("ready", flush=True)
    for request in map(json.loads, sys.stdin):
        if "messages" in request:
            print(json.dumps(pipeline.chat(**request)), flush=True)
            continue
        if not request["same_prompts"]:
            prompts = [
                rng.choices(range(100, 49000), k=request["prompt_len"])
                for _ in range(request["num_requests"])
            ]
        length = request["output_len"]
        outputs, seconds, _ = pipeline.generate(prompts, max_new_tokens=length, ignore_eos=True)
        assert all(len(tokens) == length for tokens in outputs)
        print(seconds, flush=True)


if __name__ == "__main__":
    main()
