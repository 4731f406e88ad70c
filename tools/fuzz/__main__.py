"""python -m tools.fuzz --seeds 0:1000 --jobs 2 --validate"""

from __future__ import annotations

import re
import sys
from collections import Counter

import click

from tools import drivers
from tools.fuzz import campaign


@click.command()
@click.option("--seeds", default="0:100", metavar="A:B", help="From A up to, but not with, B.")
@click.option("--jobs", default=1, type=click.IntRange(1), help="Workers at a time.")
@click.option("--validate", is_flag=True, help="Run drivers under the validation layer.")
@click.option(
    "--judge",
    "judges",
    multiple=True,
    type=click.Choice(campaign.JUDGES),
    help="Give every seed to this judge, and none to those not named.",
)
def main(seeds: str, jobs: int, validate: bool, judges: tuple[str, ...]) -> None:
    """Compile and run random programs, and compare their results with the reference's."""
    if not (bounds := re.fullmatch(r"(\d+):(\d+)", seeds)) or int(bounds[1]) >= int(bounds[2]):
        raise click.BadParameter("expected A:B with A < B, such as 0:100", param_hint="--seeds")
    numbers = list(range(int(bounds[1]), int(bounds[2])))
    work = dict.fromkeys(judges, numbers) or {
        judge: campaign.share(judge, numbers) for judge in campaign.JUDGES
    }
    if missing := [name for name in drivers.NAMES if name in work and not drivers.find(name)]:
        raise click.ClickException(f"the driver {missing[0]} is missing; tools/test installs it")
    counts: dict[str, Counter[str]] = {judge: Counter() for judge in work}
    faults = 0
    for found in campaign.run(work, validate, jobs):
        counts[found.judge][found.outcome] += 1
        faults += found.is_fault
        if found.is_fault or (found.outcome == "refused" and len(numbers) == 1):
            click.echo(f"seed {found.seed}, {found.judge}: {found.outcome}: {found.detail}\n")
    for judge, own in counts.items():
        click.echo(f"{judge}: {', '.join(f'{n} {outcome}' for outcome, n in sorted(own.items()))}")
    sys.exit(1 if faults else 0)


if __name__ == "__main__":
    main()
