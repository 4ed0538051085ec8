"""The playground in a browser, on real routes and controllers, with a key and under a root path."""

import contextlib
import json
import os
import subprocess

import pytest
from playwright.sync_api import expect

from tests import scripted_server
from tests.browser import (
    PHONE,
    TIMEOUT_MS,
    browser_named,
    copy_as,
    finish,
    joined,
    open_playground,
    paste,
    program,
    run,
    sign_in,
    table,
    texts,
    type_in,
    write_program,
)
from tests.engine.serving import eventually, main_of

BROWSER = os.environ.get("AICI_TEST_BROWSER", "chromium")
KEY = "sesame"
SCRIPT = " Paris, of course."
MARKUP = "<b id=injected>é</b>"
BIG = 2**63 - 25
expect.set_options(timeout=TIMEOUT_MS)


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    with scripted_server.serve(tmp_path_factory.mktemp("store"), KEY, "/some/root", SCRIPT) as both:
        yield both


@pytest.fixture(scope="module")
def url(served):
    return f"{served[0]}/aici"


@pytest.fixture
def service(served):
    served[1].bodies.clear()
    return served[1]


@pytest.fixture(scope="module")
def browser():
    with browser_named(BROWSER) as browser:
        yield browser


@pytest.fixture
def page(browser, url):
    with open_playground(browser, url, KEY) as page:
        yield page


def enter(page, *lines, prompt=">"):
    write_program(page, main_of("\n".join(lines)))
    page.fill("#prompt", prompt)
    page.fill("#max-tokens", "")
    page.uncheck("#compare")


def run_python(page, *lines, prompt=">"):
    enter(page, *lines, prompt=prompt)
    return run(page)


def tree(page):
    """Nested lists: a branch's text, with `[removed text]`, and then the branches below it."""
    return page.locator("#tree > .branch").evaluate("""function read(branch) {
        const text = [...branch.querySelectorAll(":scope > .tokens > .token")]
            .map((node) => (node.matches("del") ? `[${node.textContent}]` : node.textContent));
        const below = [...branch.querySelectorAll(":scope > ul > li > .branch")].map(read);
        return [text.join("").replaceAll("][", ""), ...below];
    }""")


def test_tokens_are_told_apart(page):
    status = run_python(
        page,
        "await aici.FixedTokens('né oui')",
        "await aici.gen_text(regex='[xy]{2}')",
        "await aici.backtrack(6)",
        "await aici.gen_text(regex='[12]')",
        "await aici.FixedTokens([aici.eos_token()])",
    )
    assert status == "done"
    assert texts(page, "#tree .forced:not(.special)") == ["n", "", "é"]
    assert joined(page, "#tree del") == " ouixx"
    assert texts(page, "#tree .sampled") == ["1"]
    assert texts(page, "#tree .special") == ["<|im_end|>"]
    assert page.text_content("#reply") == "né1"


def test_a_token_shows_its_probability_and_rivals(page):
    run_python(page, "await aici.gen_text(regex='[xy]')")  # the model is sure of a space
    page.hover("#tree .sampled")
    facts = table(page, "inspector .facts")
    assert (facts["probability"], facts["masked away"]) == ("<0.1%", "100.0%")
    assert facts["entropy"] == "0.00 nats"
    assert [*table(page, "inspector .rivals")][:2] == ['" "', "<|im_end|>"]


def test_forks_make_one_tree(page):
    run_python(page, "await aici.FixedTokens('abc'[await aici.fork(3)])", prompt="all")
    assert tree(page) == ["all", ["a"], ["b"], ["c"]]

    run_python(
        page,
        "await aici.FixedTokens('trunk')",
        "first = await aici.fork(2)",
        "await aici.FixedTokens('LR'[first])",
        "if first == 0 and await aici.fork(2): await aici.backtrack(8)",
        "await aici.backtrack(first)",
        "await aici.FixedTokens(str(aici.self_seq_id()))",
        "if aici.self_seq_id() == 0: aici.cancel()",
        prompt="Go: ",
    )
    assert tree(page) == ["Go: trunk", ["L", ["0"], ["[: trunkL]2"]], ["[R]1"]]
    assert page.text_content("#reply") == "trunk1"

    twice = "await aici.FixedTokens(f'{await aici.fork(2)}{await aici.fork(2)}')"
    run_python(page, twice)
    assert tree(page) == [">", ["00"], ["", ["10"], ["11"]], ["01"]]

    run_python(page, "await aici.backtrack(4)", "await aici.FixedTokens('!')", prompt="one two")
    assert tree(page) == ["one[ two]!"]


def test_all_output_is_text(page):
    page.fill(".argument", MARKUP)
    status = run_python(
        page,
        "text = aici.get_arg()",
        "aici.log_level = 0",
        "await aici.FixedTokens(text)",
        "print(text)",
        "aici.set_var(text, text.encode()[:16])",
        "aici.append_var(text, text.encode()[16:])",
        "raise ValueError(text)",
    )
    assert status == "failed"
    assert table(page, "variables") == {MARKUP: MARKUP}
    for selector in "#tree", "#reply", "#logs", "#error":
        assert MARKUP in page.text_content(selector)
    if BROWSER == "chromium":  # a driven Firefox shows no tooltip
        page.hover(".ace_gutter-cell.ace_error")
        expect(page.locator(".ace_tooltip", has_text=MARKUP)).to_be_visible()
    page.fill(".entry .name", MARKUP)
    assert page.is_hidden(".program")
    assert run(page) == "failed"
    assert page.text_content("#error").startswith(f"400: unknown controller '{MARKUP}'")
    assert page.locator("#injected").count() == 0


def test_the_examples_run(page):
    type_in(page, "#max-tokens", "200")  # here each byte is a token
    assert run(page) == "done"
    assert table(page, "variables").keys() == {"city", "language", "river", "tower", "museum"}
    assert texts(page, "#dropped dd")[0].endswith("%")
    assert page.text_content("#plain") == SCRIPT
    assert run(page, "Fill in a JSON Schema") == "done"
    assert json.loads(page.text_content("#reply")).keys() == {"name", "born"}
    assert run(page, "JavaScript") == "done"
    assert len(tree(page)) == 1 + 3


def test_the_library_shows_its_fields_and_its_reply(page):
    page.select_option("#example", label="json")
    expect(page.locator(".fields dt").first).to_have_text("schema")
    assert "required" in texts(page, ".fields dd")[0]
    type_in(page, "#max-tokens", "5")
    assert run(page) == "cut short"
    assert len(reply := page.text_content("#reply")) == 5 and reply[0] == "{"


def test_what_is_shown_is_what_runs(page, service):
    page.fill(".argument", "not this")
    page.fill(".entry .name", "none")
    page.fill("#prompt", "But this")
    assert page.is_hidden(".argument")
    assert run(page) == "done"
    assert joined(page, "#tree .prompt") == "But this"
    assert page.text_content("#reply") == SCRIPT

    page.check("#as-chat")
    page.click("#add-message")
    page.keyboard.type("Yes?")
    assert run(page) == "done"
    assert service.bodies[-1].messages == [
        {"role": "user", "content": "But this"},
        {"role": "assistant", "content": "Yes?"},
    ]


def test_a_stack_is_entered_and_copied(page):
    enter(page, "await aici.gen_text(one_of=[' Paris', ' Lyon'])")
    assert run(page) == "done"
    assert page.text_content("#reply") == " Paris"
    page.click("#add-controller")
    page.keyboard.type("ban-phrases\t")
    page.locator(".argument").last.fill('{"phrases": ["Paris"]}')
    assert run(page) == "failed"
    assert "rest()" in page.text_content("#error")
    page.get_by_label("Move outward").click()
    assert run(page) == "done"
    assert page.text_content("#reply") == " Lyon"
    assert len(json.loads(page.text_content("#result"))) == 2
    assert paste(page, "pyaici", KEY).startswith(" Lyon\n")
    assert run(page, "A stack: a ban around a program") == "done"


def test_no_edit_is_lost(page, url):
    first = program(page)
    write_program(page, "# mine")
    page.fill("#seed", "7")
    page.reload()
    expect(page.locator("#seed")).to_have_value("7")
    assert program(page) == "# mine"

    page.select_option("#example", label="Force, constrain, backtrack and fork")
    assert program(page) == first
    page.select_option("#example", index=0)
    assert program(page) == "# mine"

    other = page.context.new_page()
    other.goto(url)
    write_program(other, "# another tab's")
    expect(page.locator("#drafts option")).to_have_count(1)
    other.close()
    write_program(page, "# this tab's")
    page.click("#delete")
    assert program(page) == "# another tab's"
    expect(page.locator("#drafts option")).to_have_count(1)


def test_a_link_holds_the_inputs_and_runs_nothing(page, browser, url, service):
    enter(page, "print('é 日本')", prompt="a&b#c")
    type_in(page, "#temperature", "0.5")
    link = copy_as(page, "Link")
    with open_playground(browser, link, KEY) as theirs:
        assert program(theirs) == program(page)
        assert theirs.input_value("#prompt") == "a&b#c"
        assert theirs.url == url
        theirs.fill("#key", "")
        assert copy_as(theirs, "Link") == link  # so the key is not in it
        theirs.goto(link[:-9])
        expect(theirs.locator("#notice")).to_contain_text("damaged")
        assert program(theirs) == program(page)
    assert service.bodies == []


def test_snippets_work_as_pasted(page, service):
    awkward = "it's \"$HOME\" `id` \\n\nJSON\n''' é\\"
    page.fill(".argument", awkward)
    page.fill("#seed", str(BIG))
    run_python(page, "await aici.FixedTokens(aici.get_arg() + '\\t')", prompt='"\n')
    assert json.loads(paste(page, "curl", KEY))["forks"][0]["text"] == awkward + "\t"
    assert paste(page, "pyaici", KEY).startswith(awkward + "\t\n")
    assert [(body.seed, body.prompt) for body in service.bodies] == [(BIG, '"\n')] * 3

    page.select_option("#example", label="Ask the client")
    assert " Peru is " in paste(page, "pyaici", KEY, stdin="Peru\n")


def test_asks_leave_the_typist_alone_and_numbers_exact(page):
    enter(
        page,
        "if await aici.fork(2): await aici.wait_vars('go')",
        "elif await aici.fork(2): await aici.ask('go?'); aici.set_var('go', '1'); return",
        f"aici.set_result([await aici.ask({BIG} + aici.self_seq_id())])",
    )
    page.click("#run")
    expect(page.locator("#asks form")).to_have_count(2)
    mine = page.locator("#asks form[data-fork='0']")
    assert mine.locator("pre").text_content() == str(BIG)
    mine.locator("input").fill(str(BIG)[:5])
    # Submitted from aside, twice, so that a third question comes while the first is being typed.
    page.locator("#asks form[data-fork='2']").evaluate(
        "form => { form.requestSubmit(); form.requestSubmit(); }"
    )
    last = page.locator("#asks form[data-fork='1']")
    last.wait_for()
    page.keyboard.type(f"{str(BIG)[5:]}\n")
    expect(last.locator("input")).to_be_focused()
    page.keyboard.press("Enter")
    assert finish(page) == "done"
    assert json.loads(page.text_content("#result")) == [BIG]
    assert page.is_hidden("#error")


def test_stop_ends_the_run(page, service):
    page.select_option("#example", label="Ask the client")
    page.click("#run")
    page.wait_for_selector("#asks form")
    page.click("#stop")
    assert finish(page) == "stopped"
    eventually(lambda: service.live == 0)


def test_a_failing_line_is_marked_and_in_view(page):
    lines = ["await aici.FixedTokens('line\\n')"] * 60
    assert run_python(page, *lines, "1 / 0", *lines) == "failed"
    expect(page.locator("#error")).to_be_in_viewport(ratio=1)
    expect(page.locator(".ace_gutter-cell.ace_error")).to_have_text("64")
    expect(page.locator(".failing-line")).to_be_in_viewport()

    page.fill(".entry .name", "jsctrl")
    write_program(page, "\nstart(async () => {\n  missing();\n});\n")
    assert run(page) == "failed"
    expect(page.locator(".ace_gutter-cell.ace_error")).to_have_text("3")


def test_a_phone_shows_nested_forks(page):
    page.set_viewport_size(PHONE)
    run_python(
        page,
        "for depth in range(12):",
        "    await aici.FixedTokens('word ')",
        "    if await aici.fork(2) == 0: return",
        "await aici.FixedTokens('deepest')",
    )
    for control in "#reply", "#run", "#stop":
        expect(page.locator(control)).to_be_in_viewport()
    assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]
    deepest = page.locator("#tree .tokens").last
    assert "deepest" in deepest.text_content()
    assert deepest.bounding_box()["width"] > PHONE["width"] / 2


def test_the_keyboard_is_enough(page):
    enter(page, "await aici.FixedTokens('ab')")
    page.focus("#share")
    for key in "Tab", "Tab", "Tab", "Enter", "Control+End":  # the name, the gutter, the text
        page.keyboard.press(key)
    page.keyboard.type("if 1:\npass")
    assert program(page).endswith("if 1:\n    pass")
    page.keyboard.press("Control+Enter")
    assert finish(page) == "done"
    for key in "Escape", "Tab":
        page.keyboard.press(key)
    expect(page.locator(".argument")).to_be_focused()
    page.focus("#tree")
    for _ in range(2):
        page.keyboard.press("ArrowRight")
    assert page.text_content("#inspector strong") == '"b"'


def test_a_wrong_key_is_named(page):
    page.fill("#key", "wrong")
    assert run(page) == "failed"
    assert "API key" in page.text_content("#error")
    sign_in(page, KEY)
    assert run(page, "JavaScript") == "done"


@pytest.mark.skipif(BROWSER == "firefox", reason="its driver takes no click count")
def test_an_ask_takes_the_focus_and_a_double_click_answers_it_once(page):
    enter(page, "aici.set_result([await aici.ask('first?'), await aici.ask('second?')])")
    page.locator(".program").click()
    page.keyboard.press("Control+Enter")
    expect(page.locator("#asks input")).to_be_focused()
    page.keyboard.type("1")
    page.hover("#asks button")
    for count in 1, 2:
        page.mouse.down(click_count=count)
        page.mouse.up(click_count=count)
        expect(page.locator("#asks pre")).to_have_text("second?")
    page.fill("#asks input", "2")
    page.keyboard.press("Enter")
    assert finish(page) == "done"
    assert json.loads(page.text_content("#result")) == [1, 2]


def test_curl_says_how_to_answer_an_ask(page):
    page.select_option("#example", label="Ask the client")
    snippet = copy_as(page, "curl")
    bash = {"env": {**os.environ, "AICI_API_KEY": KEY}, "text": True, "stdout": subprocess.PIPE}
    with subprocess.Popen(["timeout", "100", "bash", "-c", snippet], **bash) as running:
        ask = json.loads(next(line for line in running.stdout if '"ask"' in line)[5:])
        command = snippet.splitlines()[1].lstrip("# ").replace("your answer", "Peru")
        command = command.replace("RUN_ID", ask["run_id"]).replace("ASK_ID", str(ask["ask_id"]))
        subprocess.run(["bash", "-c", command], check=True, timeout=100, **bash)
        assert " Peru is" in running.stdout.read()


def test_only_the_entry_that_failed_is_marked(page):
    source = "await aici.rest() if aici.get_request().inner else 1 / 0"
    enter(page, source)
    page.click("#add-controller")
    page.keyboard.type("pyctrl\t")
    write_program(page, main_of(source), entry=1)
    assert run(page) == "failed"
    expect(page.locator(".entry").nth(1).locator(".ace_error")).to_have_text("4")
    assert page.locator(".ace_error").count() == 1


def test_drafts_have_names_and_keep_their_undo(page):
    assert run_python(page, "1 / 0") == "failed"
    page.fill("#title", "Mine")
    page.locator(".program").click()
    page.keyboard.press("Control+End")
    page.keyboard.insert_text("# more")
    assert page.is_hidden("#error") and page.text_content("#status") == "inputs changed"
    page.select_option("#example", label="JavaScript")
    page.select_option("#example", index=0)
    assert texts(page, "#drafts option")[0].startswith("Mine (")
    page.locator(".program").click()
    page.keyboard.press("Control+z")
    assert program(page) == main_of("1 / 0")


def test_the_selected_token_stays_while_more_arrive(page):
    enter(page, "await aici.FixedTokens('abc')", "await aici.FixedTokens(await aici.ask('?'))")
    page.click("#run")
    page.fill("#asks input", "def")
    expect(page.locator("#tree .forced")).to_have_count(3)
    page.focus("#tree")
    for _ in range(2):
        page.keyboard.press("ArrowRight")
    page.locator("#asks form").evaluate("form => form.requestSubmit()")
    assert finish(page) == "done"
    page.keyboard.press("ArrowRight")
    assert page.text_content("#inspector strong") == '"c"'


def test_tokens_show_their_probability_and_drafts(page):
    lines = f"with aici.draft({SCRIPT!r}):", "    await aici.gen_text(max_tokens=12)"
    run_python(page, *lines, "await aici.gen_text(regex='[xy]')")
    assert joined(page, "#tree .drafted") == SCRIPT[:11]
    assert table(page, "usage")["passes saved"] == "11"
    shade = "node => getComputedStyle(node).backgroundColor"
    shades = [token.evaluate(shade) for token in page.locator("#tree .sampled").all()]
    assert len(set(shades[:-1])) == 1 and shades[-1] != shades[0]


def test_what_a_check_took_back_is_listed_with_its_reason(page):
    run_python(page, "with aici.ban(['Paris']):", "    await aici.gen_text(max_tokens=8)")
    assert table(page, "repairs") == {'"Paris"': "the ban on 'Paris'"}


def test_a_conversation_has_tools_and_calls(page, service):
    tools = [{"type": "function", "function": {"name": "now", "parameters": {}}}]
    enter(page, "await aici.gen_text(max_tokens=1)", prompt="Time?")
    page.check("#as-chat")
    page.fill("#tools", "[")
    assert run(page) == "failed" and page.text_content("#error").startswith("Tools must be JSON")
    page.fill("#tools", json.dumps(tools))
    page.click("#add-message")
    page.locator(".calls").last.fill('[{"name": "now"}]')
    page.click("#add-message")
    page.keyboard.type("noon")
    page.get_by_label("Role").last.select_option("tool")
    assert run(page) == "done"
    _, asking, answer = (body := service.bodies[-1]).messages
    (call,) = asking["tool_calls"]
    assert (body.tools, call["function"]) == (tools, {"name": "now", "arguments": "{}"})
    assert answer == {"role": "tool", "content": "noon", "tool_call_id": call["id"]}


@pytest.mark.parametrize("is_default", [False, True])
def test_a_preset_runs(browser, tmp_path, is_default):
    (presets := tmp_path / "presets.json").write_text(
        json.dumps({"polite": [{"name": "ban-phrases", "arg": {"phrases": ["Paris"]}}]})
    )
    options = {"presets": str(presets), "default_preset": "polite" * is_default}
    with (
        scripted_server.serve(tmp_path / "store", KEY, "/root", SCRIPT, **options) as (root, _),
        open_playground(browser, f"{root}/aici", KEY) as page,
    ):
        if not is_default:
            page.select_option("#preset", "polite")
        page.fill(".entry .name", "none")
        assert run(page) != "failed"
        assert "Paris" not in (reply := page.text_content("#reply")) and reply
        assert ("Paris" in page.text_content("#plain")) != is_default
        assert "preset" in page.text_content("#notice")


def test_a_server_that_is_down_is_named(browser, tmp_path):
    with contextlib.ExitStack() as stack:
        with scripted_server.serve(tmp_path, KEY, "/root", SCRIPT) as (root, _):
            page = stack.enter_context(open_playground(browser, f"{root}/aici", KEY))
        assert run(page) == "failed"
        assert f"{root.split('/')[2]} does not answer" in page.text_content("#error")


def test_a_trailing_slash_leads_to_the_page(browser, url):
    with open_playground(browser, url + "/", KEY) as page:
        assert page.url == url
