"""vLLM calls Piton at the points where Piton rewrites or checks an engine's arguments."""

import pytest
from vllm import AsyncEngineArgs, EngineArgs
from vllm.engine import arg_utils
from vllm.entrypoints.cli.serve import ServeSubcommand
from vllm.platforms import current_platform
from vllm.utils.argparse_utils import FlexibleArgumentParser

from vllm_piton.errors import StartupError
from vllm_piton.plugin.engine import configure
from vllm_piton.plugin.platform import MIDDLEWARES


@pytest.mark.parametrize("arguments_cls", [EngineArgs, AsyncEngineArgs])
def test_arguments_are_rewritten_before_vllm_opens_the_model(
    tiny, tmp_path, monkeypatch, arguments_cls
):
    """vLLM would fail on the folder that the arguments name at first."""
    (tmp_path / "config.json").write_text("not JSON")
    arguments, seen = arguments_cls(str(tmp_path)), []

    def rewrite(engine_args):
        seen.append(engine_args)
        engine_args.model, engine_args.dtype = tiny("llama"), "float16"

    monkeypatch.setattr(configure, "rewrite_engine_args", rewrite)
    model_config = arguments.create_engine_config().model_config
    assert len(seen) == 1 and seen[0] is arguments
    assert (model_config.model, str(model_config.dtype)) == (tiny("llama"), "torch.float16")


def test_a_call_from_elsewhere_warns_that_nothing_was_rewritten(monkeypatch):
    warnings = []
    monkeypatch.setattr(configure.logger, "warning", lambda text, *_: warnings.append(text))
    current_platform.pre_register_and_update()
    assert any("could not find the engine's arguments" in text for text in warnings)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cpu_offload_gb": 1}, "weight offloading"),
        ({"pipeline_parallel_size": 7}, "pipeline-parallel-size"),
        ({"model_impl": "mindspore", "dtype": "bfloat16"}, "MindSpore"),
    ],
)
def test_start_up_checks_run_without_the_rewrite(tiny, monkeypatch, options, message):
    monkeypatch.setattr(arg_utils.current_platform, "pre_register_and_update", lambda: None)
    with pytest.raises(StartupError, match=message):
        EngineArgs(tiny("llama"), **options).create_engine_config()


@pytest.fixture(scope="module")
def parser():
    parser = FlexibleArgumentParser(prog="vllm")
    ServeSubcommand().subparser_init(parser.add_subparsers(dest="subparser"))
    return parser


def test_vllm_serve_gets_the_middlewares_beside_those_of_the_user(parser, tiny):
    parsed = parser.parse_args(["serve", tiny("llama"), "--middleware", "users.Middleware"])
    assert parsed.middleware == [*MIDDLEWARES, "users.Middleware"]


def test_vllm_serve_checks_the_name_of_the_model_as_it_parses(parser, tmp_path):
    with pytest.raises(StartupError, match="There is no model at"):
        parser.parse_args(["serve", str(tmp_path / "absent")])
