"""Sources in the field table that say whether a healthy GPU is allowed to work."""

from ctypes import byref
from typing import Any

import pynvml

from hostengine.core.field_table import Missing
from hostengine.driver.device import attempt


def cc_ready(handle: Any) -> bool | Missing:
    if not pynvml.nvmlSystemGetConfComputeState().ccFeature and not _protects_pcie():
        return Missing.NOT_SUPPORTED
    return bool(pynvml.nvmlSystemGetConfComputeGpusReadyState())


def licence_status(handle: Any) -> int:
    return int(_is_licensed(pynvml.nvmlDeviceGetGridLicensableFeatures(handle)))


def guest_licensed(handle: Any) -> bool | Missing:
    if pynvml.nvmlDeviceGetVirtualizationMode(handle) != pynvml.NVML_GPU_VIRTUALIZATION_MODE_VGPU:
        return Missing.NOT_SUPPORTED
    found = pynvml.nvmlDeviceGetGridLicensableFeatures(handle)
    return _is_licensed(found) if found.isGridLicenseSupported else Missing.NOT_SUPPORTED


def _protects_pcie() -> bool:
    """Hopper's confidential mode for several GPUs, in which the feature itself reads as off."""
    settings = pynvml.c_nvmlSystemConfComputeSettings_v1_t()
    attempt(pynvml.nvmlSystemGetConfComputeSettings, byref(settings))
    return bool(settings.multiGpuMode == pynvml.NVML_CC_SYSTEM_MULTIGPU_PROTECTED_PCIE)


def _is_licensed(found: Any) -> bool:
    features = found.gridLicensableFeatures[: found.licensableFeaturesCount]
    return bool(found.isGridLicenseSupported) and any(feature.featureState for feature in features)
