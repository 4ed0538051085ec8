"""Loading Python programs, and reporting what goes wrong in them."""

import io
import re
import zipfile

import pytest

import pyaici.server as aici
from pyaici import testing
from vllm_aici import protocol
from vllm_aici.protocol import Program
from vllm_aici.runtimes.logs import LoggingChannel

HEAD = "import sys, pyaici.server as aici\nasync def main():\n    await aici.GetPrompt()\n"
TAIL = "\naici.start(main())\n"
CLEAN = f"{HEAD}    await aici.FixedTokens('''é\n''')\n    1 / 0  # café{TAIL}"


def run(source, filename="main.py", **options):
    source = source.encode() if isinstance(source, str) else source
    return testing.run(Program("python", filename, source), prompt=">", **options).forks[0]


def files_in(error):
    return re.findall(r'File "(.*)", line (\d+)', error)


@pytest.mark.parametrize(
    "source",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.replace("\n", "\r\n").encode(),
        f"# coding: latin-1\n{CLEAN}".encode("latin-1"),
    ],
)
def test_encodings_run_alike(source):
    fork = run(source)
    assert fork.text == "é\n"
    assert "1 / 0  # café" in fork.error


def test_chained_exceptions_show_only_the_program():
    body = "    try:\n        aici.tokenize(1)\n    except TypeError:\n        raise KeyError(2)"
    error = run(HEAD + body + TAIL).error
    assert files_in(error) == [("main.py", "5"), ("main.py", "7")]
    assert error.endswith("KeyError: 2")


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("x = (1,\ny = = 2\n", "SyntaxError"),
        (b"x = '\xff'\n", "cannot decode main.py"),
        ("print(1)", "never called aici.start"),
        (HEAD + TAIL + TAIL, "only once"),
        (HEAD + "aici.start(3)", "needs a coroutine"),
        (HEAD + "    sys.exit('no good')" + TAIL, "no good"),
        (HEAD + "    x = bytearray(1 << 32)" + TAIL, "--aici-memory-mb"),
        (HEAD + "    await main()" + TAIL, "RecursionError"),
        (HEAD + "    raise ValueError('\\ud800')" + TAIL, "\\ud800"),
    ],
)
def test_failures_name_their_cause(source, cause):
    fork = run(source)
    assert fork.finish_reason == "fail"
    assert cause in fork.error
    assert {name for name, _ in files_in(fork.error)} <= {"main.py"}


@pytest.mark.parametrize(
    ("line", "flag"),
    [
        ("while True: pass", "--aici-step-cpu-ms"),
        ("x = [str(i) * 999 for i in range(1 << 40)]", "--aici-memory-mb"),
    ],
)
def test_limits_get_a_traceback(line, flag):
    source = f"{HEAD}    await aici.NextToken()\n    {line}{TAIL}"
    error = run(source, step_cpu_ms=300, memory_mb=16).error
    assert flag in error
    assert line in error


def test_exit_zero_is_a_normal_end():
    assert run(f"{HEAD}    sys.exit(0){TAIL}").finish_reason == "aici-stop"


def test_a_zip_imports_its_modules():
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr("main.py", f"import kit\n{HEAD}    kit.fail(){TAIL}")
        archive.writestr("kit/__init__.py", "from .inner.deep import fail")
        archive.writestr("kit/inner/deep.py", "def fail():\n    raise OSError('deep')")
    error = run(buffer.getvalue(), "kit.zip").error
    assert files_in(error) == [("main.py", "5"), ("kit/inner/deep.py", "2")]
    assert "raise OSError('deep')" in error


def test_logs_take_both_streams_and_lone_surrogates():
    fork = run(f"{HEAD}    print('a\\udc80'); print('b', end='', file=sys.stderr){TAIL}")
    assert fork.logs == "a\\udc80\nb"


def test_a_json_line_is_never_split():
    class Sent(list):
        send = list.append

    sent = Sent()
    channel = LoggingChannel(sent)
    for text in "a", "\nJSON-OUT: [":
        channel.log(text)
    channel.send(protocol.Idle())
    channel.log("]\n")
    channel.send(protocol.Exit())
    logs = protocol.Log("a\n"), protocol.Log("JSON-OUT: []\n")
    assert sent == [logs[0], protocol.Idle(), logs[1], protocol.Exit()]


def test_calling_outside_a_run_raises():
    assert not aici.is_server_side()
    with pytest.raises(RuntimeError, match="only inside a running controller"):
        aici.tokenize("a")


@pytest.mark.parametrize(
    ("name", "value"), [("temperature", 2.5), ("temperature", -1), ("max_tokens", 0)]
)
def test_a_local_run_refuses_what_the_server_would(name, value):
    with pytest.raises(ValueError, match=f"{name} must be"):
        run(HEAD + TAIL, **{name: value})


@pytest.mark.parametrize("filename", ["main.mjs", "MAIN.JS"])
def test_a_local_run_knows_the_suffixes_that_an_upload_does(tmp_path, filename):
    (tmp_path / filename).write_text("await $`a`;")
    assert testing.run(tmp_path / filename, prompt=">").reply == "a"
