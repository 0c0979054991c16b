"""A report of nvidia-smi, read back by the driver process's reader through the real pynvml."""

import pynvml
import pytest

from hostengine.core.fields import FIELDS, PUBLIC_FIELDS, Kind, Missing
from hostengine.core.records import LAYOUT, LINKS, PROCESSES
from hostengine.driver.device import Device, GpuLost
from hostengine.driver.reader import Reader
from hostengine.options import parse
from hostengine.sim.machine import Machine, prepare
from hostengine.sim.nvml.library import Library
from hostengine.sim.recording import MAX_BYTES, load
from tests.harness import POWER, POWER_LIMIT, TEMP
from tests.reports import EVENT, UUID, gpu, report

SOUND = report(gpu())
ERRORS = "ecc_errors/volatile"


@pytest.fixture
def replay(tmp_path, monkeypatch):
    def start(text):
        (tmp_path / "node.xml").write_text(text)
        machine = Machine(prepare(tmp_path, str(tmp_path / "node.xml"))[1])
        monkeypatch.setattr(pynvml, "nvmlLib", Library(machine.root))
        monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer_cache", {})
        monkeypatch.setattr(Device, "answering", {})
        monkeypatch.setattr("hostengine.driver.host.root", str(machine.root))
        pynvml.nvmlInitWithFlags(0)
        return machine

    return start


def read(*fields, bus_id="00000000:3B:00.0"):
    device = Device(bus_id)
    device.open()
    reader = Reader(device)
    reader.select([FIELDS[field] for field in fields])
    return reader.read()


def test_values_are_the_reports(replay):
    replay(SOUND)
    expected = {1: "580.95.05", 5: 12080, 50: "NVIDIA Test 96GB (simulated)", 54: f"{UUID}0", 58: 0x233010DE, 100: 345}
    expected |= {112: 1, TEMP: 41, 153: 46, POWER: 71.29, 157: 72.5, POWER_LIMIT: 650, 164: 600, 170: 3, 173: 9, 174: 2}
    expected |= {190: 2, 237: 4, 251: 96501, 310: 5, 318: 4, 342: 1, 394: 2, 1422: 17_000, 1523: 0}
    assert read(*expected) == expected


def test_what_a_report_lacks_is_not_supported(replay):
    replay(report(gpu(base={})))
    values = read(*(field.id for field in PUBLIC_FIELDS if field.kind is not Kind.EVENT))
    known = {field for field, value in values.items() if not isinstance(value, Missing)}
    # The versions, the engine's own process, the count, the index, the UUID, the minor, the address, and no peer.
    assert known <= {1, 3, 4, 5, 52, 54, 55, 57, 64, 68}
    assert {value for field, value in values.items() if field not in {*known, 58, 59}} == {Missing.NOT_SUPPORTED}


def test_the_schema_of_driver_470(replay):
    old = {
        "power_readings/power_draw": "25.58 W",
        "power_readings/power_limit": "250.00 W",
        "power_readings/enforced_power_limit": "240.00 W",
        "clocks_throttle_reasons/clocks_throttle_reason_hw_slowdown": "Active",
        "fb_memory_usage/total": "32510 MiB",
        "fb_memory_usage/used": "10 MiB",
        "fb_memory_usage/free": "32500 MiB",
        f"{ERRORS}/double_bit/device_memory": "2",
        f"{ERRORS}/double_bit/l2_cache": "1",
        f"{ERRORS}/double_bit/total": "3",
        "retired_pages/double_bit_retirement/retired_count": "6",
        "retired_pages/pending_blacklist": "Yes",
        "temperature/gpu_temp_slow_threshold": "87 C",
    }
    replay(report(gpu(base=old), driver="470.223.02"))
    expected = {POWER: 25.58, POWER_LIMIT: 250, 164: 240, 112: 8, 250: 32510, 251: 32500, 252: 10, 311: 3, 317: 1}
    expected |= {319: 2, 391: 6, 392: 1, 158: 87, 253: Missing.NOT_SUPPORTED, 1523: Missing.NOT_SUPPORTED}
    assert read(*expected) == expected


@pytest.mark.parametrize("driver", ["575.57.08", "580.65.06", "580.82.07"])
def test_counters_are_found_under_the_ids_of_their_driver(replay, driver):
    replay(report(gpu(), driver=driver))
    handle = pynvml.nvmlDeviceGetHandleByPciBusId("00000000:3B:00.0")
    entries = pynvml.nvmlDeviceGetFieldValues(handle, [251, 269])
    assert [entry.fieldId for entry in entries if not entry.nvmlReturn] == [269 if driver == "580.82.07" else 251]


@pytest.mark.parametrize(
    ("changes", "field", "value"),
    [
        ({f"{ERRORS}/sram_uncorrectable_secded": "2", f"{ERRORS}/dram_uncorrectable": "1"}, 311, 3),
        ({"remapped_rows/remapped_row_failure": "Yes"}, 395, 1),
        ({"remapped_rows/remapped_row_pending": "Yes"}, 396, 1),
        ({"ecc_errors/aggregate/sram_threshold_exceeded": "Yes"}, 346, 1),
        ({"ecc_errors/unrepairable_memory": "Yes"}, 1507, 1),
        ({"gpu_recovery_action": "Drain and Reset"}, 1523, 4),
        ({"gpu_recovery_action": "Something New"}, 1523, Missing.FAILED),
        ({"gpu_recovery_action": None, "gpu_reset_status/reset_required": "Yes"}, 1523, 1),
        ({"fabric/state": "In Progress", "fabric/status": "N/A"}, 170, 2),
        ({"fabric/status": "Timeout"}, 170, 4),
        ({"fabric/health/summary": "Unhealthy"}, 175, 2),
        ({"fabric/health/route_unhealthy": "True", "fabric/health/partition_assigned": "False"}, 174, 0x2012),
        ({f"{EVENT}_hw_power_brake_slowdown": "Active"}, 112, 0x81),
        ({"inforom_version/img_version": "Corrupted infoROM"}, 84, 0),
        ({"vgpu_software_licensed_product/license_status": "Licensed (Expiry: 2030-1-1 0:0:0 GMT)"}, 526, 1),
        ({"vgpu_software_licensed_product/license_status": "Unlicensed (Restricted)"}, 526, 0),
        ({"temperature/gpu_temp": "Unknown Error"}, TEMP, Missing.FAILED),
        ({"temperature/gpu_temp": "warm"}, TEMP, Missing.FAILED),
        ({"remapped_rows": "[Insufficient Permissions]"}, 395, Missing.NO_PERMISSION),
        ({f"{ERRORS}/dram_uncorrectable": "Unknown Error"}, 311, Missing.FAILED),
        ({"persistence_mode": "Disabled"}, 66, 0),
        ({"temperature/gpu_temp": "41\N{NO-BREAK SPACE}C"}, TEMP, 41),
        ({"serial": "x" * 500}, 53, Missing.FAILED),
    ],
)
def test_a_broken_nodes_words_and_errors(replay, changes, field, value):
    replay(report(gpu(changes)))
    assert read(field) == {field: value}


@pytest.mark.parametrize("error", ["GPU is lost", "[GPU requires reset]"])
def test_a_fatal_error_loses_the_gpu(replay, error):
    replay(report(gpu({"temperature/gpu_temp": error})))
    with pytest.raises(GpuLost):
        read(TEMP)


def test_lines_beside_the_xml_count(replay):
    lost = "Unable to determine the device handle for GPU1: 0000:86:00.0: Unknown Error\n"
    replay(f"{lost}{SOUND}WARNING: infoROM is corrupted at gpu 0000:3B:00.0\n")
    assert read(84) == {84: 0}
    with pytest.raises(GpuLost, match="Unknown Error"):
        read(TEMP, bus_id="00000000:86:00.0")


def test_addresses_and_minors_are_the_reports(replay):
    first, second = "00000018:06:1E.0", "00010008:06:1E.0"
    machine = replay(report(gpu(number=3, address=first), gpu(number=1, address=second)))
    assert (machine.root / "sys/bus/pci/drivers/nvidia/10008:06:1e.0").is_symlink()
    assert read(52, 55, 57, bus_id=first) == {52: 0, 55: 3, 57: first}
    assert read(52, 55, 57, bus_id=second) == {52: 1, 55: 1, 57: second}
    assert machine.add("l40s").minor == 0


def test_mig_devices_and_processes(replay):
    devices = [{"gpu_instance_id": n, "compute_instance_id": "0", "fb_memory_usage/total": "9728 MiB"} for n in "59"]
    process = {"gpu_instance_id": "9", "pid": "4242", "type": "C", "used_memory": "300 MiB"}
    changes = {"mig_mode/current_mig": "Enabled", "mig_devices/mig_device": devices}
    replay(report(gpu(changes | {"processes/process_info": [process, {"pid": "7", "type": "G"}]})))
    values = read(LAYOUT.id, PROCESSES.id)
    assert [(each.nvml_id, each.compute[0].uuid) for each in values[LAYOUT.id].slices] == [
        (5, f"MIG-{UUID}0/5/0"),
        (9, f"MIG-{UUID}0/9/0"),
    ]
    assert [(each.pid, each.memory_bytes, each.instance) for each in values[PROCESSES.id]] == [
        (4242, 300 * 2**20, 9),
        (7, None, None),
    ]


def test_faults_and_settings_apply_on_top(replay):
    machine = replay(SOUND)
    for fault, value in {"sbe": 10, "temperature": 90, "links_down": 1, "memory_leaked_mib": 7000}.items():
        machine.set_value(0, fault, value)
    machine.configure(0, {"power_limit_mw": 300_000})
    machine.set_persistent(False)
    expected = {310: 15, TEMP: 90, 153: -3, 252: 7000, POWER_LIMIT: 300, 66: 0}
    assert read(*expected) == expected
    assert [link.is_up for link in read(LINKS.id)[LINKS.id]] == [False] + [True] * 17


def test_a_reset_ends_only_what_a_reset_would(tmp_path, replay):
    broken = {"gpu_recovery_action": "Reset", f"{ERRORS}/dram_uncorrectable": "1"}
    text = report(gpu(broken | {"remapped_rows/remapped_row_failure": "Yes"}))
    (tmp_path / "node.xml").write_text(text)
    Machine(prepare(tmp_path, str(tmp_path / "node.xml"))[1]).reset(0)
    replay(text)
    assert read(1523, 311, 395) == {1523: 0, 311: 0, 395: 1}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_the_same_report_is_the_same_machine_however_it_is_saved(tmp_path, encoding):
    (tmp_path / "a.xml").write_text(SOUND)
    (tmp_path / "b.xml").write_text(SOUND, encoding, newline="\r\n")
    same = [prepare(tmp_path, load(tmp_path / name)) for name in ("a.xml", "b.xml")]
    (tmp_path / "a.xml").write_text(SOUND.replace("41 C", "42 C"))
    assert same[0] == same[1] != prepare(tmp_path, load(tmp_path / "a.xml"))


BAD = {
    "it is empty": "\n",
    "plain text": "\n==============NVSMI LOG==============\n\nTimestamp : now\n",
    "web page": "<!DOCTYPE html>\n<html></html>",
    "starts with 'Failed to initialize NVML": "Failed to initialize NVML: Driver/library version mismatch\n",
    "cut short": SOUND[:900],
    "mismatched tag: line 7": SOUND.replace("</uuid>", "</serial>"),
    "several reports": SOUND * 2,
    "lists no GPU": report(),
    "names no PCI address": f"Unable to determine the device handle for GPU 3: Unknown Error\n{SOUND}",
    "counts 3 GPUs and lists 2": report("<attached_gpus>3</attached_gpus>", gpu(), gpu({}, 1, "0000:01:00.0")),
    "from driver 418.43": report(gpu(), driver="418.43"),
    "no <driver_version>": report(gpu(), driver="N/A"),
    "no PCI address": report(gpu(address="../../etc")),
    "two GPUs have the address": report(gpu(), gpu(number=1)),
    "same UUID": report(gpu(), gpu(address="0000:01:00.0")),
    "the limit is 32": report(*(gpu(number=n, address=f"0000:{n:02}:00.0", base={}) for n in range(33))),
    "never expanded": SOUND.replace('SYSTEM "nvsmi_device_v13.dtd"', '[<!ENTITY a "41 C">]').replace(">41 C", ">&a;"),
    "undefined entity": SOUND.replace("41 C", "&a;"),
}


def refusal(capsys, argument):
    with pytest.raises(SystemExit):
        parse(["--simulate", str(argument)])
    return capsys.readouterr().err


@pytest.mark.parametrize("cause", BAD)
def test_a_file_that_is_no_report_is_refused_with_the_cause(tmp_path, capsys, cause):
    (tmp_path / "node.xml").write_text(BAD[cause])
    assert cause in refusal(capsys, tmp_path / "node.xml")


def test_what_is_no_file_or_too_large_is_refused(tmp_path, capsys):
    assert "Is a directory" in refusal(capsys, tmp_path)
    assert "neither a file nor one of the presets h100," in refusal(capsys, "h1000")
    assert f"limit of {MAX_BYTES // 2**20} MiB" in refusal(capsys, "/dev/zero")
