"""Backup, loss and restoration of a registry's SQLite database."""

import shutil


def back_up_database(registry, backup_directory):
    """Copy the database files of `registry` into the new directory `backup_directory`."""
    backup_directory.mkdir()
    for file in registry.directory.glob("registry.db*"):
        shutil.copy(file, backup_directory)


def replace_database(registry, backup_directory=None):
    """Restart `registry` with the database in `backup_directory`, or else with an empty database."""
    registry.kill()
    for file in registry.directory.glob("registry.db*"):
        file.unlink()
    if backup_directory:
        shutil.copytree(backup_directory, registry.directory, dirs_exist_ok=True)
    registry.start().wait_until_ready()
