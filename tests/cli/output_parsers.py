"""Parses the text output of the commands."""

import yaml


def normalize_whitespace(text):
    """Return `text` without line wrapping and column alignment."""
    return " ".join(text.split())


def parse_recommended_resources(output):
    """Return the first `resources` block that `audit` recommends in `output`."""
    block = output[output.index("    resources:") :].split("\n\n")[0]
    return yaml.safe_load(block)["resources"]
