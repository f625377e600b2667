"""Runs a command to completion and checks its exit code.

manifests = run_command("kubectl", "kustomize", directory).stdout
error = run_command("helm", "template", chart, expected_exit_code=1).stderr
is_ready = run_command(*probe, expected_exit_code=None).returncode == 0
"""

import shlex
import subprocess


def run_command(*argv, expected_exit_code=0, text=True, **options):
    """Run `argv`, capture its output, and return the `subprocess.CompletedProcess`.

    Fail with the output unless the exit code is `expected_exit_code`; `None` accepts any exit code. Arguments may be
    paths or numbers. `options`, such as `env`, `cwd`, `input` and `timeout`, go to `subprocess.run` unchanged.
    """
    arguments = [str(argument) for argument in argv]
    result = subprocess.run(arguments, capture_output=True, text=text, **options)
    if expected_exit_code is not None:
        assert result.returncode == expected_exit_code, (
            f"{shlex.join(arguments)} exited with {result.returncode}, expected {expected_exit_code}:\n"
            f"{result.stdout}{result.stderr}"
        )
    return result
