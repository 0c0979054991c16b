"""The commands that are served. Each only translates between a struct and the services."""

from hostengine.dcgm.commands import config as config
from hostengine.dcgm.commands import diagnostics as diagnostics
from hostengine.dcgm.commands import engine as engine
from hostengine.dcgm.commands import entities as entities
from hostengine.dcgm.commands import field_groups as field_groups
from hostengine.dcgm.commands import groups as groups
from hostengine.dcgm.commands import health as health
from hostengine.dcgm.commands import history as history
from hostengine.dcgm.commands import injection as injection
from hostengine.dcgm.commands import jobs as jobs
from hostengine.dcgm.commands import latest as latest
from hostengine.dcgm.commands import login as login
from hostengine.dcgm.commands import nvlinks as nvlinks
from hostengine.dcgm.commands import policies as policies
from hostengine.dcgm.commands import profiling as profiling
from hostengine.dcgm.commands import topology as topology
from hostengine.dcgm.commands import watches as watches
