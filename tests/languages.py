"""One table of programs in each language, and the Wasm example. Both tiers run them."""

import json
import os
import subprocess
import sys
import textwrap
from dataclasses import dataclass
from pathlib import Path

from pyaici import ast_ as ast
from vllm_aici.protocol import Program

ROOT = Path(__file__).parents[1]
CONTROLLERS = {"python": "pyctrl", "javascript": "jsctrl", "declctrl": "declctrl"}


@dataclass
class Case:
    python: str
    javascript: str
    declctrl: list
    patterns: list[str]  # what each fork's text must match, whatever the model

    def source(self, language):
        if language == "python":
            body = textwrap.indent(textwrap.dedent(self.python), "    ")
            return f"from pyaici.server import *\nasync def main():\n{body}\nstart(main())"
        if language == "javascript":
            return f'import {{ Label }} from "aici";\nstart(async () => {{\n{self.javascript}\n}});'
        return json.dumps({"steps": self.declctrl})


CONFORMANCE = {
    "force": Case(
        'await FixedTokens("Grüße,")\nawait FixedTokens(" 世界")',
        'await $`Grüße,`; await fixed(" 世界");',
        [ast.fixed("Grüße,"), ast.fixed(" 世界")],
        ["Grüße, 世界"],
    ),
    "regex": Case(
        r"""
        await FixedTokens("The year ")
        await gen_text(regex=r"\d{4}")
        """,
        r"await $`The year `; await gen({ regex: /\d{4}/ });",
        [ast.fixed("The year "), ast.gen(rx=r"\d{4}")],
        [r"The year \d{4}"],
    ),
    "options": Case(
        'await FixedTokens("Sky:")\nawait gen_text(options=[" green", " blue", " deep red"])',
        'await $`Sky:`; await gen({ options: [" green", " blue", " deep red"] });',
        [ast.fixed("Sky:"), ast.choose([" green", " blue", " deep red"])],
        ["Sky: (green|blue|deep red)"],
    ),
    "backtrack": Case(
        r"""
        await FixedTokens("It is")
        label = Label()
        await FixedTokens(" day ")
        await gen_text(regex=r"\d")
        await FixedTokens(" hour ", following=label)
        await gen_text(regex=r"\d\d")
        """,
        r"""
        await $`It is`;
        const label = new Label();
        await $` day `;
        await gen({ regex: /\d/ });
        await label.fixedAfter(" hour ");
        await gen({ regex: /\d\d/ });
        """,
        [
            ast.fixed("It is"),
            ast.label("label", ast.fixed(" day ")),
            ast.gen(rx=r"\d"),
            ast.fixed(" hour ", following="label"),
            ast.gen(rx=r"\d\d"),
        ],
        [r"It is hour \d\d"],
    ),
    "fork": Case(
        r"""
        await FixedTokens("Room")
        await FixedTokens([" A", " B", " C"][await fork(3)])
        await gen_text(regex=r"\d")
        """,
        r"""
        await $`Room`;
        await fixed([" A", " B", " C"][await fork(3)]);
        await gen({ regex: /\d/ });
        """,
        [
            ast.fixed("Room"),
            ast.fork([ast.fixed(" A")], [ast.fixed(" B")], [ast.fixed(" C")]),
            ast.gen(rx=r"\d"),
        ],
        [r"Room A\d", r"Room B\d", r"Room C\d"],
    ),
    "wait": Case(
        r"""
        await FixedTokens("Code ")
        if await fork(2) == 0:
            (code,) = await wait_vars("code")
            await FixedTokens(b"was " + code)
        else:
            await gen_text(regex=r"\d\d", store_var="code")
        """,
        r"""
        await $`Code `;
        if ((await fork(2)) === 0) {
          const [code] = await waitVars("code");
          await $`was ${code.decode()}`;
        } else {
          await gen({ regex: /\d\d/, storeVar: "code" });
        }
        """,
        [
            ast.fixed("Code "),
            ast.fork(
                [ast.wait_vars("code"), ast.fixed("was {{code}}", expand_vars=True)],
                [ast.gen(rx=r"\d\d", set_var="code")],
            ),
        ],
        [r"Code was \d\d", r"Code \d\d"],
    ),
}


def program(language, source, filename="main.js"):
    return Program(language, filename, source.encode() if isinstance(source, str) else source)


def build_wasm_example(folder):
    output = folder / "fork.wasm"
    environment = os.environ | {"PYTHON": sys.executable}
    command = ["sh", ROOT / "examples/wasm/build.sh", output]
    subprocess.run(command, env=environment, check=True, timeout=600)
    return output
