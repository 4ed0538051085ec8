"""LangChain's agent, unchanged, at a task of three turns: read a file, edit it, and say so."""

import contextlib
import os
from pathlib import Path

os.environ.update(LANGCHAIN_TRACING_V2="false", LANGSMITH_TRACING="false")

_STEERED = {"name": "pyctrl", "arg": Path(__file__).with_name("steered_model.py").read_text()}
PRESETS = {"guarded": [{"name": "agent-guard"}, _STEERED], "unguarded": [_STEERED]}
FILE = "shape = round\ncolour = red\nsize = 12\n"

# For each fault, how it shows in an agent's messages.
SIGNS = {
    "empty": lambda messages: messages[-1].type == "ai" and not messages[-1].content,
    "loop": lambda messages: messages[-1].response_metadata.get("finish_reason") == "length",
    "repeat": lambda messages: [m.content for m in messages].count(FILE) > 2,
    "name": lambda messages: any("not a valid tool" in m.content for m in messages),
    "arguments": lambda messages: any("Field required" in m.content for m in messages),
    "inexact": lambda messages: any("not found" in m.content for m in messages),
}


def work(server, preset, fault):
    """Return the file and the messages, once the agent has stopped or has had four turns."""
    from langchain.agents import create_agent
    from langchain_openai import ChatOpenAI
    from langgraph.errors import GraphRecursionError

    file, messages = FILE, []

    def read() -> str:
        """Show the file."""
        return file

    def edit(old_string: str, new_string: str) -> str:
        """Replace a text of the file."""
        nonlocal file
        is_there, file = old_string in file, file.replace(old_string, new_string)
        return "changed" if is_there else "not found"

    options = {"temperature": 0, "max_tokens": 220, "timeout": 180, "max_retries": 0}
    model = ChatOpenAI(model=preset, base_url=server.url, api_key=server.api_key, **options)
    states = create_agent(model, [read, edit]).stream(
        {"messages": [("user", fault)]}, {"recursion_limit": 8}, stream_mode="values"
    )
    with contextlib.suppress(GraphRecursionError):
        for state in states:
            messages = state["messages"]
    return file, messages


def check(server, fault):
    file, messages = work(server, "unguarded", fault)
    assert file == FILE and SIGNS[fault](messages), messages
    file, messages = work(server, "guarded", fault)
    assert file == FILE.replace("red", "blue") and messages[-1].content == "Done.", messages
    assert not SIGNS[fault](messages)
