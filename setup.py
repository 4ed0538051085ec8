"""The package's metadata is in pyproject.toml; this file lays out its packages."""

from setuptools import find_packages, setup

# controllers/ stays at the top of the tree, where readers look for examples, and
# is installed inside the package, where the registry finds it.
setup(
    packages=[
        *find_packages(include=["vllm_aici*", "pyaici*", "aici_bench*"]),
        "vllm_aici.controllers",
    ],
    package_dir={"vllm_aici.controllers": "controllers"},
    package_data={
        "": [
            "py.typed",
            "**/*.js",
            "**/*.ts",
            "**/*.json",
            "**/*.html",
            "**/*.css",
            "**/*.lark",
            "**/*.y",
        ]
    },
)
