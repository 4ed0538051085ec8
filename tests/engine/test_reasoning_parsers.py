"""The markers that we read from vLLM's parsers give replies that those parsers split correctly."""

import pytest
from vllm.engine.arg_utils import EngineArgs
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.parser import ParserManager
from vllm.tokenizers import cached_tokenizer_from_config

from tests.engine import families
from vllm_aici.backends.vllm.reasoning import expects_thinking
from vllm_aici.backends.vllm.setup import tokenizer_spec
from vllm_aici.controller.chat import render_chat
from vllm_aici.vocabulary import Vocabulary

MESSAGES = [{"role": "user", "content": "Hi"}]
ON, OFF = {"enable_thinking": True}, {"enable_thinking": False}


@pytest.mark.parametrize(
    ("family", "name", "start", "can_switch_off"),
    [
        (families.qwen3, "qwen3", "implied", True),
        (families.qwen3, "deepseek_r1", "implied", True),
        (families.qwen3, "deepseek_v3", "implied", True),
        (families.qwen3, "glm45", "implied", True),
        (families.gemma4, "gemma4", "optional", True),
        (families.mistral, "mistral", "optional", False),
    ],
)
def test_a_parser_reads_our_block_as_thinking(tmp_path, family, name, start, can_switch_off):
    folder = families.build(family, tmp_path, weights=False)
    mode = "mistral" if family is families.mistral else "auto"
    args = EngineArgs(folder, dtype="float32", reasoning_parser=name, tokenizer_mode=mode)
    config = args.create_engine_config()
    vocabulary = Vocabulary(tokenizer_spec(config))
    markers = vocabulary.spec.reasoning
    assert markers.start == start
    assert markers.end_ids[0] == vocabulary.special_token(markers.close)

    assert expects_thinking(config, ON, render_chat(vocabulary, MESSAGES))
    if can_switch_off:
        assert not expects_thinking(config, OFF, render_chat(vocabulary, MESSAGES, kwargs=OFF))

    tokenizer = cached_tokenizer_from_config(config.model_config)
    make = ParserManager.get_parser(reasoning_parser_name=name)
    text = f"{markers.open}hm{markers.close}42"
    parsed = make(tokenizer, chat_template_kwargs=ON).parse(
        text,
        ChatCompletionRequest(messages=MESSAGES),
        model_output_token_ids=vocabulary.tokenize(text),
    )
    assert parsed[:2] == ("hm", "42")
