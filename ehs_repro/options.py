"""Command-line options that several commands share.

Typer is the only third-party package imported here, which keeps --help fast.
"""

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


class GpuModelChoice(str, Enum):
    l40s = "l40s"
    h100 = "h100"
    b200 = "b200"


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


_CASE_HELP = "The name of a shipped case (see `ehs-repro list`), or the path of a .toml file."
CaseName = Annotated[str, Argument(metavar="CASE", help=_CASE_HELP, autocompletion=_complete_case)]
CaseNames = Annotated[
    list[str] | None, Argument(metavar="[CASE]...", help=_CASE_HELP, autocompletion=_complete_case)
]
IncludeOpen = Annotated[
    bool, Option("--open", help="Also run the cases that still fail on the newest tested vLLM.")
]
IncludeSlow = Annotated[
    bool,
    Option(
        "--slow", help="Also run the test cases that are left out by default because they are slow."
    ),
]
ExpectKnown = Annotated[
    bool,
    Option(
        "--expect-known",
        help="Do not count a failure if it is caused by a bug that this vLLM release is known to "
        "have. Instead, count it as a failure if a case does not reproduce its known bug.",
    ),
]
DiskGigabytes = Annotated[
    float,
    Option(
        "--disk-budget",
        metavar="GB",
        help="Disk space limit for the vLLM environments that this command installs. To stay "
        "within the limit, the oldest of those environments are removed.",
    ),
]
DeviceKind = Annotated[
    DeviceChoice,
    Option(metavar="KIND", help="'virtual' emulates a GPU on the CPU. 'cuda' uses a real GPU."),
]
GpuModelName = Annotated[
    GpuModelChoice | None,
    Option(
        metavar="NAME",
        help="The GPU model that the virtual GPU reports to vLLM: l40s, h100 or b200. Default: "
        "h100 for `check` and for a model that needs one, and otherwise l40s.",
    ),
]
Variables = Annotated[
    list[str] | None,
    Option(
        "--env",
        metavar="NAME=VALUE",
        help="Set an environment variable for vLLM. VLLM_* variables in your shell are ignored. "
        "Repeatable.",
    ),
]
Patches = Annotated[
    list[str] | None,
    Option(
        "--patch",
        metavar="NAME|FILE",
        help="Change vLLM in memory before the engine is built. Give a name from `ehs-repro list "
        "--patches`, or your own Python file. Repeatable.",
        autocompletion=_complete_patch,
    ),
]
Races = Annotated[
    bool,
    Option(
        "--races",
        help="Report data races: memory accesses on different CUDA streams with no "
        "synchronization between them.",
    ),
]
Full = Annotated[
    bool,
    Option(
        "--full",
        help="Install the vLLM release with all its GPU libraries, which the virtual GPU does not "
        "need.",
    ),
]
Restart = Annotated[
    bool, Option("--restart", help="Start over instead of resuming an interrupted run.")
]
Seconds = Annotated[
    float,
    Option(
        "--time",
        min=0,
        metavar="SECONDS",
        help="How long to search for bugs, counted from when the first engine has started.",
    ),
]
JsonPath = Annotated[
    Path | None, Option("--json", help="Write a JSON report. Use - for standard output.")
]
MarkdownPath = Annotated[Path | None, Option(help="Write a Markdown report.")]


def _arguments(**options: str | list[str] | bool | None) -> list[str]:
    """Convert option values to command-line words. Omit the options that are unset or False."""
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
class InstallationOptions:
    """The options that choose the vLLM under test."""

    vllm: Annotated[
        str | None,
        Option(
            metavar="X",
            help="The vLLM to test: a release number, 'latest', or the path of a wheel or a "
            "checkout. Default: the vLLM installed with ehs-repro.",
        ),
    ] = None
    python: Annotated[
        str | None,
        Option(metavar="PATH", help="Test the vLLM installed for this Python interpreter."),
    ] = None
    base: Annotated[
        str | None,
        Option(
            metavar="RELEASE",
            help="The release that supplies the dependencies when --vllm is a checkout or a wheel. "
            "Default: the newest release that is not later than that checkout or wheel.",
        ),
    ] = None

    full: Full = False

    def as_arguments(self) -> list[str]:
        """Return the command-line words that choose the same vLLM again."""
        return _arguments(vllm=self.vllm, python=self.python, base=self.base, full=self.full)


@dataclass(frozen=True)
class RunOptions:
    """The options that control how cases run: device, patches, connector and limits."""

    device: DeviceKind = DeviceChoice.virtual
    card: GpuModelName = None
    reference: Annotated[
        ReferenceChoice | None,
        Option(
            metavar="KIND",
            help="Where the expected hidden states come from when the model is a real "
            "architecture, not a built-in test model: 'transformers', or 'vllm' for a separate "
            "vLLM run with extraction off.",
        ),
    ] = None
    patch: Patches = None
    env: Variables = None
    connector: Annotated[
        str | None,
        Option(
            metavar="NAME",
            help="The KV connector to test. speculators-fp8, speculators-mooncake, torchspec or "
            "your own MOD:CLASS replaces vLLM's extraction connector. One of vLLM's, such as "
            "OffloadingConnector, runs beside it.",
        ),
    ] = None
    reader: Annotated[
        str | None,
        Option(
            metavar="MOD:FUNC",
            help="The function that reads back the hidden states that --connector saved for a "
            "request. Default: read_hidden_states in the connector's module.",
        ),
    ] = None
    connector_config: Annotated[
        str | None, Option(metavar="JSON", help="The kv_connector_extra_config for --connector.")
    ] = None
    tolerance: Annotated[
        float | None,
        Option(
            min=0,
            max=0.5,
            metavar="SHARE",
            help="For a connector that loses precision: the largest error allowed in a saved "
            "vector, as a fraction of the vector's norm.",
        ),
    ] = None
    races: Races = False
    isolation: Annotated[
        IsolationChoice,
        Option(
            metavar="KIND",
            help="'fork' imports vLLM once and forks a process for each case. 'spawn' starts a new "
            "interpreter for each case.",
        ),
    ] = IsolationChoice.fork
    jobs: Annotated[
        int | None,
        Option(
            min=1,
            metavar="N",
            help="How many cases to run in parallel. Default: the number of CPU cores, up to 4, or "
            "1 with --device cuda.",
        ),
    ] = None
    timeout: Annotated[
        float,
        Option(
            min=0.001,
            max=1e6,
            metavar="SECONDS",
            help="The time limit for each case, not counting the import of vLLM.",
        ),
    ] = 300
    work_dir: Annotated[
        Path | None,
        Option(
            metavar="DIR",
            help="Create this run's folder of logs and saved files inside DIR. Default: the "
            "system's temporary folder.",
        ),
    ] = None

    @property
    def at_once(self) -> int:
        """The number of test cases to run in parallel. On a real GPU the default is 1."""
        cores = 1 if self.device is DeviceChoice.cuda else len(os.sched_getaffinity(0))
        return self.jobs or min(cores, 4)

    def as_arguments(self) -> list[str]:
        """Return the command-line words for the options that affect what is tested.

        They go into printed commands that repeat this run. Options such as --jobs are omitted.
        """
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
    """The paths of the reports to write."""

    json: JsonPath = None
    junit: Annotated[Path | None, Option(help="Write a JUnit XML report.")] = None
    markdown: MarkdownPath = None

    def outputs(self) -> "Outputs":
        """Return the writer for these reports. Raise InputError if a path cannot be used."""
        from .reports.outputs import Outputs

        return Outputs(json=self.json, junit=self.junit, markdown=self.markdown)


@dataclass(frozen=True)
class CaseOptions(ReportOptions):
    """The options of the commands that run case files."""

    settings: Annotated[
        list[str] | None,
        Option(
            "--set",
            metavar="KEY=VALUE",
            help="Override a vLLM engine argument in the case's [engine] table. Repeatable.",
        ),
    ] = None
    expect_known: ExpectKnown = False
    trace: Annotated[
        bool,
        Option(
            "--trace",
            envvar="EHS_REPRO_TRACE",
            help="Print each write to the hidden-state cache, and the events that occurred in the "
            "run, such as a prefix cache hit.",
        ),
    ] = False


@dataclass(frozen=True)
class SearchOptions(ReportOptions):
    """The options that `hunt` and `check` share."""

    seed: Annotated[
        int, Option(help="The random seed for generating engine settings and requests.")
    ] = 0
    out: Annotated[
        Path,
        Option(
            metavar="DIR", help="The folder in which to save a test case for each failure found."
        ),
    ] = Path("ehs-repro-findings")
