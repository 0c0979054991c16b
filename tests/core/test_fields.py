from math import nan

import pytest

from hostengine.core.errors import Refusal
from hostengine.core.field_table import all_rows, row_of
from hostengine.core.fields import PUBLIC_FIELDS, Missing, find_field


@pytest.mark.parametrize(
    "name",
    [150, "150", "DCGM_FI_DEV_GPU_TEMP", "DCGM_FI_DEV_GPU_TEMP_CELSIUS", "dcgm_gpu_temp", " dcgm_fi_dev_gpu_temp"],
)
def test_a_field_is_found_by_its_id_and_every_name(name):
    assert find_field(name).metric == "DCGM_FI_DEV_GPU_TEMP"


def test_no_name_belongs_to_two_fields():
    assert all(find_field(name) is field for field in PUBLIC_FIELDS for name in (field.name, *field.older_names))


def test_a_misspelt_field_gets_the_likely_name():
    with pytest.raises(Refusal, match=r"DCGM_FI_DEV_SM_CLOK.*did you mean DCGM_FI_DEV_SM_CLOCK"):
        find_field("DCGM_FI_DEV_SM_CLOK")


@pytest.mark.parametrize(
    ("field", "raw", "value"),
    [
        ("DCGM_FI_DEV_POWER_USAGE", 101_500, 101.5),
        ("DCGM_FI_DEV_FB_USED", 3 * 2**20 + 5, 3),
        ("DCGM_FI_PROF_PCIE_TX_BYTES", 1.5, 1_572_864),
        ("DCGM_FI_DEV_TOTAL_ENERGY_CONSUMPTION", 2**60 + 1, 2**60 + 1),
        ("DCGM_FI_DEV_GPU_TEMP_LIMIT", -3, -3),
        ("DCGM_FI_DEV_GPU_UTIL", 2**32 - 1, Missing.OUT_OF_RANGE),
        ("DCGM_FI_DEV_POWER_USAGE", 2**32 - 1, Missing.OUT_OF_RANGE),
        ("DCGM_FI_DEV_TOTAL_ENERGY_CONSUMPTION", 2**64 - 1, Missing.OUT_OF_RANGE),
        ("DCGM_FI_DEV_MEMORY_TEMP", 0, Missing.OUT_OF_RANGE),
        ("DCGM_FI_PROF_DRAM_ACTIVE", nan, Missing.OUT_OF_RANGE),
    ],
)
def test_conversion(field, raw, value):
    converted = find_field(field).convert(raw)
    assert (converted, type(converted)) == (value, type(value))


def test_a_row_parsed_alone_is_that_of_the_whole_table():
    assert [row_of(field.id) for field in all_rows()] == list(all_rows())
