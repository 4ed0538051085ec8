import pytest

from pyaici import testing
from vllm_aici.errors import Refusal

ECHO = """
import pyaici.server as aici
async def main():
    aici.set_result([aici.get_arg(), aici.detokenize(await aici.GetPrompt()).decode()])
aici.start(main())
"""


def test_an_argument_that_is_not_text_is_written_as_json():
    assert testing.run(ECHO, arg={"a": 1}, prompt="x").result == ['{"a":1}', "x"]


def test_messages_go_through_the_chat_template():
    result = testing.run(ECHO, messages=[{"role": "user", "content": "Hi"}])
    assert result.result == ["", "user\nHi\nassistant\n"]
    with pytest.raises(ValueError, match="not both"):
        testing.run(ECHO, prompt="x", messages=[{"role": "user", "content": "Hi"}])


def test_a_library_controller_runs_by_name():
    result = testing.run("json", arg={"schema": {"type": "integer"}}, prompt=">", script="42")
    assert result.reply == "42"
    with pytest.raises(Refusal, match="unknown controller 'gramar'"):
        testing.run("gramar")
