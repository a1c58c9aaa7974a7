"""The private names that we use are those that are declared, and upstream still has them."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from source_scan import Source, declared, gone, package_of, patches_in, sources, undeclared_in, users_of

from rngparity import simulator
from rngparity.compat.names import NAMES, OBJECT_ATTRIBUTES, TESTED_ON

DECLARED = declared(NAMES) + declared(OBJECT_ATTRIBUTES)
NEED_A_GPU = [name for name in DECLARED if "nvfuser" in name]
ASSIGNMENTS = {
    "generators/cuda.py": ["torch.cuda._lazy_seed_tracker"],  # generator state, under torch's own lock
    "fuzzing/jobs.py": ["torch._inductor.config.compile_threads"],  # a setting of our own worker process
    "cli/record.py": ["sys.argv"],  # the process becomes the script's, for good
}


def assert_none(lines):
    if lines:
        pytest.fail("\n".join(lines), pytrace=False)


@pytest.mark.parametrize(
    "package", ["torch", "numpy", "python", pytest.param("thunder", marks=pytest.mark.needs("thunder"))]
)
def test_upstream_still_has_each_name(package):
    assert_none(gone(name for name in DECLARED if package_of(name) == package and name not in NEED_A_GPU))


@pytest.mark.needs("nvfuser")
def test_nvfuser_still_has_each_name():
    device = [] if torch.cuda.is_available() else ["-m", simulator.__name__]
    run = subprocess.run(
        [sys.executable, *device, Path(__file__)], capture_output=True, text=True, timeout=600
    )
    assert run.returncode == 0, run.stderr


def test_each_private_name_is_declared():
    assert_none(
        [
            f"{source.name} uses {name}, which is private: declare it in rngparity/compat/names.py"
            for source in sources()
            for name in undeclared_in(source)
        ]
    )


def test_each_declared_name_is_used_and_has_tested_versions():
    assert_none([f"nothing uses {name}" for name in DECLARED if not users_of(name)])
    assert set(map(package_of, DECLARED)) == set(TESTED_ON)


def test_upstream_is_patched_through_compat_only():
    assert_none(
        [
            f"{source.name} patches {target}: use rngparity.compat.patches"
            for source in sources()
            for target in patches_in(source)
            if target not in ASSIGNMENTS.get(source.name, ())
        ]
    )


def test_a_name_that_has_moved_is_reported_with_its_users_and_versions(monkeypatch):
    monkeypatch.delattr(torch._C, "_get_sdp_priority_order")
    assert gone(["torch._C._get_sdp_priority_order", "torch._C._has_storage"]) == [
        "torch._C._get_sdp_priority_order is gone. It is used by workers/settings.py, "
        "and was tested on torch 2.10 and 2.16."
    ]


def test_an_attribute_that_is_no_longer_set_is_reported(monkeypatch):
    monkeypatch.setitem(OBJECT_ATTRIBUTES, "torch._ops", "_schema _orig_mod")
    (line,) = gone(["torch._ops._schema", "torch._ops._orig_mod"])
    assert (
        line.startswith("torch._ops._orig_mod is gone. It is used by") and "pytest_plugin/spying.py" in line
    )


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("import torch\ntorch._C._novel()", ["torch._C._novel"]),
        ("import torch as t\nt._dynamo.reset()", ["torch._dynamo.reset"]),
        ("import torch._novel", ["torch._novel"]),
        ("from torch._dynamo import pgo as p\np.get_code_state()", ["torch._dynamo.pgo.get_code_state"]),
        ("def f():\n    from thunder.core.prims import novel", ["thunder.core.prims.novel"]),
        ("from torch._ops import OpOverload\nOpOverload._novel", ["torch._ops.OpOverload._novel"]),
        ("import_module('torch._export.utils')", ["torch._export.utils"]),
        ("tensor._base", ["_base"]),
        ("self.tensor._base", ["_base"]),
        ("getattr(module, '_modules', None)", ["_modules"]),
        ("vars(module)['_modules']", ["_modules"]),
        ("import torch\ntorch._C._has_storage(x), x._version, self._own, row._asdict(), x.__name__", []),
        ("from torch.utils._pytree import tree_map", []),
    ],
)
def test_the_scan_finds_undeclared_names(text, expected):
    assert undeclared_in(Source("new.py", text)) == expected


@pytest.mark.parametrize(
    "text",
    ["import torch\ntorch.rand = f", "import torch\nsetattr(torch, 'rand', f)", "from unittest import mock"],
)
def test_the_scan_finds_patches(text):
    assert patches_in(Source("new.py", text))


if __name__ == "__main__":
    sys.exit("\n".join(gone(NEED_A_GPU)) or 0)
