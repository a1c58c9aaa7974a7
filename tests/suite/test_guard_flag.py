import json
import re

import pytest

from rngparity.pytest_plugin.guarding import seed_for

TESTS = """
    import json, os, random, unittest
    from pathlib import Path
    import numpy, pytest, torch

    def numbers():
        return [torch.rand(1).item(), random.random(), numpy.random.rand()]

    def note(name, *values):
        Path(os.environ["NOTES"], name).write_text(json.dumps(values))

    AT_IMPORT = numbers()

    @pytest.fixture(scope="session")
    def shared():
        return numbers()

    @pytest.fixture
    def own_seed():
        torch.manual_seed(5)

    @pytest.mark.xdist_group("together")
    @pytest.mark.parametrize("name", ["a", "b", "c@d"])
    def test_draws(name, shared):
        note(name, numbers(), shared, AT_IMPORT)

    def test_seeds_itself(own_seed):
        assert torch.initial_seed() == 5

    class Old(unittest.TestCase):
        @classmethod
        def setUpClass(cls):
            cls.data = numbers()

        def test_old(self):
            note("old", numbers(), self.data)
"""


def test_numbers_depend_on_seed_and_id_alone(project, monkeypatch):
    def notes(folder, arguments):
        (project.folder / folder).mkdir()
        monkeypatch.setenv("NOTES", folder)
        project.run(f"pytest --rngparity-guard {arguments}").expect(0)
        return {file.name: json.loads(file.read_text()) for file in (project.folder / folder).iterdir()}

    project.write("deep/test_user.py", TESTS)
    whole = notes("whole", "")
    assert len({number for test in whole.values() for number in test[0]}) == 4 * 3
    assert whole["a"][0] not in whole["a"][1:]

    backwards = "deep/test_user.py::Old 'deep/test_user.py::test_draws[c@d]' --rootdir=deep"
    assert notes("backwards", backwards) == {name: whole[name] for name in ("old", "c@d")}
    assert notes("spread", "-n 2 --dist loadgroup") == whole


@pytest.mark.rest
def test_a_failure_prints_a_command_that_repeats_it(project):
    project.write(
        "test_user.py",
        """
        import pytest, torch

        def test_fine():
            torch.rand(3)

        @pytest.mark.parametrize("name", ["it's $HOME"])
        def test_unlucky(name):
            pytest.fail(f"drew {torch.rand(1).item()} from {torch.initial_seed()}.")
        """,
    )
    first = project.run("pytest --rngparity-guard --rngparity-seed=random -n 1").expect(
        1, "1 failed, 1 passed"
    )
    drew, seed = re.search(r"drew [\d.e-]+ from (\d+)\.", first.output).group(0, 1)
    command = first.line("pytest --rngparity-guard --rngparity-seed=")
    assert command.endswith(f"# guard(seed={seed})")
    project.run(command).expect(1, drew, "1 failed in")


@pytest.mark.parametrize("other", ["test_a.py::test_y", "test_b.py::test_x", "test_a.py::test_x[1@2]"])
def test_each_id_and_run_has_a_seed_of_its_own(other):
    assert len({seed_for(0, "test_a.py::test_x"), seed_for(0, other), seed_for(1, other)}) == 3


def test_without_a_flag_the_plugin_changes_nothing(project):
    project.write(
        "test_user.py",
        """
        import random, sys

        random.seed(3)
        EXPECTED = random.Random(3)

        def test_first(pytestconfig):
            assert pytestconfig.pluginmanager.has_plugin("rngparity")
            assert random.random() == EXPECTED.random()
            assert not [hook for hook in sys.meta_path if "rngparity" in type(hook).__module__]

        def test_second():
            assert random.random() == EXPECTED.random()
        """,
    )
    project.write(
        "conftest.py",
        """
        import sys

        def pytest_unconfigure():
            print("imported:", sorted({"torch", "numpy"} & set(sys.modules)))
        """,
    )
    run = project.run("pytest -k 'not rngparity'").expect(0, "2 passed", "imported: []")
    assert "rngparity:" not in run.output
