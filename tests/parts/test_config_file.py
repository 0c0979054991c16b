"""The file of --config: its flags, its errors and its schema."""

import json
import re
from dataclasses import replace

import jsonschema_rs
import pytest
import yaml

from hostengine.core.site import Expected
from hostengine.options import BadOptions, engine, file_flags, parse
from tests.harness import PROJECT
from tools.reference import schema

EXAMPLE = PROJECT / "deploy/hostengine.yaml"
SECRET = "https://127.0.0.1/hooks/s3cret"
HOT = "conditions: {xid: true}"
ON_CHECKS = "conditions: {thresholds: [{field: DCGM_FI_DEV_CHECK_STATUS, above: 1}]}"
CHECKS = "groups: [{name: a, entities: ['check:*']}]\n"


@pytest.fixture
def file(tmp_path):
    return tmp_path / "node.yaml"


@pytest.fixture
def read(file):
    def parse_text(text, *flags):
        file.write_text(text)
        return parse(["--config", str(file), *flags])

    return parse_text


@pytest.fixture(scope="module")
def validator():
    published = json.loads(schema.text())
    jsonschema_rs.meta.validate(published)
    return jsonschema_rs.validator_for(published)


def test_flags_of_every_sort_are_read_as_on_the_command_line(read, validator):
    text = """
    flags:
      listen: 127.0.0.1:6000
      no_socket: true
      driver_root: [/a, /b]
      watch_health: no
      expect_gpus: 8
      unsafe_no_tls: false
      collect_interval: 500
      kubernetes: true
      nvidia_resource_names: ["a,b", c]
    """
    flags = "--listen 127.0.0.1:6000 --no-socket --driver-root /a --driver-root /b --no-watch-health --expect-gpus 8"
    typed = parse([*flags.split(), "-c", "500", "-k", "--nvidia-resource-names", "a,b,c"])
    assert replace(read(text), config=typed.config, config_path=None) == typed
    validator.validate(yaml.safe_load(text))


def test_a_new_flag_needs_no_second_entry(read, monkeypatch):
    parser = engine._parser()
    parser.add_argument("--new-thing", type=int, default=1)
    monkeypatch.setattr(engine, "_parser", lambda: parser)
    assert read("flags: {new_thing: 7}").config.flags["new_thing"].value == 7
    assert "new_thing" in file_flags.json_schema(parser)["properties"]


def test_a_flag_wins_also_where_it_gives_the_default(read):
    text = "flags: {watch_health: false, expect_gpus: 8, driver_root: [/a], no_socket: true}"
    options = read(text, "--watch-health", "--expect-gpus=0", "--driver-root", "/b", "--socket", "/s")
    assert (options.watch_health, options.expect_gpus, str(options.socket)) == (True, 0, "/s")
    assert [str(root) for root in options.driver_roots] == ["/b"]
    assert options.config.flags == {}
    assert set(options.config.overridden) == {f"flags.{key}" for key in yaml.safe_load(text)["flags"]}
    assert read(text).config.notices == []
    assert read("expect: {gpu: {count: 8}}", "--expect-gpus=4").config.overridden == ("expect.gpu.count",)


def test_the_file_stands_between_the_variables_and_dcgm_exporters_file(read, tmp_path, monkeypatch):
    theirs = tmp_path / "exporter.yaml"
    theirs.write_text("version: 1\ncollection: {interval: 4s}\n")
    assert read(f"flags: {{config_file: {theirs}}}").export.interval_s == 4
    text = f"flags: {{config_file: {theirs}, collect_interval: 3000}}"
    assert read(text).export.interval_s == 3
    monkeypatch.setenv("DCGM_EXPORTER_INTERVAL", "2000")
    assert read(text).export.interval_s == 2
    assert read(text, "-c1000").export.interval_s == 1


def test_a_version_stays_text_and_a_bus_id_takes_any_spelling(read):
    text = "expect: {gpu: {count: 2, driver_version: 570.10, named: {'0000:1a:00.0': {pcie_width: 8}}}}"
    expected = Expected(2, {"driver_version": ("570.10",)}, {"00000000:1A:00.0": {"pcie_width": 8}})
    assert read(text).config.expected == {"gpu": expected}


WRONG_SHAPES = [
    ("settings:\n  - gpus: all\n    power_limit: 400", 3, "did you mean power_limit_w?"),
    ("settings:\n  - gpus: all\n    power_limit_w: 400W", 3, "without a unit"),
    ("settings:\n  - gpus: all\n    locked_clocks_mhz: [900]", 3, "needs 2 entries"),
    ("settings:\n  - gpus: all\n    on_drift: fix", 3, "must be 'report' or 'undo'"),
    ("settings:\n  - gpus: []", 2, "cannot be empty"),
    ("expects: {}", 1, "did you mean expect?"),
    ("listen: 1", 1, "put it under `flags`"),
    ("version: 1", 1, "goes with --config-file"),
    ("flags:\n  state-dir: /x", 2, "did you mean state_dir?"),
    ("flags:\n  config: /x", 2, "'config' is not supported"),
    ("flags:\n  debug: perhaps", 2, "not true or false"),
    ("flags:\n  state_dir:", 2, "has no value"),
    ("flags:\n  listen: [1, 2]", 2, "must be a single value"),
    ("expect:\n  gpus: {count: 8}", 2, "did you mean gpu?"),
    ("expect:\n  gpu:\n    count: -1", 3, "must be at least 0"),
    ("expect:\n  gpu:\n    pcie_width: x16", 3, "must be a number"),
    ("expect:\n  gpu:\n    model: []", 3, "cannot be empty"),
    ("thresholds:\n  retired_pages:\n    page: 3", 3, "did you mean pages?"),
    ("thresholds:\n  retired_pages:\n    pages: 0", 3, "must be more than 0"),
    ("ignore:\n  - rule: gpu_hot\n    entities: []", 3, "cannot be empty"),
    ("groups:\n  - name: a", 2, "entities is missing"),
    ("watches:\n  - fields: [150]\n    interval_s: 0\n    max_age_s: 1", 3, "must be at least 0.01"),
    ("policies:\n  - conditions:\n      xids: true", 3, "xids is not a known key"),
    (f"policies:\n  - {HOT}\n    actions:\n      - {SECRET}", 4, "must be keys with their values"),
    (f"policies:\n  - {HOT}\n    actions:\n      - {{type: webhook, '{SECRET}'}}", 4, "has an unknown key"),
    (f"policies:\n  - {HOT}\n    actions: [{{type: webhook, url:localhost/s3cret}}]", 3, "space after each colon"),
    (f"policies:\n  - {HOT}\n    actions: [{{type: webhook, localhost/s3cret}}]", 3, "has an unknown key"),
    (f"policies:\n  - {{{HOT}, url:localhost/s3cret}}", 2, "is not supported"),
    (f"policies:\n  - {HOT}\n    actions:\n      - type: {SECRET}", 4, "must be 'webhook', 'notify', 'program'"),
    (f"policies:\n  - {HOT}\n    actions:\n      - type: slack://T1/B1/s3cret", 4, "must be 'webhook'"),
]
WRONG_MEANINGS = [
    ("settings: [{power_limit_w: 400}]", 1, "write `gpus: all`"),
    ("settings: [{gpus: all, on_drift: undo}]", 1, "needs at least one of"),
    ("settings: [{gpus: ['0'], power_limit_w: 400}]", 1, "can change at a boot"),
    ("settings: [{gpus: [all, '1a:00.0'], power_limit_w: 400}]", 1, "not both"),
    ("settings: [{gpus: MIG-5fd4f087-86f3-4b1c-9d0e-0a1b2c3d4e5f, ecc_mode: on}]", 1, "name its GPU"),
    ("settings: [{model: 'A100*', power_limit_w: 400}]", 1, "no pattern"),
    ("settings: [{gpus: all, locked_clocks_mhz: [900, 600]}]", 1, "lowest clock first"),
    ("ignore: [{rule: 'setting_drift:power'}]", 1, "power_limit_w"),
    ("# Nothing.", 1, "is empty"),
    *((f"{key}:", 1, "write {}") for key in ("flags", "expect", "thresholds")),
    *((f"{key}: ''", 1, "write []") for key in ("ignore", "groups", "watches", "health_watches", "policies")),
    ("expect:\n  port:\n    named:\n      mlx5_0/1:", 4, "write {}"),
    ("expect:\n  port:\n    named:\n      mlx5_0: {}", 4, "such as mlx5_0/1"),
    ("groups: [{name: a, entities: ['port:mlx5_0']}]", 1, "such as mlx5_0/1"),
    ("groups: [{name: a, entities: ['pci:1a']}]", 1, "a PCI address"),
    ("groups: [{name: a, entities: ['cpu:cpu0']}]", 1, "a socket's number"),
    ("groups: [{name: a, entities: ['check:/etc/disk']}]", 1, "without the folder"),
    ("ignore: [{rule: 'gpu_hot:foo'}]", 1, "write gpu_hot alone"),
    ("ignore: [{rule: 'too_few:gpus'}]", 1, "cannot follow too_few"),
    ("ignore: [{rule: 'unexpected:rate'}]", 1, "rate_gbps"),
    ("ignore: [{rule: 'sxid:fatal'}]", 1, "give a code"),
    ("ignore: [{rule: 'slot_empty:3'}]", 1, "must be a bus id"),
    ("ignore: [{rule: too_few, entities: [0]}]", 1, "leave out `entities`"),
    ("ignore: [{rule: port_down, entities: [0]}]", 1, "only a port can"),
    ("ignore: [{rule: gpu_hot, entities: [0/1]}]", 1, "only a gpu can"),
    (f"policies:\n  - {ON_CHECKS}", 2, 'put {name: NAME, entities: ["check:*"]} under `groups`'),
    (f"{CHECKS}policies:\n  - {{group: a, {HOT}}}", 3, "xid needs a gpu"),
    (f"{CHECKS}watches:\n  - {{group: a, fields: [150], interval_s: 1, max_age_s: 1}}", 3, "has only check"),
    ("flags: {}\nflags: {}", 2, "is given twice"),
    ("flags:\n  expect_gpus: 2000", 2, "from 0 to 1024"),
    ("flags:\n  socket: /s\n  no_socket: true", 3, "together with socket"),
    ("flags:\n  debug: true\n  tls_cert: /x", 3, "go together"),
    ("flags:\n  listen: 0.0.0.0:5555", 2, "in the clear"),
    ("expect:\n  gpu:\n    count:", 3, "has no value"),
    ("expect:\n  gpu:\n    pcie_width: nan", 3, "must be a number"),
    ("expect:\n  gpu:\n    named:\n      first: {}", 4, "must be a bus id"),
    ("ignore:\n  - rule: gpu_hott", 2, "did you mean gpu_hot?"),
    ("ignore:\n  - rule: part_failed", 2, "not a rule that can be ignored"),
    ("ignore:\n  - rule: gpu_hot\n    entities:", 3, "has no value"),
    ("groups:\n  - name: a\n    entities:\n      - 0\n      - prot:a", 5, "does not name an entity"),
    ("groups:\n  - name: a\n    entities: ['{0-7}']", 3, "does not name an entity"),
    ("groups:\n  - {name: a, entities: [0]}\n  - {name: a, entities: [1]}", 3, "already a group 'a'"),
    ("watches:\n  - {fields: [DCGM_FI_DEV_GPU_TMP], interval_s: 1, max_age_s: 1}", 2, "did you mean"),
    ("health_watches:\n  - systems: [memmory]", 2, "is not a system"),
    (f"policies:\n  - {HOT}\n    group: b", 3, "one of this file's `groups`"),
    (f"policies:\n  - {HOT}\n  - {HOT}", 3, "can have only one"),
    ("policies:\n  - conditions: {incidents: [{rule: gpu_hott}]}", 2, "did you mean gpu_hot"),
    ("policies:\n  - conditions: {health: fatal}", 2, "must be 'warning' or 'failure'"),
    ("policies:\n  - conditions: {}", 2, "needs a condition"),
    (f"policies:\n  - {HOT}\n    actions: [{{type: webhook, url: 'ftp://s3cret'}}]", 2, "give an http://"),
    (f"policies:\n  - {HOT}\n    actions: [{{type: webhook, url: 'slack://s3cret'}}]", 2, "use the action notify"),
    (f"policies:\n  - {HOT}\n    actions: [{{type: notify, url: 'file://s3cret'}}]", 2, "ntfys://HOST/TOPIC or"),
    (f"policies:\n  - {HOT}\n    actions: [{{type: program, name: /s3cret}}]", 2, "give no path"),
    (f"policies:\n  - {HOT}\n    actions: [{{url: '{SECRET}}}]", 3, "quoted scalar"),
]


@pytest.mark.parametrize(("text", "line", "cause"), WRONG_SHAPES + WRONG_MEANINGS)
def test_an_error_names_the_file_the_line_and_the_cause_and_no_secret(read, file, capsys, text, line, cause):
    with pytest.raises(SystemExit, match="2"):
        read(text)
    error = capsys.readouterr().err
    assert f"{file}:{line}:" in error
    assert cause in error
    assert "s3cret" not in error


@pytest.mark.parametrize("text", [case[0] for case in WRONG_SHAPES])
def test_the_schema_refuses_a_wrong_shape_too(validator, text):
    assert not validator.is_valid(yaml.safe_load(text))


def test_the_example_passes_the_engine_and_the_schema(read, validator):
    assert read(EXAMPLE.read_text()).config.declarations.groups == {"first-half": ("0", "1", "2", "3")}
    validator.validate(yaml.safe_load(EXAMPLE.read_text()))


@pytest.mark.parametrize("text", re.findall(r"```yaml\n(.*?)```", (PROJECT / "docs/config-file.md").read_text(), re.S))
def test_the_manuals_examples_pass_both(read, validator, text):
    read(text)
    validator.validate(yaml.safe_load(text))


@pytest.mark.parametrize("rule", ["xid_63", "sxid", "sxid:20034", "port_down", "too_few:port", "no_pcie_data"])
def test_incidents_of_every_source_can_be_ignored(read, rule):
    assert read(f"ignore: [{{rule: '{rule}'}}]").config.ignored[0].rule == rule


@pytest.mark.parametrize(
    ("written", "rule"),
    [
        ("slot_empty:0000:1a:00.0", "slot_empty:00000000:1A:00.0"),
        ("expected_absent:check:dísk", "expected_absent:check:d%C3%ADsk"),
        ("sxid:nvswitch:0A:00.0:20034", "sxid:nvswitch:0000:0a:00.0:20034"),
    ],
)
def test_an_ignored_rules_subject_takes_any_spelling(read, written, rule):
    assert read(f"ignore: [{{rule: '{written}'}}]").config.ignored[0].rule == rule


@pytest.mark.parametrize(
    "text",
    [
        "{flags: {}, expect: {}, policies: []}",
        "policies: [{conditions: {health: failure, incidents: [{system: nvlink}], xid_numbers: [63]}}]",
        f"{CHECKS}policies: [{{group: a, {ON_CHECKS}}}]",
        f"groups: [{{name: a, entities: [0/1, 'nvswitch:0', 'port:mlx5_0/1']}}]\npolicies: [{{group: a, {HOT}}}]",
        "watches: [{fields: [DCGM_FI_DEV_CHECK_STATUS], interval_s: 1, max_age_s: 1}]",
        "ignore: [{rule: missing, entities: ['memory:mc0']}, {rule: 'unexpected:model', entities: [0, 'cpu:1']}]",
    ],
)
def test_what_can_match_is_taken(read, text):
    read(text)


def test_reading_again_raises_and_does_not_exit(read, file):
    options = read("flags: {expect_gpus: 1}", "--debug")
    file.write_text("flags: {expect_gpus: 2, debug: false}")
    assert (options.read_again().expect_gpus, options.read_again().debug) == (2, True)
    file.unlink()
    with pytest.raises(BadOptions, match="cannot read"):
        options.read_again()


def test_an_empty_name_is_not_taken_for_no_file(capsys):
    with pytest.raises(SystemExit):
        parse(["--config", ""])
    assert "needs the name of a file" in capsys.readouterr().err
