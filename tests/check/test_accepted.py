"""A team's list of accepted findings: only new ones count."""

import json

import broken_executors as broken
import pytest
import torch

import rngparity
from rngparity.report.accepted import add_accepted

ENTRY = '[[accepted]]\nexecutor = "rewinding"\nproperty = "fresh"\ncause = "frozen"\n'
CRASH = '[[accepted]]\nexecutor = "refusing"\nproperty = "any"\ncause = "crashed"\nmessage = "no such op"\n'


def noisy(x):
    return x * torch.rand_like(x)


def refuse(fn):
    raise NotImplementedError("no such op")


def check(*executors):
    return rngparity.check(
        noisy, torch.ones(8, 12), executors=executors, properties=["fresh", "eager"], try_mends=False
    )


@pytest.fixture(scope="module")
def report():
    return check(broken.rewinding)


@pytest.fixture
def saved(tmp_path):
    def save(text, encoding="utf-8"):
        (tmp_path / "accepted.toml").write_bytes(text.encode(encoding))
        return tmp_path / "accepted.toml"

    return save


def test_an_accepted_finding_is_still_shown_but_does_not_count(report, saved):
    accepting = report.accepting(saved(ENTRY + 'reason = "one mask a step will do"'))
    assert (report.ok, accepting.ok) == (False, True)
    assert (accepting.findings, accepting.new_findings) == (report.findings, [])
    assert accepting.status("rewinding", "fresh") == "fail"
    assert "fail, accepted" in str(accepting)
    assert "one mask a step will do" in str(accepting)
    assert json.loads(accepting.to_json())["findings"][0]["accepted"]


@pytest.mark.parametrize(
    ("text", "ok"),
    [
        ("", False),
        (ENTRY + 'program = "noisy"\nop = "rand_like"\nmessage = "repeat"', True),
        (ENTRY + 'program = "other"', False),
        (ENTRY + 'op = "dropout"', False),
        (ENTRY + 'message = "something else"', False),
        (ENTRY.replace("frozen", "dropped"), False),
        (ENTRY.replace("fresh", "replay"), False),
        (ENTRY.replace("rewinding", "inductor"), False),
        ("\ufeff" + ENTRY.replace("\n", "\r\n"), True),
    ],
)
def test_every_key_must_match(report, saved, text, ok):
    assert report.accepting(saved(text)).ok is ok


def test_assert_parity_takes_the_file(saved):
    options = {"executors": [broken.rewinding], "properties": ["fresh", "eager"]}
    assert rngparity.assert_parity(noisy, torch.ones(8, 12), accepted=saved(ENTRY), **options).findings
    with pytest.raises(rngparity.ParityError):
        rngparity.assert_parity(noisy, torch.ones(8, 12), accepted=saved(""), **options)


def test_an_accepted_finding_hides_no_other(saved):
    report = check(broken.rewinding, broken.shifted).accepting(saved(ENTRY))
    assert [finding.executor for finding in report.new_findings] == ["shifted"]
    assert not report.ok


def test_a_crash_is_accepted_by_its_message_and_checks_nothing(saved):
    refusing = rngparity.Executor("refusing", refuse)
    assert check(refusing, broken.honest).accepting(saved(CRASH)).ok
    assert not check(refusing, broken.honest).accepting(saved(CRASH.replace("such", "other"))).ok
    assert not check(refusing).accepting(saved(CRASH)).ok


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (ENTRY.replace("[[accepted]]", "[accepted]"), "each begin with"),
        (ENTRY.replace("[[accepted]]", "[[accept]]"), "each begin with"),
        (ENTRY.replace('cause = "frozen"\n', ""), "entry 1: cause must be given"),
        (ENTRY + ENTRY + 'progam = "f"', "entry 2: there is no key 'progam'"),
        (ENTRY + "program = 3", "as a string"),
        (ENTRY.replace("frozen", "Frozen"), "no cause 'Frozen'"),
        (ENTRY.replace("fresh", "any"), "no property 'any'"),
        (ENTRY.replace("frozen", "unknown"), "needs a message"),
        (ENTRY.replace('"', "\u201c"), "is not TOML.*line 2"),
    ],
)
def test_a_mistake_is_named(report, saved, text, words):
    with pytest.raises(rngparity.UsageError, match=words):
        report.accepting(saved(text))


def test_a_file_that_is_missing_or_not_utf8(report, saved, tmp_path):
    with pytest.raises(rngparity.UsageError, match="not TOML in UTF-8"):
        report.accepting(saved(ENTRY, "utf-16"))
    with pytest.raises(rngparity.UsageError, match="cannot read"):
        report.accepting(tmp_path / "missing.toml")


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (
            ENTRY.replace("rewinding", "rewindng"),
            "the near miss has the executor 'rewinding', not 'rewindng'",
        ),
        (ENTRY.replace("frozen", "merged"), "the near miss has the cause 'frozen', not 'merged'"),
        (ENTRY + 'op = "dropout"', "the near miss has draws of rand_like, not of dropout"),
        (ENTRY + 'message = "else"', "without 'else'"),
        (CRASH.replace("refusing", "rewinding"), "entry 1 (rewinding, any, crashed) matches nothing"),
        (CRASH, "accepted entries for other programs, executors or properties: 1"),
    ],
)
def test_an_entry_that_matches_nothing_is_named(report, saved, text, said):
    assert said in str(report.accepting(saved(text)))
    assert "matches nothing" not in str(report.accepting(saved(ENTRY)))


@pytest.mark.parametrize(
    "text",
    [
        "accepted = []  # kept",
        'accepted = [{executor = "other", property = "eager", cause = "dropped"}]  # kept',
        "\ufeff# kept\r\n" + ENTRY.replace("rewinding", "other").replace("\n", "\r\n").rstrip(),
        "# kept",
    ],
    ids=["empty", "inline", "from Windows", "only a comment"],
)
def test_adding_to_a_list_keeps_what_it_holds(report, saved, text):
    path = saved(text)
    before = report.accepting(path).accepted
    add_accepted(path, report.program, report.findings)
    after = report.accepting(path)
    assert after.ok and after.accepted[:-1] == before
    assert "# kept" in path.read_text(encoding="utf-8")
    assert (b"\r\n" in path.read_bytes()) is ("\r\n" in text)
