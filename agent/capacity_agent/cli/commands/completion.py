"""`completion`."""

import shtab

from capacity_agent.cli.flags.definitions import build_parser
from capacity_agent.cli.flags.options import CompletionOptions


def run_completion(options: CompletionOptions) -> int:
    """Print the completion script for `options.shell`."""
    print(shtab.complete(build_parser(FILE=shtab.FILE, DIR=shtab.DIRECTORY), options.shell))
    return 0
