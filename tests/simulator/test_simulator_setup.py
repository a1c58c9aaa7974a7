"""Finding and building what the simulator needs, without installing it in this process."""

import ctypes
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from rngparity import simulator
from rngparity.simulator import kernel_cache, toolchain

pytestmark = pytest.mark.usefixtures("simulator_available")


def test_asking_imports_no_torch_and_installing_starts_no_cuda():
    script = """
import sys
from rngparity import simulator
assert simulator.unavailable_reason() is None and simulator.take_unmodelled_draws() == []
assert "torch" not in sys.modules and not simulator.is_installed()
simulator.install()
import torch
assert simulator.is_installed() and torch.cuda.device_count() == 1 and not torch.cuda.is_initialized()
"""
    process = subprocess.run([sys.executable, "-W", "error", "-c", script], capture_output=True, text=True)
    assert (process.returncode, process.stderr) == (0, "")


def test_installing_after_torch_is_refused():
    pytest.importorskip("torch")
    with pytest.raises(simulator.SimulatorError, match="before torch is imported"):
        simulator.install()
    assert not simulator.is_installed()


def test_it_imports_nothing_from_the_rest_of_rngparity():
    sources = [path.read_text() for path in Path(simulator.__file__).parent.rglob("*.py")]
    imports = re.findall(r"^\s*(?:from|import) (rngparity.*)", "\n".join(sources), re.MULTILINE)
    assert imports
    assert [line for line in imports if not re.match(r"rngparity(\.| import )simulator\b", line)] == []


def test_another_platform_is_named(monkeypatch):
    monkeypatch.setattr(sys, "platform", "darwin")
    assert "needs Linux, not darwin" in simulator.unavailable_reason()


def test_a_missing_compiler_is_named(monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    assert "'no-such-compiler' is missing: install one" in simulator.unavailable_reason()
    with pytest.raises(simulator.SimulatorError, match="'no-such-compiler' is missing"):
        toolchain.build("fma.c")


@pytest.mark.parametrize(
    ("cuda", "reason"),
    [("None", "needs torch with CUDA support"), ("'11.8'", "does not model this torch's CUDA 11.8")],
)
def test_an_unsuitable_torch_is_named(cuda, reason, tmp_path, monkeypatch):
    (tmp_path / "torch").mkdir()
    (tmp_path / "torch/version.py").write_text(f"cuda: Optional[str] = {cuda}")
    (tmp_path / "torch/__init__.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    assert reason in simulator.unavailable_reason()
    assert "pip install torch" in simulator.unavailable_reason()


@pytest.fixture
def source(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(toolchain, "SOURCES", tmp_path)
    (tmp_path / "answer.c").write_text("int answer = 1;")
    return tmp_path / "answer.c"


def test_a_library_is_built_once_for_each_content(source):
    with ThreadPoolExecutor() as threads:
        (library,) = set(threads.map(toolchain.build, [source.name] * 3))
    assert list(library.parent.iterdir()) == [library]
    inode = library.stat().st_ino
    assert toolchain.build(source.name).stat().st_ino == inode
    source.write_text("int answer = 2;")
    second = toolchain.build(source.name)
    source.with_suffix(".h").write_text("// a header")
    assert len({library, second, toolchain.build(source.name)}) == 3


@pytest.mark.parametrize(
    "damage", [lambda data: b"", lambda data: data[:999], lambda data: data.replace(b"ELF", b"OAK")]
)
def test_a_damaged_library_is_rebuilt(source, damage):
    library = toolchain.build(source.name)
    library.write_bytes(damage(library.read_bytes()))
    assert ctypes.c_int.in_dll(ctypes.CDLL(toolchain.build(source.name)), "answer").value == 1


def test_a_failed_build_shows_the_compilers_words_and_leaves_nothing(source):
    source.write_text("#error planted")
    with pytest.raises(simulator.SimulatorError, match=r"(?s)compiler failed.*planted"):
        toolchain.build(source.name)
    assert list(source.parent.glob("cache/rngparity/simulator/*")) == []


def test_an_unusable_cache_directory_is_named(source):
    (source.parent / "cache").touch()
    with pytest.raises(simulator.SimulatorError, match="XDG_CACHE_HOME"):
        toolchain.build(source.name)


def test_kernels_that_only_number_their_variables_otherwise_share_a_key():
    def key(name, body):
        return kernel_cache.key(f"void nvfuser_{name}(Tensor T4, Tensor T7) {{ {body} }}", "options")

    same = key("pointwise_f0_c1_r0_g0", "T4[i2] = T7[i3];")
    assert key("pointwise_f0_c1_r0_g3", "T4[i9] = T7[i5];") == same
    for body in "T7[i2] = T4[i3];", "T4[i2] = T7[i2];", "T4[i2] = T7[b3];":
        assert key("pointwise_f0_c1_r0_g0", body) != same
    assert kernel_cache.key('asm("mov.f32");') != kernel_cache.key('asm("mov.f64");')


def test_the_kernel_cache_gives_back_only_what_was_stored_whole(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    key, rival = b"ab" + bytes(30), b"ab" + b"c" * 30
    assert kernel_cache.load(key) is None
    kernel_cache.store(key, b"ptx")
    assert (kernel_cache.load(key), kernel_cache.load(rival)) == (b"ptx", None)
    (file,) = (path for path in tmp_path.rglob("*") if path.is_file())
    file.write_bytes(file.read_bytes()[:-2])
    assert kernel_cache.load(key) is None
    monkeypatch.setenv("XDG_CACHE_HOME", str(file))  # no directory can be made there
    kernel_cache.store(key, b"ptx")
    assert kernel_cache.load(key) is None
