"""Put a real server under long traffic, crowds and faults, on loopback. It needs Linux.

python -m tools.soak
python -m tools.soak traffic --minutes 2 --seed 7
"""

import argparse
import tempfile
from pathlib import Path

import psutil
import trio

from tools.standin import Recipe, write_standin
from tools.trials import crowds, faults
from tools.trials.fronts import Fields
from tools.trials.subject import Trial
from tools.trials.traffic import traffic

_CROWDS = crowds.sockets, crowds.flood, crowds.giants
_FAULTS = faults.lost_device, faults.bad_logits, faults.full_disk, faults.killed_writing
TRIALS = {trial.__name__: trial for trial in (*_CROWDS, *_FAULTS, traffic)}
_SPARE_S = 600


async def run_trial(name: str, trial: Trial) -> Fields:
    with trio.fail_after(trial.seconds + _SPARE_S):
        return await TRIALS[name](trial)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("trials", nargs="*", help=f"of {', '.join(TRIALS)}; all by default")
    parser.add_argument("--minutes", type=float, default=20, help="of traffic")
    parser.add_argument("--sockets", type=int, default=1000, help="held open; five times as many come and go")
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    if unknown := set(given.trials) - set(TRIALS):
        parser.error(f"no such trial: {', '.join(sorted(unknown))}")
    process = psutil.Process()  # its clients need as many files as the server
    process.rlimit(psutil.RLIMIT_NOFILE, (process.rlimit(psutil.RLIMIT_NOFILE)[1],) * 2)
    for name in given.trials or TRIALS:
        with tempfile.TemporaryDirectory() as folder:
            model = write_standin(Path(folder, "tiny.gguf"), Recipe())
            trial = Trial(model, Path(folder), given.seed, 60 * given.minutes, given.sockets)
            found = trio.run(run_trial, name, trial)
        print(
            f"{name}: passed",
            *(f"  {label}: {value}" for label, value in found.items()),
            sep="\n",
            flush=True,
        )


if __name__ == "__main__":
    main()
