"""Random sentences of each bundled grammar must pass a real parser."""

import csv
import io
import json
import random
import re
import sqlite3
import tomllib
import warnings
from contextlib import closing
from xml.etree import ElementTree

import html5lib
import nbformat
import pycparser
import pytest
import quickjs
import tinycss2
from llguidance import LLMatcher
from markdown_it import MarkdownIt

from tests.constraint_tools import (
    BYTES,
    at_random,
    generate,
    matches,
    passes,
    vocabulary_of,
    walk,
    wanting,
)
from vllm_aici.generation import grammars
from vllm_aici.generation.compiled import LIMITS, token_trie
from vllm_aici.generation.constraints import LarkConstraint, SqlConstraint
from vllm_aici.generation.grammars import yacc


def check_c(text):
    # pycparser reads preprocessed text.
    hidden = r"""("(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)')|#include.*|//.*|(?s:/\*.*?\*/)"""
    pycparser.CParser().parse(re.sub(hidden, lambda match: match[1] or " ", text))


def check_sql(text):
    with closing(sqlite3.connect(":memory:")) as database:
        try:
            database.execute("EXPLAIN " + text)
        except sqlite3.OperationalError as error:
            # Unknown names are no fault of the grammar.
            assert not re.search("syntax error|unrecognized token|incomplete input", str(error))


def check_toml(text):
    try:
        tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        assert re.match("Cannot (overwrite|declare|mutate|redefine)|Duplicate", str(error))


def check_csv(text):
    rows = list(csv.reader(io.StringIO(text, newline=""), strict=True))
    assert len(rows) >= 2 and len(set(map(len, rows))) == 1


def check_markdown_table(text):
    rows = [re.split(r"(?<!\\)\|", line)[1:-1] for line in text.rstrip("\n").split("\n")]
    assert len(rows) >= 3 and len(set(map(len, rows))) == 1
    assert all(re.fullmatch(" ?:?-+:? ?", cell) for cell in rows[1])


def check_latex(text):
    closers = {"{": "}", "\\left": "\\right", "\\begin": "\\end"}
    stack = []
    for lexeme in re.findall(r"\\[A-Za-z]+|\\.|.", text):
        if lexeme in closers:
            stack.append(closers[lexeme])
        elif lexeme in closers.values():
            assert stack.pop() == lexeme
    assert not stack


def check_python(text):
    try:
        with warnings.catch_warnings(action="ignore"):
            compile(text, "<sample>", "exec")
    except SyntaxError as error:
        assert re.match("duplicate argument|keyword argument repeated", error.msg)


def check_javascript(text):
    context = quickjs.Context()
    context.set("text", text)
    # The script is compiled whole before its first statement runs.
    error = context.eval("try { (0, eval)('throw `compiled`;' + text) } catch (e) { `${e}` }")
    assert re.search("^compiled$|redefinition|redeclaration|[Dd]uplicate", error)


def check_html(text):
    html5lib.HTMLParser(strict=True).parse(text)


def check_css(text):
    def check(nodes):
        for node in nodes:
            assert node.type != "error", node.message
            if node.type == "at-rule" and node.at_keyword in ("media", "keyframes"):
                check(tinycss2.parse_rule_list(node.content))
            elif node.type in ("at-rule", "qualified-rule"):
                check([*node.prelude, *tinycss2.parse_declaration_list(node.content or [])])
            elif node.type == "declaration":
                check(node.value)
            else:
                check(getattr(node, "content", None) or getattr(node, "arguments", ()))

    check(tinycss2.parse_stylesheet(text))


def check_markdown(text):
    for block in MarkdownIt("commonmark").disable("text_join").parse(text):
        assert block.type not in ("html_block", "code_block")
        if block.type == "fence":
            assert block.map[1] - block.map[0] == block.content.count("\n") + 2, "it is not closed"
        for piece in block.children or ():
            assert piece.type != "html_inline"
            assert piece.type != "text" or not re.search(r"[][*`]", piece.content)


def check_notebook(text):
    nbformat.validate(json.loads(text))


PYTHON_SAMPLE = """import os.path
from typing import Any


@cache
class Tree(Base):
    \"""A "tree".\"""

    def walk(self, depth: int = 0, *rest) -> list[Any]:
        # Children first.
        for i, child in enumerate(self.children[1:]):
            if child is not None and i % 2 == 0:
                continue  # odd
            elif not child:
                print(f"{i}: {child.name!r}", end='')
            else:
                try:
                    total += {
                        "a": [x ** 2 for x in child if x],
                    }["a"]
                except KeyError as error:
                    raise
        return sorted(rest, key=lambda item: -item)
"""
JAVASCRIPT_SAMPLE = """// Sums.
async function load(url, { retries } = {}) {
  const items = (await fetch(`${url}/all`)).json?.data ?? [];
  for (let i = 0; i < items.length; i++) {
    if (!items[i]) continue;
    switch (typeof items[i]) {
      case "string":
        break;
      default:
        throw new Error('no');
    }
  }
  return items.filter((x) => x > 1).map(x => ({ value: x * 2, ...x }));
}
class A extends B {
  size() {
    return this.text.split(/\\s+/g).length;
  }
}
"""
HTML_SAMPLE = """<!DOCTYPE html>
<html lang="en">
<head><meta charset="utf-8"><title>A &amp; B</title></head>
<body>
  <h1 class="x" id="y">Hello</h1>
  <ul><li><a href="/a">An <em>item</em></a><br></li></ul>
  <form><input type="text" required><button>Go</button></form>
</body>
</html>
"""
CSS_SAMPLE = """a:hover, .nav > li:not(.on) {
  color: #fff;
  margin: 0 -1.5em !important;
  width: calc(100% - var(--gap));
}
@media (max-width: 600px) { body { font: 12px/1.2 "Fira", serif } }
"""
MARKDOWN_SAMPLE = """# Title

Some **bold** and *plain* text, with `code`, snake_case and [a link](a.md).

1. **Note:** one
   - two

```python
x = [1] * 2
```
"""
NOTEBOOK_SAMPLE = json.dumps(
    {
        "cells": [{"cell_type": "markdown", "metadata": {}, "source": ["# A\n"]}],
        "metadata": {},
        "nbformat": 4,
        "nbformat_minor": 4,
    },
    indent=1,
)
C_SAMPLE = r"""#include <stdio.h>
struct point { int x, y; };
/* Sum. */
static unsigned long sum(const int *values, int n) {
    unsigned long total = 0;
    for (int i = 0; i < n; i++) total += values[i] * -2; // doubled
    if (!total && n > 1) printf("none %c\n", 'x'); else return (long)1.5e3;
    return total;
}
"""
SQL_SAMPLE = """SELECT u.name, COUNT(*) AS n
FROM users u LEFT JOIN orders o ON o.user_id = u.id
WHERE u.age >= 18 AND u.city IN ('Oslo', 'O''Hare') GROUP BY u.name ORDER BY n DESC LIMIT 5;"""

# The checker, characters that bring a walk to its end, a typical text, and a faulty one.
CASES = {
    "python": (check_python, ")]}\"':\n\n  =x1(", PYTHON_SAMPLE, "if x:\n    pass\nreturn 1"),
    "javascript": (check_javascript, ";;;)))]}}}\"'`/=x1({", JAVASCRIPT_SAMPLE, "await x();"),
    "html": (check_html, '<<<>>//"', HTML_SAMPLE, HTML_SAMPLE.replace("<em>", "<a>")),
    "css": (check_css, "{}}}:;)]\"'a*/", CSS_SAMPLE, "a { color red }"),
    "markdown": (check_markdown, "*`[]()\n\n#-1. a", MARKDOWN_SAMPLE, "Some **bold text\n"),
    "notebook": (check_notebook, '"]},:', NOTEBOOK_SAMPLE, '{"cells": []}'),
    "c": (check_c, ";;;;;;)))]}}}{(=x1\n", C_SAMPLE, "int main() { returnx 1; }"),
    "sql": (check_sql, ")'\" x1,", SQL_SAMPLE, "SELECT a FROM from"),
    "toml": (
        check_toml,
        "=\"']}\n1-",
        '# app\n[db.main]\nports = [80, 443]\n\nday = 2024-02-29\nx = { y = "z" }\n',
        "day = 2023-02-29\n",
    ),
    "xml": (
        ElementTree.fromstring,
        '<>/"',
        '<list>\n <item id="1">A &amp; B</item><item/></list>',
        "<list></item>",
    ),
    "csv": (check_csv, ',\n\n"', 'a,b\n1,"x, ""y"""\n', "a,b\n1,2,3\n"),
    "markdown-table": (
        check_markdown_table,
        "|\n",
        "| a | b |\n|---|:---:|\n| 1 | 2 |\n",
        "| a | b |\n|---|\n| 1 | 2 |\n",
    ),
    "latex-math": (
        check_latex,
        "\\}}}r)",
        r"\int_0^{\infty} \frac{\sin x}{\left(x^2\right)} dx",
        r"\alphax",
    ),
}


def lark_of(name):
    dialect, source = grammars.bundled(name)
    return yacc.to_lark(source) if dialect == "yacc" else source


@pytest.mark.parametrize("name", grammars.NAMES)
def test_typical_text_is_accepted_and_faulty_text_is_not(name):
    check, _, good, bad = CASES[name]
    check(good)
    assert matches(LarkConstraint(vocabulary_of("byte-level"), lark_of(name)), good)
    assert not matches(LarkConstraint(vocabulary_of("byte-level"), lark_of(name)), bad)


@pytest.mark.parametrize("name", grammars.NAMES)
def test_random_sentences_parse(name):
    check, favoured, _, _ = CASES[name]
    lark, rng = lark_of(name), random.Random(0)
    texts = [walk(LarkConstraint(BYTES, lark), rng, favoured, 60, 500) for _ in range(60)]
    finished = [text.decode() for text in texts if text is not None]
    assert len(finished) >= 15
    for text in finished:
        print(repr(text))
        check(text)


def walk_by_words(name, rng):
    """Random bytes seldom spell a keyword, so this walk is by the grammar's own literals."""
    lark = lark_of(name)
    words = sorted({*re.findall(r'"([^"\\\s#]{2,})"', lark)} - {"f'"})
    signs = [*" ([{=,.*-+@:;)]}", "\n", "\n    ", "\n        ", "x", "y", "1"]
    matcher, text = LLMatcher(token_trie(BYTES), lark, limits=LIMITS), ""

    def fits(piece):
        """A word stands apart, so that a keyword is not taken for the start of a name."""
        if piece[0].isalnum() and text[-1:].isalnum():
            return False
        ends = " (:;)]}.=" if piece[-1].isalnum() else [""]
        trials = ([*(piece + end).encode()] for end in ends)
        return any(matcher.validate_tokens(trial) == len(trial) for trial in trials)

    while len(text) < 300 and not (len(text) > 60 and matcher.is_accepting()):
        closers = [*")]};1"] if rng.random() < len(text) / 150 else []
        pools = closers, words if rng.random() < 0.5 else [], signs, words
        piece = next((p for pool in pools for p in rng.sample(pool, len(pool)) if fits(p)), None)
        if piece is None:
            break
        text += piece
        matcher.consume_tokens([*piece.encode()])
    return text if matcher.is_accepting() else None


@pytest.mark.parametrize("name", ["python", "javascript", "css"])
def test_random_sentences_with_keywords_parse(name):
    rng = random.Random(0)
    finished = [text for _ in range(100) if (text := walk_by_words(name, rng))]
    assert len(finished) >= 15
    for text in finished:
        print(repr(text))
        CASES[name][0](text)


TABLES = {"users": ["id", "name", "age", "city"], "orders": ["id", "user_id", "order", 'a "b"']}


@pytest.mark.parametrize(
    ("query", "good"),
    [
        (SQL_SAMPLE, True),
        ('SELECT orders."order", "a ""b""" FROM orders', True),
        ("WITH old AS (SELECT age AS years FROM users) SELECT years FROM old", True),
        ("SELECT nmae FROM users", False),
        ("SELECT users.user_id FROM users, orders", False),
        ("SELECT o.name FROM users u JOIN orders o ON u.id = o.user_id", False),
        ("SELECT id FROM users, orders", False),
        ("SELECT name FROM users WHERE COUNT(*) > 1", False),
    ],
)
def test_sql_over_known_tables(query, good):
    assert passes(SqlConstraint(BYTES, TABLES), query) == good


def test_sql_goes_back_to_the_column_that_is_out_of_scope():
    wrong, right = (f"SELECT u.name, u.{column} FROM users u;" for column in ("user_id", "age"))
    assert generate(SqlConstraint(BYTES, TABLES), wanting(wrong, right))[0] == right


def test_random_queries_run_on_the_real_tables():
    rng, finished = random.Random(0), 0
    with closing(sqlite3.connect(":memory:")) as database:
        database.executescript("CREATE TABLE a (x, y); CREATE TABLE b (x, z)")
        for _ in range(40):
            constraint = SqlConstraint(BYTES, {"a": ["x", "y"], "b": ["x", "z"]})
            try:
                query, _ = generate(constraint, at_random(rng, ";)'\" FJSabxyz.", 30), 150)
            except RuntimeError as error:
                assert "no valid SQL after 32 retries" in str(error)
                continue
            finished += bool(query and "FROM" in query)
            database.execute(query or "")
    assert finished >= 10
