"""The entry point that vLLM loads: `--plugin aici`, the `--aici-*` flags and the version check."""

import argparse
import importlib.metadata
import logging
import os
import re
from typing import Any

from vllm_aici.config import Config, default_store, flag
from vllm_aici.flags import add_flags, given_flags
from vllm_aici.wrapping import wrap

# The two newest releases of vLLM.
SUPPORTED_VLLM = "0.35", "0.36"
# Set to 1, this lets the plugin start on any other version.
UNTESTED_VARIABLE = "VLLM_AICI_ALLOW_UNTESTED_VLLM"


def check_vllm_version() -> str:
    try:
        version = importlib.metadata.version("vllm")
    except importlib.metadata.PackageNotFoundError:
        version = "none"
    # A development build is numbered after the last release, whose code it may be weeks ahead of.
    release = re.fullmatch(r"(\d+\.\d+)(\.\d+)+(\.post\d+)?(\+.*)?", version)
    is_tested = release and release[1] in SUPPORTED_VLLM
    if not is_tested and (version == "none" or os.environ.get(UNTESTED_VARIABLE) != "1"):
        wanted = " or ".join(f"{minor}.x" for minor in SUPPORTED_VLLM)
        raise RuntimeError(
            f"vllm-aici needs vLLM {wanted}, whose internals it extends, and the version "
            f"installed is {version}. Run: pip install 'vllm=={SUPPORTED_VLLM[-1]}.*'. To try a "
            f"development build or another release, set {UNTESTED_VARIABLE}=1 and run aici verify"
        )
    return version


def register() -> None:
    """Runs in every vLLM process, of any version, whether or not the plugin is switched on."""
    from vllm.engine.arg_utils import EngineArgs

    # Our lines take vLLM's level and format. Its server turns the root logger down to errors alone.
    logging.getLogger("vllm_aici").parent = logging.getLogger("vllm")
    wrap(EngineArgs, "add_cli_args", _add_cli_args)
    wrap(EngineArgs, "create_engine_config", _create_engine_config)
    try:
        check_vllm_version()
    except RuntimeError:
        return  # only an engine that asks for the plugin is refused
    import vllm.plugins

    from vllm_aici.backends.vllm import hooks

    hooks.install()
    # An entry point for routes would load only if VLLM_PLUGINS named it, and setting that variable
    # switches off every plugin that it omits.
    wrap(vllm.plugins, "load_endpoint_plugins", lambda load, *args: [*load(*args), _Endpoints()])


class _Endpoints:
    """A `vllm.plugins.endpoint_plugins.interface.EndpointPlugin`."""

    name = "aici"
    required_tasks = ("generate",)

    def attach_router(self, app: Any) -> None:
        if (options := (app.state.args.additional_config or {}).get("aici")) is not None:
            from vllm_aici.backends.vllm.api_server.app import attach

            attach(app, Config.parse(options))
        else:
            from vllm_aici.backends.vllm.api_server.switched_off import SwitchedOffMiddleware

            app.add_middleware(SwitchedOffMiddleware)

    async def init_state(self, engine_client: Any, state: Any, args: Any) -> None:
        if hasattr(state, "aici"):
            await state.aici.start(engine_client, state)


def _add_cli_args(add_cli_args: Any, parser: argparse.ArgumentParser, *args: Any) -> Any:
    parser = add_cli_args(parser, *args)
    group = parser.add_argument_group("aici", "Sandboxed controllers (vllm-aici).")
    if "--plugin" not in parser._option_string_actions:
        group.add_argument(
            "--plugin", action="append", choices=["aici"], help="Switch a plugin on."
        )
    add_flags(group, Config, "aici_")
    parse = parser.parse_known_args

    def parse_and_fold(*args: Any, **kwargs: Any) -> tuple[argparse.Namespace, list[str]]:
        namespace, rest = parse(*args, **kwargs)
        _fold_flags(parser, namespace)
        return namespace, rest

    parser.parse_known_args = parse_and_fold  # type: ignore[method-assign]
    return parser


def _fold_flags(parser: argparse.ArgumentParser, args: argparse.Namespace) -> None:
    """Move the flags into `additional_config`, which vLLM hands to every process.

    It cannot wait for `EngineArgs.from_cli_args`: an API process calls that before it has loaded
    any plugin.
    """
    flags = given_flags(args, Config, "aici_")
    additional = args.additional_config or {}
    if "aici" not in (args.plugin or ()) and "aici" not in additional:
        if flags:
            parser.error(f"{flag(next(iter(flags)))} needs --plugin aici")
        return
    address = getattr(args, "uds", None) or getattr(args, "port", None)
    options = {"store": default_store(address), **additional.get("aici", {}), **flags}
    args.additional_config = {**additional, "aici": options}
    if template := getattr(args, "chat_template", None):
        args.additional_config["aici_chat_template"] = template
    if name := getattr(args, "tool_call_parser", None):
        args.additional_config["aici_tool_parser"] = name
    if kwargs := getattr(args, "default_chat_template_kwargs", None):
        args.additional_config["aici_template_kwargs"] = kwargs


def _create_engine_config(create: Any, engine_args: Any, *args: Any, **kwargs: Any) -> Any:
    additional = getattr(engine_args, "additional_config", None)
    if not isinstance(additional, dict) or "aici" not in additional:
        return create(engine_args, *args, **kwargs)
    check_vllm_version()
    Config.parse(additional["aici"])
    from vllm_aici.backends.vllm.setup import AdditionalConfig, tokenizer_spec
    from vllm_aici.backends.vllm.support import check_modes

    vllm_config = create(engine_args, *args, **kwargs)
    vllm_config.additional_config = AdditionalConfig(vllm_config.additional_config)
    check_modes(vllm_config)
    tokenizer_spec(vllm_config)  # refuses an unsupported tokenizer before the weights load
    return vllm_config
