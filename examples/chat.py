"""Stream a model's answer to one question, and then print the speed."""

import argparse
import os
import time

os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")


def main() -> None:
    """Load the model, and step its engine by hand to print each token as it arrives."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("question", nargs="?", default="Why is the sky blue?")
    arguments = parser.parse_args()

    from vllm import LLM, SamplingParams
    from vllm.sampling_params import RequestOutputKind

    print(f"Loading {arguments.model} ...", flush=True)
    llm = LLM(arguments.model, max_num_seqs=1, use_tqdm_on_load=False)
    prompt = llm.get_tokenizer().apply_chat_template(
        [{"role": "user", "content": arguments.question}], add_generation_prompt=True
    )["input_ids"]
    sampling = SamplingParams(temperature=0, max_tokens=256, output_kind=RequestOutputKind.DELTA)

    print(f"\n> {arguments.question}\n")
    engine, arrivals = llm.llm_engine, []
    engine.add_request("question", {"type": "token", "prompt_token_ids": prompt}, sampling)
    start = time.perf_counter()
    while engine.has_unfinished_requests():
        for output in engine.step():
            arrivals += [time.perf_counter()] * len(output.outputs[0].token_ids)
            print(output.outputs[0].text, end="", flush=True)

    print(f"\n\n{len(arrivals)} tokens, the first after {arrivals[0] - start:.2f} s", end="")
    if arrivals[-1] > arrivals[0]:
        print(f", then {(len(arrivals) - 1) / (arrivals[-1] - arrivals[0]):.1f} tokens/s", end="")
    print(".")


if __name__ == "__main__":
    main()
