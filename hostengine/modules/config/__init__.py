"""Configuration: settings that are made, remembered and watched for drift."""

from hostengine.modules.config.declared import DeclaredSettings
from hostengine.modules.config.stored import TARGETS
from hostengine.modules.config.targets import Config

__all__ = ["TARGETS", "Config", "DeclaredSettings"]
