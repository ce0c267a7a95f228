"""The command line. It parses and prints; a command's module is imported only when it is wanted."""

import importlib
from typing import Any

import click

from kernelforge.cli import streams
from kernelforge.errors import KernelForgeError, SpecError

#: In the order of `--help`. Each is in the module of its name, unless it shares one.
_COMMANDS = (
    "build",
    "tune",
    "record",
    "run",
    "merge",
    "bench",
    "suggest",
    "check",
    "new",
    "ops",
    "schema",
    "ls",
    "explain",
    "doctor",
    "verify",
    "rollback",
    "drop",
    "gc",
    "keygen",
    "export",
    "push",
    "pull",
)
_SHARED_MODULES = {"push": "push_pull", "pull": "push_pull", "record": "record_run", "run": "record_run"}
#: A spec is UTF-8 under any locale. JSON needs no such care, since it is printed as ASCII.
_PRINTS_A_SPEC = {"suggest"}


class _Commands(click.Group):
    def main(self, *args: Any, **kwargs: Any) -> Any:
        with streams.guarded():
            return super().main(*args, **kwargs)

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        module = importlib.import_module(f"{__name__}.{_SHARED_MODULES.get(cmd_name, cmd_name)}")
        command: click.Command = getattr(module, cmd_name)
        return command

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except KernelForgeError as error:
            is_spec = isinstance(error, SpecError)
            click.echo(str(error) if is_spec else f"error: {error}", err=True)
            ctx.exit(2 if is_spec else 1)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="kernelforge-aot")
def main() -> None:
    """Compile and tune GPU kernels ahead of time, from YAML specs."""
    if click.get_current_context().invoked_subcommand in _PRINTS_A_SPEC:
        streams.print_as_utf8()
