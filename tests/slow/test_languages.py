"""JavaScript, DeclCtrl and Wasm: their limits, their tools and their pages."""

import re
import shutil
import subprocess

import pytest
import wasmtime

from pyaici import testing
from tests.languages import ROOT, build_wasm_example, program

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LIMITS = {"memory_mb": 48, "step_cpu_ms": 700}


def test_the_wasm_example_walks_a_real_vocabulary(tmp_path):
    example = build_wasm_example(tmp_path)
    result = testing.run(example, prompt="Hi", tokenizer=MODEL, script="Pick:hello world")
    digits, letters = result.forks
    assert re.fullmatch(r"Pick:\d{3}\.", digits.text), digits.error
    assert re.fullmatch(r"Pick:hello[a-z]+\.", letters.text), letters.error
    assert result.variables["done"] in ("0-9a-z", "a-z0-9")


@pytest.mark.parametrize(
    ("code", "flag"),
    [
        ("for (;;) try { for (;;); } catch {}", "--aici-step-cpu-ms"),
        ("for (;;) await null;", "--aici-step-cpu-ms"),
        ("for (;;) try { 'a'.toBuffer(); } catch {}", "--aici-step-cpu-ms"),
        ("for (const all = []; ; ) all.push(new Uint8Array(1 << 20).fill(1));", "--aici-memory-mb"),
        ("globalThis.all = null; for (;;) all = { all, a: [1, 2] };", "--aici-memory-mb"),
    ],
)
def test_javascript_that_runs_away_is_told_which_limit_it_hit(code, flag):
    source = f"start(async () => {{ await gen({{ maxTokens: 1 }}); {code} }});"
    (fork,) = testing.run(program("javascript", source), prompt=">", **LIMITS).forks
    assert fork.finish_reason == "fail"
    assert flag in fork.error


@pytest.mark.parametrize(
    ("pages", "code", "flag"),
    [
        (1, "(loop (br 0))", "-ms"),
        (4096, "", "--aici-memory-mb"),
        (1, "(loop (br_if 0 (i32.ge_s (memory.grow (i32.const 64)) (i32.const 0)))) unreachable",
         "--aici-memory-mb"),
    ],
)  # fmt: skip
def test_wasm_that_runs_away_is_told_which_limit_it_hit(pages, code, flag):
    wasm = wasmtime.wat2wasm(f"""(module (memory (export "memory") {pages})
        (func (export "aici_init") {code})
        (func (export "aici_create") (result i32) (i32.const 0))
        (func (export "aici_init_prompt") (export "aici_mid_process") (param i32)))""")
    (fork,) = testing.run(program("wasm", bytes(wasm), "c.wasm"), prompt=">", **LIMITS).forks
    assert fork.finish_reason == "fail"
    assert flag in fork.error


def blocks(page, language):
    text = (ROOT / "docs/reference" / page).read_text()
    found = re.findall(rf"^```{language}\n(.*?)^```", text, re.MULTILINE | re.DOTALL)
    assert found
    return found


def test_the_examples_run():
    programs = [program("javascript", source) for source in blocks("javascript.md", "js")]
    programs += [program("declctrl", source) for source in blocks("declctrl.md", "json")]
    for source in blocks("declctrl.md", "python"):
        exec(source, names := {})
        programs.append(program("declctrl", names["program"]))
    for example in [*programs, ROOT / "pyaici/jsinit/hello.js"]:
        result = testing.run(example, prompt=">", tokenizer=MODEL, max_tokens=2000)
        endings = {(fork.error, fork.finish_reason) for fork in result.forks} - {("", "abort")}
        assert endings == {("", "aici-stop")}, example


def test_tsc_accepts_the_samples_and_rejects_a_mistake(tmp_path):
    def tsc():
        command = ["npx", "--yes", "--package", "typescript@5", "tsc"]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=600)

    shutil.copytree(ROOT / "pyaici/jsinit", tmp_path, dirs_exist_ok=True)
    for number, source in enumerate(blocks("javascript.md", "js")):
        (tmp_path / f"page{number}.js").write_text(source)
    accepted = tsc()
    assert accepted.returncode == 0, accepted.stdout + accepted.stderr
    (tmp_path / "wrong.js").write_text("await gen({ maxToken: 1 });")
    assert "maxToken" in tsc().stdout
