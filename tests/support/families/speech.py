"""A tiny Whisper checkpoint, audio for it, and transformers as the oracle."""

from functools import cache

import numpy as np
import torch
import transformers

from tests.support.checkpoints import write_checkpoint
from tests.support.families import new_folder
from tests.support.oracle import Oracle

# It lends the tiny model its tokenizer and its feature extractor.
WHISPER_TINY = "openai/whisper-tiny"
SAMPLE_RATE = 16_000
OPTIONS = {"skip_tokenizer_init": False, "max_model_len": 128, "max_num_batched_tokens": 3000}


@cache
def checkpoint():
    """Return the folder of a Whisper model with two narrow layers on each side."""
    sizes = {"layers": 2, "attention_heads": 2, "ffn_dim": 96}
    config = transformers.WhisperConfig(
        d_model=128,
        **{f"{side}_{name}": x for side in ("encoder", "decoder") for name, x in sizes.items()},
    )
    folder = new_folder("whisper")
    transformers.AutoProcessor.from_pretrained(WHISPER_TINY).save_pretrained(folder)
    return write_checkpoint(config, folder, transformers.AutoModelForSpeechSeq2Seq)


def audio_prompt(seconds, seed, text="<|startoftranscript|><|en|><|transcribe|>"):
    """Return a prompt whose audio is a run of random tones."""
    pitches = np.random.default_rng(seed).uniform(100, 4000, 10 * seconds).repeat(SAMPLE_RATE // 10)
    samples = np.sin(2 * np.pi * pitches.cumsum() / SAMPLE_RATE).astype(np.float32)
    return {"prompt": text, "multi_modal_data": {"audio": (samples, SAMPLE_RATE)}}


class SpeechOracle(Oracle):
    """transformers' Whisper, for the `outputs` that answer `prompts`."""

    def __init__(self, folder, prompts, outputs, dtype=torch.float32):
        kind = transformers.AutoModelForSpeechSeq2Seq
        super().__init__(kind.from_pretrained(folder, dtype=dtype, attn_implementation="eager"))
        extract = transformers.AutoFeatureExtractor.from_pretrained(folder)
        audio = (prompt["multi_modal_data"]["audio"][0] for prompt in prompts)
        self._features = {
            id(output): extract(
                x, sampling_rate=SAMPLE_RATE, return_tensors="pt"
            ).input_features.to(dtype)
            for x, output in zip(audio, outputs, strict=True)
        }

    @torch.no_grad()
    def logits(self, tokens, features):
        return self.model(features, decoder_input_ids=torch.tensor([tokens])).logits[0].float()

    def expected(self, output, tokens=None):
        return super().expected(output, tokens, features=self._features[id(output)])
