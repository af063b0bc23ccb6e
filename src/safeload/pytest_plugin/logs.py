"""Carries a child's log records to the host's `--log-file` and live log."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable
from functools import partial
from typing import Any

import pytest

from ..base.text import text_of

# The attributes of pytest's logging plugin that hold its two handlers.
_FILE, _LIVE = "log_file_handler", "log_cli_handler"


def _plugin(config: pytest.Config) -> Any:
    return config.pluginmanager.get_plugin("logging-plugin")


def handlers_in_use(config: pytest.Config) -> list[str]:
    """Name those of pytest's handlers that write anywhere in this run."""
    plugin = _plugin(config)
    names = []
    if plugin and plugin.log_file_handler.baseFilename != os.path.abspath(os.devnull):
        names.append(_FILE)
    if plugin and isinstance(plugin.log_cli_handler, logging.StreamHandler):
        names.append(_LIVE)
    return names


class Forwarder:
    """In the child, sends `(handler name, phase, record)` for what those handlers accept."""

    def __init__(
        self, config: pytest.Config, names: list[str], send: Callable[[object], None]
    ) -> None:
        self.is_on = True
        self._send = send
        for name in names:
            handler = getattr(_plugin(config), name)
            handler.addFilter(partial(self._forward, name, handler))

    def _forward(self, name: str, handler: logging.Handler, record: logging.LogRecord) -> bool:
        if self.is_on:
            self._send((name, getattr(handler, "_when", None), _as_plain_values(record)))
        return True


def _as_plain_values(record: logging.LogRecord) -> dict[str, object]:
    """Describe a record without objects, whose classes the host would have to import."""
    fields = {**vars(record), "msg": record.getMessage(), "args": None, "exc_info": None}
    if record.exc_info:
        fields["exc_text"] = logging.Formatter().formatException(record.exc_info)
    for name, value in fields.items():
        if type(value) not in (str, int, float, bool, type(None)):
            fields[name] = text_of(value)
    return fields


def emit(config: pytest.Config, name: str, phase: str | None, fields: dict[str, object]) -> None:
    """In the host, give a forwarded record to the handler of the same name."""
    handler = getattr(_plugin(config), name)
    if name == _LIVE and handler._when != phase:
        handler.set_when(phase)  # starts a section, such as "live log call"
    handler.handle(logging.makeLogRecord(fields))
