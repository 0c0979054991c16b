"""The commands that are served. Each only translates between a struct and the services."""

from hostengine.dcgm.commands import login as login
