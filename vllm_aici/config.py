"""The operator's options and the fixed size limits."""

import hashlib
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta

MIB = 1 << 20
MAX_PROGRAM_BYTES = 4 * MIB  # also an argument, a result and the value of an `ask`
MAX_UPLOAD_BYTES = 128 * MIB
MAX_VARIABLE_BYTES = 16 * MIB  # of one run, names included
MAX_LOG_BYTES = 16 * MIB  # of one run
MAX_TASK_BYTES = MIB // 4  # to or from one run in a shared worker, masks aside
MAX_STACK_ENTRIES = 8


class Config(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Each field is the flag `--aici-FIELD`, and a key of `additional_config["aici"]`."""

    max_forks: Annotated[int, Meta(ge=1, description="Live forks per run.")] = 16
    max_sequences: Annotated[
        int, Meta(ge=0, description="Sandboxes before new runs queue; 0 is 4 x max_num_seqs.")
    ] = 0
    max_waiting: Annotated[
        int,
        Meta(ge=0, description="Sandboxes of runs that wait in `ask`; 0 is max_sequences / 2."),
    ] = 0
    spare_sandboxes: Annotated[
        int, Meta(ge=0, description="Sandboxes started in advance, for a burst of runs.")
    ] = 64
    shared_workers: Annotated[
        int,
        Meta(
            ge=0,
            le=256,
            description="Sandboxes that built-ins and grammars share; 0 gives each run its own.",
        ),
    ] = 2
    memory_mb: Annotated[
        int, Meta(ge=1, description="Memory per sequence, above the runtime's own.")
    ] = 256
    total_memory_mb: Annotated[
        int, Meta(ge=0, description="Memory of all sandboxes; 0 is a quarter of the machine's.")
    ] = 0
    init_timeout_ms: Annotated[
        int, Meta(ge=1, description="Time for a controller to give its first answer.")
    ] = 5000
    step_timeout_ms: Annotated[
        int, Meta(ge=0, description="The longest that a batch waits for a controller.")
    ] = 25
    step_cpu_ms: Annotated[int, Meta(ge=1, description="CPU time per answer.")] = 2000
    no_guessing: Annotated[
        bool, Meta(description="Compute only what controllers have asked for: no draft or guess.")
    ] = False
    logits_memory_mb: Annotated[
        int, Meta(ge=1, description="Device memory for one step's logit programs; more rows wait.")
    ] = 512
    max_fuel: Annotated[
        int, Meta(ge=0, description="Highest usage.cost of a run; 0 is 32 x the context length.")
    ] = 0
    max_recomputed: Annotated[
        int, Meta(ge=0, description="Positions that a run's edits may compute again; 0 is any.")
    ] = 0
    ask_timeout_s: Annotated[
        float, Meta(gt=0, le=1e6, description="How long `ask` waits for the client.")
    ] = 300.0
    store: Annotated[
        str, Meta(description="Folder for modules and tags; by default one for each port.")
    ] = ""
    store_quota_mb: Annotated[int, Meta(ge=1, description="Disk for untagged uploads.")] = 1024
    controllers: Annotated[
        str, Meta(description="A folder whose files are installed and tagged at start.")
    ] = ""
    stackable_controllers: Annotated[
        bool, Meta(description="Let clients stack their own code with those files, and read them.")
    ] = False
    presets: Annotated[
        str, Meta(description="A JSON file of named stacks, which are served as models.")
    ] = ""
    default_preset: Annotated[str, Meta(description="The preset of requests that name none.")] = ""
    allow_import: Annotated[
        str, Meta(description="More packages that controllers may import, as in numpy,scipy.")
    ] = ""
    # Holds `key_digest(key)`, because vLLM logs its arguments and its configuration.
    admin_key: Annotated[str, Meta(description="The key that tagging requires.")] = ""
    tagged_only: Annotated[
        bool, Meta(description="Without the admin key, run only tagged controllers.")
    ] = False
    unsafe_no_sandbox: Annotated[
        bool, Meta(description="Start even where controllers cannot be jailed.")
    ] = False

    @classmethod
    def parse(cls, options: Mapping[str, Any]) -> "Config":
        try:
            config = msgspec.convert(options, cls)
        except msgspec.ValidationError as error:
            raise ValueError(f"invalid aici option: {error}") from None
        if not re.fullmatch(r"([0-9a-f]{64})?", config.admin_key):
            raise ValueError(
                "invalid aici option: admin_key takes the key's SHA-256 in lower-case hex, since "
                f"vLLM logs its configuration. {flag('admin_key')} takes the key itself"
            )
        return config

    @property
    def allowed_imports(self) -> tuple[str, ...]:
        return tuple(self.allow_import.replace(",", " ").split())

    @property
    def logits_memory_bytes(self) -> int:
        return self.logits_memory_mb * MIB

    def sized_for(self, max_num_seqs: int, max_model_len: int) -> "Config":
        """Fill in the defaults that depend on the engine."""
        max_sequences = self.max_sequences or 4 * max_num_seqs
        return msgspec.structs.replace(
            self,
            max_sequences=max_sequences,
            max_waiting=self.max_waiting or max(max_sequences // 2, self.max_forks),
            max_fuel=self.max_fuel or 32 * max_model_len,
        )


def flag(field: str) -> str:
    return "--aici-" + field.replace("_", "-")


def data_folder() -> Path:
    data = os.environ.get("XDG_DATA_HOME") or os.path.expanduser("~/.local/share")
    return Path(data, "vllm-aici")


def default_store(address: int | str | None = None) -> str:
    """The store of the server at this port or socket file. Offline it is that of port 8000."""
    if isinstance(address, str):
        name = f"socket-{key_digest(os.path.abspath(address))[:12]}"
    else:
        name = f"port-{8000 if address is None else address}"
    return str(data_folder() / "servers" / name)


def key_digest(key: str) -> str:
    return hashlib.sha256(key.encode(errors="surrogateescape")).hexdigest()
