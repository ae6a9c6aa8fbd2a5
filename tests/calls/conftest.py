import os
import subprocess
import sys
import textwrap

import pytest


@pytest.fixture
def python(tmp_path, tmp_path_factory):
    """Runs a script in a fresh process, which must end without a word on stderr, and gives what it prints."""

    def run(script, *arguments, **environment):
        path = tmp_path / "script.py"
        path.write_text(textwrap.dedent(script))
        variables = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)} | environment
        if variables.pop("PYTHONDONTWRITEBYTECODE", None):
            variables.setdefault("PYTHONPYCACHEPREFIX", str(tmp_path_factory.getbasetemp() / "bytecode"))
        command = [sys.executable, path, *map(str, arguments)]
        done = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=120)
        assert (done.returncode, done.stderr) == (0, "")
        return done.stdout.strip()

    return run


@pytest.fixture
def compiles(monkeypatch):
    """The names of the kernels that get compiled, once for each variant."""
    from kscript_cpu import generate

    names, original = [], generate.generate

    def counted(program, target):
        names.append(program.name)
        return original(program, target)

    monkeypatch.setattr(generate, "generate", counted)
    return names


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("KSCRIPT_CACHE_DIR", str(tmp_path / "my cache"))
    return tmp_path / "my cache"


@pytest.fixture
def no_cache(monkeypatch):
    monkeypatch.setenv("KSCRIPT_CACHE_DIR", os.devnull)


@pytest.fixture
def slow_calls(monkeypatch):
    """The calls that the native entry passes on to Python."""
    from kscript.driver import cpu

    calls, original = [], cpu.host_arguments

    def counted(interface, values):
        calls.append(interface.name)
        return original(interface, values)

    monkeypatch.setattr(cpu, "host_arguments", counted)
    return calls
