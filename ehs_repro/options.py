"""Options that several commands share. Only Typer is imported, to keep --help quick."""

import os
from dataclasses import dataclass
from enum import Enum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from .catalog import shipped

if TYPE_CHECKING:
    from .reports.outputs import Outputs


class DeviceChoice(str, Enum):
    virtual = "virtual"
    cuda = "cuda"


class CardChoice(str, Enum):
    l40s = "l40s"
    h100 = "h100"


class ReferenceChoice(str, Enum):
    transformers = "transformers"
    vllm = "vllm"


class IsolationChoice(str, Enum):
    fork = "fork"
    spawn = "spawn"


def _complete_case(incomplete: str) -> list[str]:
    return [name for name in shipped.case_files() if name.startswith(incomplete)]


def _complete_patch(incomplete: str) -> list[str]:
    return [name for name in shipped.patch_files() if name.startswith(incomplete)]


_CASE_HELP = "A shipped case's name, or a .toml file."
CaseName = Annotated[str, Argument(metavar="CASE", help=_CASE_HELP, autocompletion=_complete_case)]
CaseNames = Annotated[
    list[str] | None, Argument(metavar="[CASE]...", help=_CASE_HELP, autocompletion=_complete_case)
]
IncludeOpen = Annotated[
    bool, Option("--open", help="Include the cases that the newest release still fails.")
]
IncludeSlow = Annotated[bool, Option("--slow", help="Include the cases that take long.")]
ExpectKnown = Annotated[
    bool, Option("--expect-known", help="Accept recorded failures, and require them.")
]
DiskGigabytes = Annotated[
    float, Option("--disk-budget", metavar="GB", help="The most that new environments may take.")
]
DeviceKind = Annotated[DeviceChoice, Option(metavar="KIND", help="virtual or cuda.")]
CardName = Annotated[
    CardChoice | None,
    Option(metavar="NAME", help="l40s or h100. Default: an L40S, unless the model needs an H100."),
]
Variables = Annotated[
    list[str] | None,
    Option("--env", metavar="NAME=VALUE", help="A variable for vLLM. The shell's are ignored."),
]
Patches = Annotated[
    list[str] | None,
    Option(
        "--patch",
        metavar="NAME|FILE",
        help="Python to run before the engine is built. Repeatable.",
        autocompletion=_complete_patch,
    ),
]
Races = Annotated[
    bool, Option("--races", help="Report accesses that no wait between streams orders.")
]
Full = Annotated[bool, Option("--full", help="Install a release with all its GPU libraries.")]
Restart = Annotated[bool, Option("--restart", help="Ignore an interrupted run.")]
Seconds = Annotated[
    float, Option("--time", min=0, metavar="SECONDS", help="How long to search, after import.")
]
OutFolder = Annotated[Path, Option(metavar="DIR", help="Where findings are written as cases.")]
Seed = Annotated[int, Option(help="The same seed gives the same workloads.")]
JsonPath = Annotated[
    Path | None, Option("--json", help="Write a JSON report; - is standard output.")
]
JunitPath = Annotated[Path | None, Option(help="Write a JUnit XML report.")]
MarkdownPath = Annotated[Path | None, Option(help="Write a Markdown report.")]


def _arguments(**options: str | list[str] | bool | None) -> list[str]:
    words = []
    for name, given in options.items():
        flag = f"--{name.replace('_', '-')}"
        if given is True:
            words.append(flag)
        elif given:
            for value in [given] if isinstance(given, str) else given:
                words += [flag, value]
    return words


@dataclass(frozen=True)
class TargetOptions:
    vllm: Annotated[
        str | None,
        Option(metavar="X", help="A release, 'latest', a wheel or a checkout. Default: installed."),
    ] = None
    python: Annotated[
        str | None, Option(metavar="PATH", help="Use the vLLM of this interpreter.")
    ] = None
    base: Annotated[
        str | None, Option(metavar="RELEASE", help="The environment to run a checkout over.")
    ] = None

    full: Full = False

    def as_arguments(self) -> list[str]:
        return _arguments(vllm=self.vllm, python=self.python, base=self.base, full=self.full)


@dataclass(frozen=True)
class RunOptions:
    device: DeviceKind = DeviceChoice.virtual
    card: CardName = None
    reference: Annotated[
        ReferenceChoice | None,
        Option(
            metavar="KIND", help="For an architecture: transformers, or vllm with no extraction."
        ),
    ] = None
    patch: Patches = None
    env: Variables = None
    connector: Annotated[
        str | None, Option(metavar="MOD:CLASS", help="An outside KV connector to test.")
    ] = None
    reader: Annotated[
        str | None,
        Option(metavar="MOD:FUNC", help="Reads a request back. Default: MOD:read_hidden_states."),
    ] = None
    connector_config: Annotated[
        str | None, Option(metavar="JSON", help="The connector's extra config.")
    ] = None
    tolerance: Annotated[
        float | None,
        Option(
            min=0,
            max=0.5,
            metavar="SHARE",
            help="For a lossy connector: a vector's error, over its length.",
        ),
    ] = None
    races: Races = False
    isolation: Annotated[
        IsolationChoice, Option(metavar="KIND", help="fork, or spawn an interpreter for each case.")
    ] = IsolationChoice.fork
    jobs: Annotated[
        int | None, Option(min=1, metavar="N", help="Cases at once. Default: the cores, up to 4.")
    ] = None
    timeout: Annotated[
        float, Option(min=0.001, max=1e6, metavar="SECONDS", help="For each case, after import.")
    ] = 300
    work_dir: Annotated[
        Path | None, Option(metavar="DIR", help="Where a new folder for logs and files is made.")
    ] = None

    @property
    def at_once(self) -> int:
        cores = 1 if self.device is DeviceChoice.cuda else len(os.sched_getaffinity(0))
        return self.jobs or min(cores, 4)

    def as_arguments(self) -> list[str]:
        """Those that change what is tested, for a command that repeats this run."""
        device = "cuda" if self.device is DeviceChoice.cuda else None
        return _arguments(
            device=device,
            card=self.card and self.card.value,
            reference=self.reference and self.reference.value,
            patch=self.patch,
            env=self.env,
            connector=self.connector,
            reader=self.reader,
            connector_config=self.connector_config,
            tolerance=str(self.tolerance) if self.tolerance else None,
            races=self.races,
        )


@dataclass(frozen=True, kw_only=True)
class ReportOptions:
    json: JsonPath = None
    junit: JunitPath = None
    markdown: MarkdownPath = None

    def outputs(self) -> "Outputs":
        from .reports.outputs import Outputs

        return Outputs(json=self.json, junit=self.junit, markdown=self.markdown)


@dataclass(frozen=True)
class CaseOptions(ReportOptions):
    settings: Annotated[
        list[str] | None,
        Option("--set", metavar="KEY=VALUE", help="Override a key of the case's engine table."),
    ] = None
    expect_known: ExpectKnown = False
    trace: Annotated[
        bool, Option("--trace", envvar="EHS_REPRO_TRACE", help="Show cache writes, and conditions.")
    ] = False


@dataclass(frozen=True)
class SearchOptions(ReportOptions):
    seed: Seed = 0
    out: OutFolder = Path("ehs-repro-findings")
