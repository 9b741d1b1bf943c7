"""The command `doctor`."""

from argparse import ArgumentParser, Namespace

from sparkdl_sync.cli import options
from sparkdl_sync.cli.needs import Needs, one_gang
from sparkdl_sync.cli.output import print_result
from sparkdl_sync.console import count
from sparkdl_sync.errors import UsageError
from sparkdl_sync.runs import traffic
from sparkdl_sync.storage import locate

PATHS = ("data", "run")


def add_options(parser: ArgumentParser) -> None:
    options.add_master(parser)
    options.add_json(parser)
    options.add_workers(parser)
    parser.add_argument("--data", metavar="PATH", help="a source or dataset that every executor must see")
    parser.add_argument("--run", metavar="RUN", help="a run folder, in a place that every executor must see")
    parser.add_argument("--backend", choices=["auto", "horovod", "torch"], default="auto")
    options.add_device(parser)


def execute(arguments: Namespace) -> None:
    from sparkdl_sync.driver.doctor import doctor, plan_doctor
    from sparkdl_sync.driver.gangs import on_spark

    request = plan_doctor(arguments.workers, arguments.backend, arguments.device)
    paths = []
    if arguments.data:
        data = locate(arguments.data)
        if not data.exists():
            raise UsageError(f"There is nothing at {data}.{data.suggestion()}")
        paths.append(data)
    if arguments.run:
        paths.append(locate(arguments.run).nearest_existing())
    facts = doctor(request, arguments.backend, paths, on_spark(arguments.master))
    lines = []
    for worker in facts["workers"]:
        place = f"rank {worker['rank']}: {worker['host']} ({worker['address']} on {worker['interface']})"
        hardware = [count(worker["cores"], "core"), *worker["gpus"], f"computes on {worker['device']}"]
        lines.append(", ".join([place, *hardware]))
    lines.append(", ".join(f"{name} {version}" for name, version in facts["versions"].items() if version))
    lines.append(f"Traffic: {traffic.described(facts['traffic'])}.")
    lines.append(f"No problems: {count(len(facts['workers']), 'worker')} summed a tensor over {facts['backend']}.")
    print_result(arguments, facts, "\n".join(lines))


def needs(arguments: Namespace, dry_run: bool) -> Needs:
    from sparkdl_sync.driver.doctor import plan_doctor

    return one_gang(arguments, plan_doctor(arguments.workers, arguments.backend, arguments.device))
