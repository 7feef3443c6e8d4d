"""The `ehs-repro exec` command, which runs a user's script with the vLLM under test."""

from typing import Annotated

import typer

from ..options import (
    DeviceChoice,
    DeviceKind,
    GpuModelName,
    InstallationOptions,
    Patches,
    Races,
    Variables,
)


def exec_script(
    command: Annotated[
        list[str],
        typer.Argument(
            metavar="-- SCRIPT...",
            help="What you would pass to python: a script, -m MODULE or -c CODE, with arguments.",
        ),
    ],
    vllm_options: InstallationOptions,
    device: DeviceKind = DeviceChoice.virtual,
    card: GpuModelName = None,
    patch: Patches = None,
    env: Variables = None,
    races: Races = False,
) -> None:
    """Run your Python script on the virtual GPU, and exit with the script's status.

    If the script succeeds but --races finds a data race, the status is 1.
    """
    from ..catalog.loading import find_patch
    from ..reports.console import err
    from ..reports.terminal import say
    from ..runner.script import check_command, run_script
    from ..session import chosen_variables, opened, require_the_virtual_gpu
    from ..virtual_gpu import GPU_MODEL_VARIABLE

    require_the_virtual_gpu(device, card, races)
    command = check_command(command)
    patches = [find_patch(name) for name in patch or []]
    variables = chosen_variables(env) | ({GPU_MODEL_VARIABLE: card.value} if card else {})
    with opened(vllm_options, device) as installation:
        status, found_races = run_script(
            installation, device.value, command, patches, variables, races
        )
    for race in found_races:
        caveat = "ehs-repro did not test whether this race changes the script's results."
        say(err, f"stream-race: {race} {caveat}", "red")
    raise typer.Exit(status or int(bool(found_races)))
