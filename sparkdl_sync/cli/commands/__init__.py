"""One module for each command.

All are imported for every command and for the help. So each imports the rest of the package inside its functions,
and a mistake is reported before torch or pyspark is loaded.
"""

from sparkdl_sync.cli.commands import (
    demo,
    doctor,
    evaluate,
    export,
    inspect,
    install_horovod,
    pack,
    plan,
    predict,
    prepare,
    report,
    status,
    stop,
    submit,
    sweep,
    train,
)

# The help lists them in this order.
COMMANDS = {
    module.COMMAND.name: module.COMMAND
    for group in [
        (demo, prepare, inspect),
        (train, status, stop, evaluate, predict, export, report),
        (sweep, plan),
        (doctor, submit, pack, install_horovod),
    ]
    for module in group
}
