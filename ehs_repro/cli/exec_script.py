from typing import Annotated

import typer

from ..options import CardName, DeviceChoice, DeviceKind, Patches, Races, TargetOptions, Variables


def exec_script(
    command: Annotated[
        list[str],
        typer.Argument(
            metavar="-- SCRIPT...", help="A script, -m MODULE or -c CODE, as for python."
        ),
    ],
    target: TargetOptions,
    device: DeviceKind = DeviceChoice.virtual,
    card: CardName = None,
    patch: Patches = None,
    env: Variables = None,
    races: Races = False,
) -> None:
    """Run your own Python on the virtual GPU, and exit with its status."""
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
    with opened(target, device) as found:
        status, raced = run_script(found, device.value, command, patches, variables, races)
    for race in raced:
        say(err, f"stream-race: {race} The other order was not played.", "red")
    raise typer.Exit(status or int(bool(raced)))
