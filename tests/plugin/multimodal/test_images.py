"""Multimodal models that take images agree with transformers."""

import base64
import io

import openai
import pytest
from PIL import Image, ImageDraw

from tests.support.cluster import cluster
from tests.support.disaggregation import pd_pair, transport_setup
from tests.support.engines import engine, generate, preemptions, worker_of
from tests.support.families import images
from tests.support.families.images import (
    OPTIONS,
    TEXT_TOKENS_ONLY,
    ImageOracle,
    image_prompt,
    random_image,
)
from tests.support.inspection import host_work
from tests.support.oracle import FLOAT32_BOUND
from tests.support.server import serve

full = pytest.mark.full
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"


def assert_agrees(family, prompts, outputs):
    assert ImageOracle.of(family, prompts, outputs).worst_error(outputs) < FLOAT32_BOUND


@pytest.mark.parametrize(
    "family",
    [
        pytest.param(x, marks=() if x in ("qwen3_vl", "gemma3") else full)
        for x in images.FAMILIES + images.WIDE_FAMILIES
    ],
)
def test_images_span_chunks_and_the_language_model_replays(family):
    prompts = images.prompts(family)
    with engine(images.checkpoint(family), **images.options_for(family)) as llm:
        assert not any(host_work(worker_of(llm)).values())
        outputs = generate(llm, prompts, **TEXT_TOKENS_ONLY)
        (again,) = generate(llm, prompts[:1], **TEXT_TOKENS_ONLY)

    assert again.num_cached_tokens >= 64
    assert_agrees(family, [*prompts, prompts[0]], [*outputs, again])


def test_an_image_is_encoded_once_and_a_bad_image_fails_only_its_request():
    family, encoded = "qwen2_5_vl", []
    prompts = [image_prompt(family, f"{n} {{}}", random_image(170, 170)) for n in range(3)]
    with engine(
        images.checkpoint(family), num_gpu_blocks_override=8, **OPTIONS | {"max_model_len": 200}
    ) as llm:
        model = worker_of(llm).model

        def encoding(**kwargs):
            encoded.append(patches := len(kwargs["pixel_values"]))
            assert patches != 16, "it is too small"
            return type(model).embed_multimodal(model, **kwargs)

        model.embed_multimodal = encoding
        too_small = image_prompt(family, "{}", random_image(56, 56))
        failed, *outputs = generate(llm, [too_small, *prompts], max_tokens=60, **TEXT_TOKENS_ONLY)

    assert encoded == [16, 144] and preemptions(outputs) > 0
    assert failed.outputs[0].finish_reason == "error"
    assert_agrees(family, prompts, outputs)


@full
@pytest.mark.parametrize("layout", [{"tp": 2}, {"pp": 2}, {"pcp": 2}], ids=str)
def test_images_on_several_ranks(layout):
    family = "qwen2_5_vl" if "pp" in layout else "qwen3_vl"
    prompts = images.prompts(family)
    with cluster(images.checkpoint(family), **OPTIONS | layout) as ranks:
        assert_agrees(family, prompts, ranks.generate(prompts, **TEXT_TOKENS_ONLY))


@full
def test_images_with_pd_disaggregation_and_speculative_decoding():
    family, spec_config = "qwen3_vl", {"method": "suffix", "num_speculative_tokens": 3}
    prompts, decode = images.prompts(family), {"speculative_config": spec_config}
    with (
        transport_setup("tcp") as setup,
        pd_pair(images.checkpoint(family), setup, (), decode, "fail", **OPTIONS) as servers,
    ):
        outputs = [
            *servers.generate_concurrently(prompts, **TEXT_TOKENS_ONLY),
            *servers.generate_concurrently(prompts, **TEXT_TOKENS_ONLY),
        ]
        assert servers.decode.metric("spec_decode_num_accepted_tokens") > 0
    assert_agrees(family, prompts * 2, outputs)


@full
def test_the_real_smolvlm_describes_a_picture_and_a_corrupt_one_fails_alone(tmp_path):
    image, file = Image.new("RGB", (400, 400), "white"), io.BytesIO()
    ImageDraw.Draw(image).ellipse((80, 80, 320, 320), "red")
    image.save(file, "PNG")

    def describe(content, question="Describe the image."):
        url = f"data:image/png;base64,{base64.b64encode(content).decode()}"
        parts = [
            {"type": "image_url", "image_url": {"url": url}},
            {"type": "text", "text": question},
        ]
        answer = server.client.chat.completions.create(
            model=SMOLVLM,
            messages=[{"role": "user", "content": parts}],
            temperature=0,
            max_tokens=30,
        )
        return answer.choices[0].message.content.lower()

    flags = "--kv-cache-memory-bytes=200M", '--mm-processor-kwargs={"size": {"longest_edge": 512}}'
    with serve(SMOLVLM, *flags, log=tmp_path / "log") as server:
        for corrupt in (b"no image", file.getvalue()[:300]):
            with pytest.raises(openai.BadRequestError, match=r"(?i)image"):
                describe(corrupt)
        text = describe(file.getvalue())
        text += describe(file.getvalue(), "What color is it?")
    assert "red" in text and "circle" in text
