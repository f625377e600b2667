"""Measures the product and its baselines, and prints the median and the range of each result."""

import argparse
import compileall
import os
import statistics
import tempfile
from contextlib import ExitStack, closing
from pathlib import Path

from benchmarks import bookings, commands, rebalance, registry_load, registry_scaling, rollouts, sidecar
from benchmarks.large_cluster import LargeCluster
from benchmarks.noop_server import raise_open_file_limit
from tests.support.postgres import Postgres
from tests.support.processes import REPO

SUITES = ("sidecar", "commands", "registry-load", "registry-scaling", "bookings", "rollouts", "rebalance")


def print_results(title, results):
    """Print `results`, which maps each name to its samples."""
    print(f"\n{title}")
    for name, samples in results.items():
        sample_range = f"{min(samples):.5g} to {max(samples):.5g}, n={len(samples)}" if len(samples) > 1 else ""
        print(f"{statistics.median(samples):10.5g}  {name:76} {sample_range}".rstrip(), flush=True)


def parse_arguments():
    """Return the command line's options."""
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=SUITES, default=SUITES)
    parser.add_argument("--workers", nargs="+", type=int, default=[2320, 23200])
    parser.add_argument("--rollouts", nargs="+", choices=rollouts.CONFIGURATIONS, default=rollouts.CONFIGURATIONS)
    parser.add_argument("--seed", type=int, default=0, help="the seed for the generated cluster")
    parser.add_argument("--postgres", action="store_true", help="store the bookings in PostgreSQL, not SQLite")
    return parser.parse_args()


def run_cluster_suites(args, worker_count, create_directory):
    """Run the selected suites that need a LargeCluster."""
    if "commands" not in args.only and "registry-load" not in args.only:
        return
    with closing(LargeCluster(create_directory(), worker_count, args.seed)) as cluster:
        if "commands" in args.only:
            print_results(f"Commands, {worker_count:,} workers", commands.run_benchmark(cluster, create_directory()))
        if "registry-load" in args.only:
            results = registry_load.run_benchmark(cluster, create_directory())
            print_results(f"Registry load, {worker_count:,} workers", results)


def run_fixed_size_suites(args, create_directory):
    """Run the selected suites that have their own sizes, and ignore --workers."""
    if "registry-scaling" in args.only:
        for title, results in registry_scaling.run_benchmark(create_directory, args.seed):
            print_results(title, results)
    if "rebalance" in args.only:
        print_results("Rebalance, 320 to 400 workers", rebalance.run_benchmark(create_directory()))
    if "rollouts" in args.only:
        for name in args.rollouts:
            for title, results in rollouts.run_benchmark(name, create_directory()):
                print_results(title, results)


def main():
    """Run the selected suites."""
    args = parse_arguments()
    raise_open_file_limit()
    compileall.compile_dir(REPO / "agent", quiet=1)  # as pip does, except for an editable install
    print(f"{os.cpu_count()} cores, load {os.getloadavg()[0]:.1f}. Medians, then the range.")
    with tempfile.TemporaryDirectory() as root, ExitStack() as stack:

        def create_directory():
            return Path(tempfile.mkdtemp(dir=root))

        create_database = None
        if args.postgres:
            postgres = Postgres(create_directory())
            stack.callback(postgres.stop)
            create_database = postgres.create_database
        if "sidecar" in args.only:
            print_results("The sidecar", sidecar.run_benchmark(create_directory()))
        for worker_count in args.workers:
            run_cluster_suites(args, worker_count, create_directory)
            if "bookings" in args.only:
                results = bookings.run_benchmark(worker_count, create_directory(), create_database)
                print_results(f"Bookings, {worker_count:,} workers", results)
        run_fixed_size_suites(args, create_directory)


if __name__ == "__main__":
    main()
