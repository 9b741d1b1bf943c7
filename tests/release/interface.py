"""Describes the public interface of whichever sparkdl_sync is imported, from what a user can see of it."""

import contextlib
import dataclasses
import inspect
import io
import os
import re
import signal
from unittest import mock

import sparkdl_sync as sds
from sparkdl_sync.cli import main


def run_command(*words):
    """Run a command in this process, and give its exit code and its standard output."""
    output = io.StringIO()
    handler = signal.getsignal(signal.SIGTERM)
    try:
        with contextlib.redirect_stdout(output):
            code = main([str(word) for word in words])
    except SystemExit as stop:
        code = stop.code
    finally:
        signal.signal(signal.SIGTERM, handler)
    return code, output.getvalue()


def public_names():
    """Each name in `__all__`, with its parameters if it is a function, and its bases and members if it is a class."""
    described = {}
    for name in sds.__all__:
        value = getattr(sds, name)
        described[name] = _class(value) if inspect.isclass(value) else {"parameters": parameters_of(value)}
    return described


def stage_params():
    """The parameters of the Spark ML stages, with the default of each that has one."""
    described = {}
    for stage in (sds.Estimator(), sds.Model()):
        described[type(stage).__name__] = {
            param.name: {"default": stage.getOrDefault(param)} if stage.hasDefault(param) else {}
            for param in stage.params
        }
    return described


def commands():
    """Each command's positional arguments and flags, read from its help."""
    names = re.findall(r"^ {4}([a-z][\w-]*)", _help(), re.MULTILINE)
    return {name: _command(_help(name)) for name in names}


def parameters_of(function):
    described = []
    for parameter in inspect.signature(function).parameters.values():
        default = None if parameter.default is parameter.empty else repr(parameter.default)
        described.append({"name": parameter.name, "kind": parameter.kind.name, "default": default})
    return described


def _class(kind):
    members = {field.name: None for field in dataclasses.fields(kind)} if dataclasses.is_dataclass(kind) else {}
    for base in reversed(kind.__mro__):
        if base.__module__.startswith("sparkdl_sync"):
            for name, member in vars(base).items():
                if not name.startswith("_"):
                    members[name] = parameters_of(member) if inspect.isfunction(member) else None
    return {
        "parameters": parameters_of(kind.__init__),
        "bases": [base.__name__ for base in kind.__mro__[1:] if _is_public(base)],
        "members": members,
        "exit_code": getattr(kind, "exit_code", None),
    }


def _is_public(base):
    if base.__module__.startswith("sparkdl_sync"):
        return base.__name__ in sds.__all__
    return base.__name__ in ("Exception", "PathLike", "Estimator", "Model", "MLReadable", "MLWritable")


def _help(*command):
    with mock.patch.dict(os.environ, COLUMNS="2000", NO_COLOR="1"):
        return run_command(*command, "--help")[1]


def _command(text):
    usage = text.splitlines()[0]
    flags = {}
    for flag, value, explanation in re.findall(r"^  (--[\w-]+)(?: (\S+))?(.*(?:\n {4,}.*)?)", text, re.MULTILINE):
        default = re.search(r"\(default: (\S+)\)", explanation)
        flags[flag] = {
            "takes_value": bool(value),
            "required": f" {flag} " in usage,
            "choices": value.strip("{}").split(",") if value.startswith("{") else [],
            "default": default and default[1],
        }
    positional = re.search(r"positional arguments:\n(.*?)\n\n", text, re.DOTALL)
    return {"arguments": re.findall(r"^  (\S+)", positional[1], re.MULTILINE) if positional else [], "flags": flags}
