"""Fatal PCIe errors in the kernel's log. The lines for `nvidia` are those of Linux 6.1 under QEMU."""

import pytest

from hostengine.collectors.pci_log import read_fatal_error
from hostengine.core.kernel_lines import Weight

FATAL = "0000:02:00.0: AER: PCIe Bus Error: severity=Uncorrected (Fatal), type=Inaccessible, (Unregistered Agent ID)"


@pytest.mark.parametrize(
    ("line", "weight"),
    [
        (f"nvidia {FATAL}", Weight.FAILURE),
        (f"nvidia-nvswitch {FATAL.replace('Uncorrected', 'Uncorrectable')}", Weight.FAILURE),
        (f"mlx5_core {FATAL}", Weight.WARNING),
    ],
)
def test_an_error_that_no_counter_has_is_a_fault_of_its_link(line, weight):
    fault = read_fatal_error(line, 0)
    assert (fault.entity.path, fault.weight) == ("pci:0000:02:00.0", weight)


@pytest.mark.parametrize(
    "line",
    [
        "pcieport 0000:00:04.0: AER: Uncorrected (Fatal) error message received from 0000:02:00.0",
        "pcieport 0000:00:04.0: PCIe Bus Error: severity=Uncorrected (Fatal), type=Data Link Layer, (Receiver ID)",
        f"nvidia {FATAL.replace('(Fatal)', '(Non-Fatal)')}",
        "nvidia 0000:02:00.0: All device reset methods disabled by user",
    ],
)
def test_other_lines_and_errors_that_are_counted_are_none(line):
    assert read_fatal_error(line, 0) is None
