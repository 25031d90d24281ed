"""Whisper: its encoder, its cross-attention, and the transcription route."""

import re
import subprocess

import pytest
import torch
import transformers

from tests.support.cluster import cluster
from tests.support.engines import engine, generate, preemptions, worker_of
from tests.support.families import speech
from tests.support.families.adapters import LoraCase, make_lora
from tests.support.families.speech import SpeechOracle, audio_prompt
from tests.support.inspection import host_work
from tests.support.oracle import FLOAT32_BOUND, reported
from tests.support.server import serve

full = pytest.mark.full
PROMPTS = [audio_prompt(seconds, seed) for seed, seconds in enumerate((3, 30, 1))]
SENTENCE = "The quick brown fox jumps over the lazy dog, and then it runs into the forest."


def test_requests_attend_to_their_own_audio_also_after_a_preemption():
    # Each request's audio takes 47 blocks, so two of them run out of blocks while they decode.
    with engine(speech.checkpoint(), num_gpu_blocks_override=99, **speech.OPTIONS) as llm:
        assert not any(host_work(worker_of(llm)).values())
        outputs = generate(llm, PROMPTS, max_tokens=80)
        with torch.profiler.profile() as profile:
            generate(llm, [audio_prompt(1, seed=9)], max_tokens=1)

    called = " ".join(event.key for event in profile.key_averages())
    assert "piton::dense_attention" in called
    assert not re.search("aten::(conv|gelu|mm|addmm|_?scaled_dot)", called)
    assert preemptions(outputs) > 0
    assert SpeechOracle(speech.checkpoint(), PROMPTS, outputs).worst_error(outputs) < FLOAT32_BOUND
    with_other_audio = SpeechOracle(speech.checkpoint(), PROMPTS[::-1], outputs).expected(
        outputs[0]
    )
    assert (reported(outputs[0]) - with_other_audio).abs().max() > 10 * FLOAT32_BOUND


@full
def test_tensor_parallel_ranks_agree():
    with cluster(speech.checkpoint(), tp=2, **speech.OPTIONS) as ranks:
        outputs = ranks.generate(PROMPTS)
    assert SpeechOracle(speech.checkpoint(), PROMPTS, outputs).worst_error(outputs) < FLOAT32_BOUND


@full
def test_the_real_whisper_small_gives_transformers_transcript_of_a_spoken_sentence(tmp_path):
    import soundfile
    import soxr

    model, file = "openai/whisper-small", tmp_path / "sentence.wav"
    subprocess.run(["espeak-ng", "-s", "150", "-w", file, SENTENCE], check=True)
    with serve(model, "--kv-cache-memory-bytes=500M", log=tmp_path / "log") as server:
        request = {"model": model, "language": "en", "temperature": 0}
        text = server.client.audio.transcriptions.create(file=file, **request).text
        broken = server.http.post(
            f"{server.url}/v1/audio/transcriptions", data=request, files={"file": b"no audio"}
        )
        again = server.client.audio.transcriptions.create(file=file, **request).text

    processor = transformers.AutoProcessor.from_pretrained(model)
    samples = soxr.resample(*soundfile.read(file), speech.SAMPLE_RATE)
    inputs = processor(samples, sampling_rate=speech.SAMPLE_RATE, return_tensors="pt")
    tokens = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(model).generate(
        **inputs, language="en"
    )
    assert text == again == processor.decode(tokens[0], skip_special_tokens=True)
    assert "brown fox" in text.lower()
    assert broken.status_code == 400


@pytest.mark.parametrize("tp", [pytest.param(x, marks=full) for x in (1, 2)])
def test_adapters_change_the_encoder_and_the_decoder_for_the_same_audio(tp):
    base = SpeechOracle(speech.checkpoint(), [], [])
    targets = ["q_proj", "v_proj"], ["k_proj", "out_proj", "fc1", "fc2"]
    cases = [*(make_lora(base, target_modules=x) for x in targets), LoraCase(None, base)]
    prompts = [PROMPTS[0] | {"adapter": case.request} for case in cases]
    with cluster(speech.checkpoint(), tp, enable_lora=True, **speech.OPTIONS) as ranks:
        outputs = ranks.generate(prompts, together=True)

    oracle = SpeechOracle(speech.checkpoint(), prompts, outputs)
    assert oracle.worst_error(outputs[:1]) > 0.05
    for case, output in zip(cases, outputs, strict=True):
        oracle.model = case.oracle.model
        assert oracle.worst_error([output]) < FLOAT32_BOUND
