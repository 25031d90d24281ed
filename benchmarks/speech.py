"""Races Piton against faster-whisper on whisper-small, from samples to text.

Both decode greedily and without timestamps, on the same cores, in turns. espeak-ng speaks the text.
"""

import argparse
import subprocess
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from ctranslate2.converters import TransformersConverter
from faster_whisper import WhisperModel, decode_audio
from vllm import LLM, SamplingParams

from benchmarks.engines import THREADS
from benchmarks.machine import processor, seconds
from benchmarks.tables import median_and_range, ratio, table

MODEL, SAMPLE_RATE = "openai/whisper-small", 16_000
PROMPT = "<|startoftranscript|><|en|><|transcribe|><|notimestamps|>"
TEXTS = {
    "A sentence": "The quick brown fox jumps over the lazy dog, and then it runs into the forest.",
    "A paragraph": "A climber drives a metal spike into a crack in the rock. The rope runs through "
    "its eye, so that a fall stays short. Most people now prefer gear that leaves no mark on the "
    "mountain. In winter, when ice fills the cracks, the old way is often still the only one that "
    "holds, and every guide carries a few of them.",
}
# Piton's options, and faster-whisper's `compute_type`, which has no 16-bit type on a CPU.
PRECISIONS: dict[str, tuple[dict, str]] = {
    "float32": ({"dtype": "float32"}, "float32"),
    "int8": ({"quantization": "int8"}, "int8"),
}


def spoken(text: str, folder: Path) -> np.ndarray:
    subprocess.run(["espeak-ng", "-s", "150", "-w", folder / "text.wav", text], check=True)
    return decode_audio(str(folder / "text.wav"), SAMPLE_RATE)


def on_piton(llm: LLM, samples: np.ndarray) -> str:
    # Otherwise vLLM would reuse the features and the encoder's output of the last round.
    llm.reset_mm_cache()
    llm.llm_engine.reset_encoder_cache()
    prompt = {"prompt": PROMPT, "multi_modal_data": {"audio": (samples, SAMPLE_RATE)}}
    (output,) = llm.generate(prompt, SamplingParams(temperature=0, max_tokens=200), use_tqdm=False)
    return output.outputs[0].text


def on_peer(model: WhisperModel, samples: np.ndarray) -> str:
    options = {"beam_size": 1, "temperature": 0, "without_timestamps": True}
    return "".join(segment.text for segment in model.transcribe(samples, "en", **options)[0])


def race(ours: Callable[[], str], theirs: Callable[[], str], rounds: int) -> list[str]:
    """Return the cells of a table row: the seconds of each engine, and Piton's speed-up."""
    print(f"Piton:{ours()}\nfaster-whisper:{theirs()}")
    piton, peer = zip(*((seconds(ours), seconds(theirs)) for _ in range(rounds)), strict=True)
    return [
        median_and_range(piton, 1000),
        median_and_range(peer, 1000),
        f"{ratio(peer, piton):.2f}x",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--precisions", nargs="+", choices=PRECISIONS, default=list(PRECISIONS))
    args, rows = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as folder:
        converter = TransformersConverter(MODEL, copy_files=["tokenizer.json"])
        converted = converter.convert(f"{folder}/model")
        for precision in args.precisions:
            options, compute_type = PRECISIONS[precision]
            llm = LLM(MODEL, kv_cache_memory_bytes=1 << 30, **options)
            peer = WhisperModel(converted, "cpu", compute_type=compute_type, cpu_threads=THREADS)
            for name, text in TEXTS.items():
                samples = spoken(text, Path(folder))
                engines = partial(on_piton, llm, samples), partial(on_peer, peer, samples)
                audio = f"{name}, {len(samples) / SAMPLE_RATE:.0f} s"
                rows.append([precision, audio, *race(*engines, args.rounds)])
            llm.llm_engine.engine_core.shutdown()
    print(f"{processor()}, {THREADS} threads")
    print(table(["Precision", "Audio", "Piton, ms", "faster-whisper, ms", "Speed-up"], rows))


if __name__ == "__main__":
    main()
