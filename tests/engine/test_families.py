"""Reasoning and vision models behind a real server, with vLLM's own parsers."""

import base64
import contextlib
import io
import json
import re
import time

import pytest
from PIL import Image, ImageDraw, ImageFont

import pyaici
from aici_bench import verify
from aici_bench.live import Live
from pyaici import cli
from tests.engine import families, tiny
from tests.engine.serving import SHARED_CORES, TIMEOUT_S, main_of, serve

# The worker then stays in the engine's process, which saves importing vLLM once more.
ONE_WORKER = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
HELLO = [{"role": "user", "content": "Hello"}]
SCHEMA = {
    "type": "object",
    "properties": {"n": {"enum": [1, 2]}},
    "required": ["n"],
    "additionalProperties": False,
}
ANSWERS = {
    "json": ({"schema": SCHEMA}, r'\{\s*"n"\s*:\s*[12]\s*\}'),
    "classify": ({"labels": ["yes", "no"]}, "yes|no"),
    "grammar": ({"lark": 'start: "a" | "b"'}, "a|b"),
    "quote": ({"source": "Blue"}, '"Blue"'),
}
TOOLS = [{"type": "function", "function": {"name": "wave", "parameters": SCHEMA}}]


def tiny_server(family, folder, *flags, env=ONE_WORKER):
    model = families.build(family, folder / "model")
    return serve(folder, *tiny.SERVER_FLAGS, *flags, model=model, env=env)


def token(server, text):
    body = f"aici.set_result(aici.tokenize({text!r}))"
    (only,) = server.run(main_of(body))["result"]
    return only


def thinker(server, *markers):
    """Sampling under which a random model writes a few z, and then `markers[-1]`."""
    bias = {token(server, "z"): 60} | {token(server, marker): 50 for marker in markers}
    return {"logit_bias": bias, "frequency_penalty": 2, "temperature": 0, "max_tokens": 100}


def ask(server, controller, arg, messages=HELLO, extra=None, **options):
    xargs = {"controller": controller, "controller_arg": arg}
    if not isinstance(arg, str):
        xargs["controller_arg"] = json.dumps(arg)
    body = {"vllm_xargs": xargs, **(extra or {})}
    create = server.openai.chat.completions.create
    return create(model=server.model, messages=messages, extra_body=body, **options)


class ReasoningChecks:
    """`CLOSE` is the token that ends the family's thinking."""

    @pytest.fixture(scope="class")
    @classmethod
    def sampling(cls, server):
        return thinker(server, cls.CLOSE)

    @pytest.mark.parametrize("controller", ANSWERS)
    def test_the_answer_follows_the_thought(self, server, sampling, controller):
        arg, answer = ANSWERS[controller]
        message = ask(server, controller, arg, **sampling).choices[0].message
        assert re.fullmatch("z+", message.reasoning)
        assert re.fullmatch(answer, message.content)

    def test_in_a_stream(self, server, sampling):
        chunks = ask(server, "json", {"schema": SCHEMA}, stream=True, **sampling)
        deltas = [chunk.choices[0].delta for chunk in chunks]
        assert re.fullmatch("z+", "".join(getattr(d, "reasoning", None) or "" for d in deltas))
        assert re.fullmatch(ANSWERS["json"][1], "".join(d.content or "" for d in deltas))

    def test_the_budget_uses_the_parsers_markers(self, server, sampling):
        budget, options = {"max_tokens": 2, "wrap_up": ""}, {**sampling, "max_tokens": 45}
        message = ask(server, "reasoning-budget", budget, **options).choices[0].message
        assert message.reasoning == "zz" and message.content.lstrip().startswith("z")


class TestQwen3OnTwoRanks(ReasoningChecks):
    CLOSE = "</think>"
    OFF = {"chat_template_kwargs": {"enable_thinking": False}}  # noqa: RUF012

    @pytest.fixture(scope="class")
    @classmethod
    def server(cls, tmp_path_factory):
        flags = "--reasoning-parser=qwen3", "--data-parallel-size=2", "--api-server-count=1"
        folder, env = tmp_path_factory.mktemp("qwen3"), SHARED_CORES | ONE_WORKER
        with tiny_server(families.qwen3, folder, *flags, env=env) as running:
            yield running

    def test_response_format_inside_a_controller(self, server, sampling):
        wanted = {"type": "json_schema", "json_schema": {"name": "n", "schema": SCHEMA}}
        options = {**sampling, "logit_bias": sampling["logit_bias"] | {token(server, " "): -100}}
        options["logit_bias"] |= {token(server, blank): -100 for blank in "\t\r\n"}
        reply = ask(server, "ban-phrases", {"phrases": ["2"]}, response_format=wanted, **options)
        message = reply.choices[0].message
        assert re.fullmatch("z+", message.reasoning) and json.loads(message.content) == {"n": 1}

    def test_with_thinking_off(self, server, sampling):
        reply = ask(server, "json", {"schema": SCHEMA}, extra=self.OFF, **sampling)
        message = reply.choices[0].message
        assert not message.reasoning and json.loads(message.content)["n"]

    def test_template_kwargs_reach_chat(self, server):
        same = main_of(
            f"aici.set_result([aici.chat({HELLO}) == aici.get_tokens(), aici.thinking()])"
        )
        assert server.run(same, messages=HELLO)["result"] == [True, "due"]
        assert server.run(same, messages=HELLO, **self.OFF)["result"] == [True, "closed"]
        assert server.run(same, prompt="Hello")["result"] == [False, "no"]
        reply = ask(server, "pyctrl", same, extra=self.OFF)
        assert pyaici.result_of(reply.choices[0]) == [True, "closed"]

    def test_verify_tells_right_from_wrong(self, server, monkeypatch):
        monkeypatch.setenv("AICI_API_KEY", server.api_key)
        command = ["verify", "--url", server.url, "--runs=2", "--tolerance=0.005", "--no-bench"]
        command.append("--requests=12")
        with contextlib.redirect_stdout(io.StringIO()) as report:
            assert cli.main(command) == 0, report.getvalue()
        assert "verdict: passed" in report.getvalue()
        with contextlib.closing(Live(server.url, TIMEOUT_S)) as live:
            # At most one of two tokens is the likeliest, and neither is certain.
            for logprob, least in (None, 0), (0.0, 1):
                samples = [verify.Sample([50, 51], [60, 61], token, logprob) for token in (60, 61)]
                assert max(verify.compare(live, server.model, s).error for s in samples) > least

    def test_an_answer_to_ask_wakes_both_ranks(self, server):
        def late(question):
            time.sleep(3)  # for the wave to end
            return "!"

        program = main_of("""await aici.FixedTokens(await aici.ask(0))
await aici.gen_text(regex="[a-z]{8}")""")
        result = server.client.run("pyctrl", program, prompt="Hi", on_ask=late)
        assert re.fullmatch("![a-z]{8}", result.forks[0].text)


class TestHarmony(ReasoningChecks):
    CLOSE = "<|end|>"

    @pytest.fixture(scope="class")
    @classmethod
    def server(cls, tmp_path_factory):
        with tiny_server(families.gpt_oss, tmp_path_factory.mktemp("harmony")) as running:
            yield running

    def test_only_rest_writes_the_formats_own_tokens(self, server):
        channel = token(server, "<|channel|>")
        body = """masked = await aici.gen_tokens(max_tokens=1)
await aici.rest()
aici.set_result([masked, aici.get_tokens()[-1]])"""
        reply = ask(server, "pyctrl", main_of(body), logit_bias={channel: 100}, max_tokens=2)
        masked, free = pyaici.result_of(reply.choices[0])
        assert masked != [channel] and free == channel


def test_mistral(tmp_path):
    flags = "--tokenizer-mode=mistral", "--tool-call-parser=mistral", "--enable-auto-tool-choice"
    with tiny_server(families.mistral, tmp_path, *flags, "--reasoning-parser=mistral") as server:
        # The tool parser adds a grammar to every chat.
        plain = server.openai.chat.completions.create
        for tools in {}, {"tools": TOOLS, "tool_choice": "required"}:
            ends = {token(server, "</s>"): 5, token(server, "[TOOL_CALLS]"): 20}
            options = {"temperature": 0, "max_tokens": 40, "logit_bias": ends, **tools}
            theirs = plain(model=server.model, messages=HELLO, **options).choices[0].message
            ours = ask(server, "ban-phrases", {"phrases": ["unsaid"]}, **options).choices[0].message
            if tools:
                assert ours.tool_calls[0].function.name == theirs.tool_calls[0].function.name
            else:
                assert ours.content == theirs.content

        # This family may answer at once, or think first.
        for first, thought in ("y", None), ("[THINK]", "z+"):
            sampling = thinker(server, "[/THINK]")
            sampling["logit_bias"][token(server, first)] = 65
            message = ask(server, "json", {"schema": SCHEMA}, **sampling).choices[0].message
            assert json.loads(message.content)["n"]
            assert re.fullmatch(thought, message.reasoning) if thought else not message.reasoning


def picture(text):
    image = Image.new("RGB", (512, 512), "white")
    ImageDraw.Draw(image).text((40, 150), text, "black", ImageFont.load_default(64), spacing=30)
    image.save(file := io.BytesIO(), "PNG")
    url = "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
    return {"type": "image_url", "image_url": {"url": url}}


def about(text, question):
    return [{"role": "user", "content": [picture(text), {"type": "text", "text": question}]}]


EDITS = main_of("""aici.track(logprobs=True)
label = aici.Label()
await aici.FixedTokens(" Something else entirely")
await aici.gen_text(max_tokens=2)
await aici.FixedTokens("", following=label)
await aici.FixedTokens([" The total is", " The shop is"][await aici.fork(2)])
start = aici.Label()
tokens = await aici.gen_tokens(max_tokens=3)
aici.set_result(list((await aici.gather([tokens, start.logprob_since()])).values()))""")


class TestImages:
    @pytest.fixture(scope="class")
    @classmethod
    def folder(cls, tmp_path_factory):
        return tmp_path_factory.mktemp("images")

    @pytest.fixture(scope="class")
    @classmethod
    def server(cls, folder):
        one_tile = '--mm-processor-kwargs={"do_image_splitting": false}'
        flags = one_tile, '--limit-mm-per-prompt={"image": 1}', "--skip-mm-profiling"
        flags += ("--enable-logging-iteration-details",)
        model = "HuggingFaceTB/SmolVLM-256M-Instruct"
        with serve(folder, *flags, model=model, env=ONE_WORKER) as running:
            yield running

    def test_edits_after_an_image_equal_fresh_requests(self, server, folder):
        messages = about("FLORIST\nTotal: 82", "What does it say?")
        logged = len((log := folder / "server.log").read_text())
        run = server.run(EDITS, messages=messages)
        assert re.findall(r"encoder inputs: (\d+)", log.read_text()[logged:]) == ["1"]
        # The image takes 67 positions. No edit has computed them again.
        assert run["usage"]["computed_tokens"] < len(run["forks"][0]["token_ids"]) + 30
        for said, (tokens, logprob) in zip(["total", "shop"], run["result"], strict=True):
            fresh = server.openai.chat.completions.create(
                model=server.model,
                messages=[*messages, {"role": "assistant", "content": f"The {said} is"}],
                temperature=0,
                max_tokens=3,
                logprobs=True,
                extra_body={
                    "continue_final_message": True,
                    "add_generation_prompt": False,
                    "return_token_ids": True,
                    "cache_salt": said,
                },
            ).choices[0]
            assert fresh.token_ids == tokens
            expected = sum(entry.logprob for entry in fresh.logprobs.content)
            assert logprob == pytest.approx(expected, abs=5e-3)

    def test_a_follower_has_its_own_prompt_and_no_image(self, server):
        options = {"temperature": 0, "max_tokens": 3}
        # At a scale of 0 the follower alone decides.
        guided = {"negative_prompt": "The capital of France is", "scale": 0}
        reply = ask(server, "cfg", guided, about("A", "What?"), **options)
        create = server.openai.completions.create
        alone = create(model=server.model, prompt=guided["negative_prompt"], **options)
        assert reply.choices[0].message.content == alone.choices[0].text

    def test_a_backtrack_into_an_image_fails(self, server):
        run = server.run(main_of("await aici.backtrack(40)"), messages=about("A", "What?"))
        assert "cannot backtrack into or before the prompt's last image" in run["forks"][0]["error"]

    # The same tokens each time, so a cache that forgot the image would give the same answer.
    @pytest.mark.parametrize(("shop", "total"), [("FLORIST", 82), ("GARAGE", 315)])
    def test_fields_are_read_from_a_picture(self, server, shop, total):
        fields = {"shop": {"type": "string", "maxLength": 20}, "total": {"type": "integer"}}
        schema = {**SCHEMA, "properties": fields, "required": list(fields)}
        messages = about(f"{shop}\nTotal: {total}", "Give the shop and the total as JSON.")
        reply = ask(server, "json", {"schema": schema}, messages, temperature=0, max_tokens=40)
        stock = server.openai.chat.completions.create(
            model=server.model,
            messages=messages,
            temperature=0,
            max_tokens=40,
            response_format={"type": "json_schema", "json_schema": {"name": "s", "schema": schema}},
        )
        text = reply.choices[0].message.content
        assert text == stock.choices[0].message.content and json.loads(text)["total"] == total
