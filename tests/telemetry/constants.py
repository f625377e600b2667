"""Overrides module constants in a child process, so that a test need not wait for a long timeout."""

from tests.support.builders import write_files


def build_constant_environment(environment, module_name, **constants):
    """Return the variables that make a process set `constants` in `module_name` before it imports other modules."""
    source = f"import {module_name} as module\nvars(module).update({constants!r})\n"
    return {"PYTHONPATH": write_files(environment.directory / module_name, {"sitecustomize.py": source})}
