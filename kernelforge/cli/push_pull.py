"""The push and pull commands. They import fsspec only when they run, and not for `--help`."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import click

from kernelforge.cli import options
from kernelforge.cli.output import Terminal, count, megabytes, print_json
from kernelforge.store.bundle import make_bundle
from kernelforge.store.cache import Cache
from kernelforge.store.trust import Trust

if TYPE_CHECKING:
    from kernelforge.store.key_files import PrivateKey
    from kernelforge.store.transfer import Transfer


def _url(text: str) -> str:
    if not text.strip():
        raise ValueError("it is empty")
    return text


@click.command()
@click.argument("url", type=_url)
@options.release
@options.sign
@options.common
def push(url: str, release_id: str | None, keys: Sequence["PrivateKey"], cache: Cache, as_json: bool) -> None:
    """Make a release current at URL, such as s3://bucket/kernels."""
    from kernelforge.store import transfer
    from kernelforge.store.remote import Remote

    remote, terminal = Remote(url), Terminal()
    bundle = make_bundle(cache, release_id, keys=keys, progress=terminal)
    _report(transfer.push(cache, remote, bundle, terminal), str(remote), as_json)


@click.command()
@click.argument("url", type=_url)
@options.release
@options.trust
@options.common
def pull(url: str, release_id: str | None, trust: Trust | None, cache: Cache, as_json: bool) -> None:
    """Make the release at URL current in the cache."""
    from kernelforge.store import transfer
    from kernelforge.store.remote import Remote

    _report(transfer.pull(cache, Remote(url), release_id, Terminal(), trust), str(cache), as_json)


def _report(done: "Transfer", place: str, as_json: bool) -> None:
    size = sum(done.moved.values())
    if lost := sorted(done.replaced.specs - done.release.specs):
        specs = ", ".join(f"{spec} on {target}" for spec, target in lost)
        Terminal().notice(f"unlike release {done.replaced.id}, which it replaces, this one lacks the specs {specs}")
    if as_json:
        print_json({"release": done.release.id, "moved": list(done.moved), "bytes": size})
    else:
        copied = f"copied {count(len(done.moved), 'file')} ({megabytes(size)})"
        click.echo(f"release {done.release.id} is current in {place}: {copied}")
