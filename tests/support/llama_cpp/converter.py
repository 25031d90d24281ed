"""Runs llama.cpp's converter on each line of arguments that arrives, importing torch only once."""

import json
import runpy
import sys

if __name__ == "__main__":
    source = sys.argv[1]
    sys.path[:0] = source, f"{source}/gguf-py"
    from conversion.base import TextModel

    # It knows a pre-tokenizer by the ids of a text, which a cut vocabulary changes.
    TextModel.get_vocab_base_pre = lambda self, tokenizer: "smollm"
    replies, sys.stdout = sys.stdout, sys.stderr
    for line in sys.stdin:
        sys.argv = ["convert_hf_to_gguf.py", *json.loads(line)]
        runpy.run_path(f"{source}/{sys.argv[0]}", run_name="__main__")
        print("done", file=replies, flush=True)
