"""Prints, as JSON, what the `fuseline` package on the path offers: its names, arguments and flags."""

import contextlib
import dataclasses
import inspect
import io
import json
import re
import runpy
import sys

import fuseline


def parameters(function):
    """A caller relies on an argument's name and default, and on its place unless it is keyword-only."""
    for place, parameter in enumerate(inspect.signature(function).parameters.values()):
        if parameter.name != "self":
            yield parameter.name
            if parameter.kind is not parameter.KEYWORD_ONLY:
                yield f"{parameter.name} at {place}"
            if parameter.default is not parameter.empty:
                yield f"{parameter.name}={parameter.default!r}"


def names():
    for name in fuseline.__all__:
        yield name
        value = getattr(fuseline, name)
        if not inspect.isclass(value):
            continue
        if issubclass(value, Exception):
            yield from (f"{name} is a {base.__name__}" for base in value.__mro__)
        if dataclasses.is_dataclass(value):
            yield from (f"{name}.{field.name}" for field in dataclasses.fields(value))
        for attribute, member in inspect.getmembers(value):
            if attribute == "__init__" or not attribute.startswith("_"):
                yield f"{name}.{attribute}"
                if inspect.isfunction(member):
                    yield from (f"{name}.{attribute}({text})" for text in parameters(member))


def help_text(*verb):
    sys.argv[1:] = [*verb, "--help"]
    with contextlib.redirect_stdout(io.StringIO()) as text, contextlib.suppress(SystemExit):
        runpy.run_module("fuseline", run_name="__main__")
    return text.getvalue()


def flags():
    verbs = re.findall(r"^ {4}([a-z][\w-]*)", help_text(), re.MULTILINE)
    for verb in [[], *([verb] for verb in verbs)]:
        usage = help_text(*verb).partition("\n\n")[0]
        for flag in re.findall(r"(?<![\w-])--?[a-z][\w-]*", usage):
            yield " ".join(["fuseline", *verb, flag])


print(json.dumps({"names": list(names()), "flags": list(flags())}))
