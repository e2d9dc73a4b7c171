"""The `kvmem` command."""

import argparse
import sys
from pathlib import Path
from typing import Any

from kvmem.studies.plan import make_plans
from kvmem.studies.study import BUILT_IN, SAFE_NAME, Refusal, find


def _positive(text: str) -> float:
    if not 0 < float(text) < 1e6:
        raise argparse.ArgumentTypeError(f"must be over 0, not {text}")
    return float(text)


def _count(text: str) -> int:
    _positive(text)
    return int(text)


def _name(text: str) -> str:
    if not SAFE_NAME.fullmatch(text):
        raise argparse.ArgumentTypeError(f"use letters, digits and _ . + -, not {text!r}")
    return text


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="kvmem", description="A notebook-first lab for key–value slot memories.")
    commands = parser.add_subparsers(dest="command", required=True)
    listing = commands.add_parser("list", help="show studies with their arms, seeds and parameters")
    listing.add_argument("studies", nargs="*", metavar="STUDY", default=["all"])
    run = commands.add_parser("run", help="run studies into HTML reports; the same command resumes them")
    run.add_argument("studies", nargs="+", metavar="STUDY", help="a study's name, all, or a notebook's path")
    many: dict[str, Any] = {"action": "append", "default": []}
    option = run.add_argument
    option("--arm", metavar="NAME", help="an arm, or all (repeatable)", **many)
    option("--seed", metavar="N", type=int, help="a seed (repeatable)", **many)
    option("--set", metavar="NAME=VALUE", help="a parameter for every run (repeatable)", **many)
    option("--sweep", metavar="NAME=A,B,C", help="a parameter to vary (repeatable)", **many)
    option("--out", metavar="DIR", type=Path, default="reports/latest", help="where reports go (default: %(default)s)")
    option("--variant", metavar="NAME", type=_name, help="keep this sweep apart, as a section of the study's report")
    option("--jobs", metavar="N", type=_count, help="most runs at a time (default: as cores and memory allow)")
    option("--time", metavar="MINUTES", type=_positive, default=0, help="a run's limit (default: none; on SLURM, 120)")
    option("--cluster", choices=["slurm"], help="send the runs as a job array")
    option("--partition", metavar="NAME", help="SLURM partition")
    option("--gpus", metavar="N", type=int, default=0, help="SLURM GPUs a run")
    option("--force", action="store_true", help="run finished runs again, keeping the old ones aside")
    return parser


def _main(args: argparse.Namespace) -> int:
    names = dict.fromkeys(name for given in args.studies for name in (BUILT_IN if given == "all" else [given]))
    studies = [find(name) for name in names]
    if args.command == "list":
        for study in studies:
            others = [arm for arm in study.arms if arm not in study.default_arms]
            print(f"{study.name}: {study.title}\n  arms:       {', '.join(study.default_arms)}")
            if others:
                print(f"  on request: {', '.join(others)}")
            print(f"  seeds:      {', '.join(map(str, study.seeds))}")
            print(f"  parameters: {', '.join(f'{name}={value!r}' for name, value in study.defaults.items())}\n")
        return 0
    if (args.partition or args.gpus) and not args.cluster:
        raise Refusal("--partition and --gpus need --cluster slurm")
    plans = make_plans(studies, args.arm, args.seed, args.set, args.sweep)
    # Imported this late so that a refusal is instant, and in this order so that the two sets of imports overlap.
    from kvmem.studies.kernels import start_server

    start_server("".join(plan.study.text for plan in plans if plan.jobs))
    from kvmem.studies.cluster import Slurm
    from kvmem.studies.contents import home_of
    from kvmem.studies.sweep import sweep

    slurm = Slurm(args.partition, args.gpus, args.jobs) if args.cluster else None
    succeeded = []
    for plan in plans:
        home = home_of(args.out, plan.study.name, args.variant)
        succeeded.append(sweep(plan, home, args.jobs, args.time, args.force, slurm))
    return 0 if all(succeeded) else 1


def main(argv: list[str] | None = None) -> int:
    try:
        return _main(_parser().parse_args(argv))
    except (Refusal, OSError) as error:
        print(f"kvmem: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("\nkvmem: interrupted; the same command finishes what is missing", file=sys.stderr)
        return 130
