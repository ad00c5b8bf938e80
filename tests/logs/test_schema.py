import json
import re
from collections import defaultdict

import pytest

from llamasrv.logs import log
from tests.logs.schema import EVENTS, FILE, VALIDATOR, faults_in
from tests.support.server import Command

MANUAL = FILE.with_name("logs.md").read_text()
EXAMPLE = json.loads(re.search(r"```json\n(.*)\n", MANUAL)[1])


def test_the_schema_is_one_and_takes_the_manuals_example():
    VALIDATOR.check_schema(VALIDATOR.schema)
    VALIDATOR.validate(EXAMPLE)


def test_a_key_has_one_type_in_all_events():
    types = defaultdict(set)
    for event in EVENTS.values():
        for key in event["properties"].keys() - {"message", "level"}:
            types[key].add(event["properties"][key]["type"])
    assert {key: seen for key, seen in types.items() if len(seen) > 1} == {}


def test_the_source_the_schema_and_the_manual_have_the_same_events():
    """Some are too rare for any test's server to write."""
    source = "".join(file.read_text() for file in FILE.parents[1].glob("llamasrv/**/*.py"))
    assert set(re.findall(r'log\.(?:debug|info|warning|error)\(\s*"(.*?)"', source)) <= EVENTS.keys()
    rows = re.findall(r"^\| (`.*?) \|", MANUAL.partition("## Events")[2].partition("\n## ")[0], re.MULTILINE)
    assert set(re.findall("`(.*?)`", "".join(rows))) - {"message"} == EVENTS.keys()


@pytest.mark.parametrize(
    "change",
    [
        {"message": "requests"},
        {"level": "ERROR"},
        {"status": "200"},
        {"status": 200.0},
        {"status": True},
        {"params": {"a": 1}},
        {"port": 1},
        {"path": ...},
        {"timestamp": ...},
    ],
    ids=str,
)
def test_a_wrong_line_is_refused_even_after_a_right_one(change):
    wrong = {key: value for key, value in (EXAMPLE | change).items() if value is not ...}
    assert faults_in(json.dumps(EXAMPLE)) == []
    assert faults_in(json.dumps(wrong))
    assert not VALIDATOR.is_valid(wrong)


def test_the_suite_sees_a_wrong_line_from_this_process(log_faults):
    log.warning("log lines dropped", n_dropped="many")
    assert "'many' is not of type 'integer'" in log_faults[0]
    log_faults.clear()


def test_the_suite_sees_a_wrong_line_from_a_command(tmp_path, log_faults):
    with Command(tmp_path, program=("-c", f"print({json.dumps(EXAMPLE | {'status': 'fine'})!r})")) as command:
        assert command.exit_status() == 0
    assert "'fine' is not of type 'integer'" in log_faults[0]
    log_faults.clear()
